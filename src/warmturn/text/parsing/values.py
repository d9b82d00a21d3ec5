"""Reads a JSON value, or Gemma's spelling of one, and passes it on as JSON while it arrives."""

import json
import re

from warmturn.text.formats import GEMMA_QUOTE
from warmturn.text.messages import MAX_DEPTH
from warmturn.text.parsing.stream import Malformed, Reading, Sink, Stream

_SPACE = re.compile(r"[ \t\r\n]*")
_PLAIN = re.compile(r'[^"\\\x00-\x1f]*')
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^:,{}<]*")
_HEX = frozenset("0123456789abcdefABCDEF")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class ValueReader:
    """What reaches `sink` always begins valid JSON. Valid JSON reaches it unchanged.

    Slips with one sure meaning are mended: a raw line break or a stray backslash in a string, a
    comma before a closing bracket, and Python's True, False and None. Others raise `Malformed`.
    """

    def __init__(self, stream: Stream, sink: Sink, gemma: bool = False) -> None:
        self._stream = stream
        self._sink = sink
        self._gemma = gemma

    def value(self, depth: int = 0) -> Reading[None]:
        first = yield from self._stream.peek()
        if first in ("{", "["):
            yield from self._container(depth + 1)
        elif not (yield from self._string("")):
            word = yield from self._stream.run(_WORD)
            word = PYTHON_WORDS.get(word, word)
            if not _SCALAR.fullmatch(word):
                raise Malformed
            self._sink(word)

    def _container(self, depth: int) -> Reading[None]:
        if depth > MAX_DEPTH:
            raise Malformed
        stream = self._stream
        lead = stream.take()  # Punctuation waits until what follows it proves it right.
        closer = "}" if lead == "{" else "]"
        while True:
            lead += yield from stream.run(_SPACE)
            if (yield from stream.accept(closer)):
                self._sink(lead.replace(",", "") + closer)
                return
            if closer == "}":
                yield from self._key(lead)
                lead = yield from stream.run(_SPACE)
                lead += yield from stream.expect(":")
                lead += yield from stream.run(_SPACE)
            self._sink(lead)
            yield from self.value(depth)
            lead = yield from stream.run(_SPACE)
            if (yield from stream.peek()) != closer:
                lead += yield from stream.expect(",")

    def _key(self, lead: str) -> Reading[None]:
        if (yield from self._string(lead)):
            return
        key = (yield from self._stream.run(_BARE_KEY)).strip() if self._gemma else ""
        if not key or (yield from self._stream.peek()) != ":":
            raise Malformed
        self._sink(lead + quote(key))

    def _string(self, lead: str) -> Reading[bool]:
        """Read a string if one comes next."""
        stream = self._stream
        opener = yield from stream.accept(*(('"', GEMMA_QUOTE) if self._gemma else ('"',)))
        if not opener:
            return False
        self._sink(lead + '"')
        if opener == '"':
            yield from self._json_characters()
        elif not (yield from stream.until([opener], lambda text: self._sink(quote(text)[1:-1]))):
            raise Malformed
        self._sink('"')
        return True

    def _json_characters(self) -> Reading[None]:
        stream = self._stream
        while True:
            yield from stream.run(_PLAIN, self._sink)
            character = stream.take()
            if character == '"':
                return
            if not character:
                raise Malformed
            self._sink((yield from self._escape()) if character == "\\" else quote(character)[1:-1])

    def _escape(self) -> Reading[str]:
        stream = self._stream
        letter = yield from stream.peek()
        if not letter:
            raise Malformed
        if letter == "'":
            return stream.take()
        if letter in '"\\/bfnrt':
            return "\\" + stream.take()
        code = yield from stream.accept("u")
        while 0 < len(code) < 5 and (yield from stream.peek()) in _HEX:
            code += stream.take()
        return "\\" + code if len(code) == 5 else "\\\\" + code


def read_whole(stream: Stream) -> Reading[str]:
    """The JSON text of the value that comes next."""
    pieces: list[str] = []
    yield from ValueReader(stream, pieces.append).value()
    return "".join(pieces)
