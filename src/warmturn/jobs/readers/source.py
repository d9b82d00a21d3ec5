"""A file's text, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple, TextIO

from warmturn.errors import InputError
from warmturn.inputs import binary_kind

MAX_ROW_CHARS = 2**24
TOO_LONG = f"The row has over {MAX_ROW_CHARS:,} characters. Shorten or remove it."

_HEAD_CHARS = 2**16
_BAD_BYTES = re.compile("[\udc80-\udcff]+")


class Row(NamedTuple):
    line: int  # Where it starts.
    fields: dict[str, Any]
    error: str | None = None


class Source:
    """Read once, so that a pipe will do. Bytes that are not of the encoding become surrogates."""

    def __init__(self, file: TextIO, note: Callable[[str], None], encoding_given: bool) -> None:
        self.note = note
        self._file = file
        self._may_be_western = not encoding_given
        self._was_western = False
        self.head = file.read(_HEAD_CHARS)
        self._unread = io.StringIO(self.head)

    def read(self, size: int) -> str:
        return self._unread.read(size) or self._file.read(size)

    def lines(self) -> Iterator[tuple[int, str]]:
        """Of a line that is too long, only enough is kept for `checked` to say so."""
        for number in count(1):
            line = self._unread.readline()
            if not line.endswith("\n"):
                line += (piece := self._file.readline(MAX_ROW_CHARS + 1))
                while piece and not piece.endswith("\n"):
                    piece = self._file.readline(MAX_ROW_CHARS)
            if not line:
                return
            yield number, line.lstrip("\ufeff").removesuffix("\x1a")

    def checked(self, text: str, *, western: bool = False) -> tuple[str, str | None]:
        """The text, and what is wrong with it. With `western`, Windows-1252 is taken too."""
        if len(text) > MAX_ROW_CHARS:
            return "", TOO_LONG
        if text.isascii() or not (runs := _BAD_BYTES.findall(text)):
            return text, None
        # Accents and curly quotes come singly or in pairs, and other scripts in whole words.
        is_sparse = max(map(len, runs)) <= 2 and _BAD_BYTES.sub("", text).isascii()
        if western and self._may_be_western and is_sparse:
            text = text.encode("ascii", "surrogateescape").decode("cp1252", "surrogateescape")
            if not _BAD_BYTES.search(text):
                self._say_western()
                return text, None
        return "", (
            f"The row is not valid {self._file.encoding.removesuffix('-sig').upper()}. Save the "
            "file as UTF-8, or name its encoding, as in --encoding cp1252 or --encoding gbk."
        )

    def _say_western(self) -> None:
        if not self._was_western:
            self.note(
                "The input is not UTF-8. Reading it as Windows-1252; --encoding sets another."
            )
        self._was_western = True


@contextmanager
def open_source(name: str, encoding: str | None, note: Callable[[str], None]) -> Iterator[Source]:
    try:
        with open(sys.stdin.fileno() if name == "-" else name, "rb", closefd=name != "-") as file:
            data: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            found = _encoding_of(data.peek(64)[:64], encoding)
            yield Source(io.TextIOWrapper(data, found, "surrogateescape"), note, bool(encoding))
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError("its gzip data is cut short or damaged. Fetch it again.") from None
    except UnicodeError as error:
        raise InputError(f"{error}. Name its encoding with --encoding.") from None
    except OSError as error:
        raise InputError(f"{error.strerror}. Check the path given to --input.") from None


def _encoding_of(head: bytes, given: str | None) -> str:
    if kind := binary_kind(head):
        raise InputError(f"it is {kind}. Save it as JSON Lines, JSON, CSV or text.")
    if head.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if given:
        try:
            "a".encode(given)
        except LookupError:
            raise InputError(f"{given!r} is not an encoding. Try utf-8 or cp1252.") from None
        return given
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if min(even, odd) > 2:
        raise InputError("it is not text. Save it as JSON Lines, JSON, CSV or text.")
    if max(even, odd) > max(len(head) // 4, 1):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
