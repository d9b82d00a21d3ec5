"""Reads the tool calls that follow an opening marker, in each family's format."""

import json
import re
from collections.abc import Mapping
from typing import Any

from warmturn.text.guard import well_formed
from warmturn.text.parsing.stream import Malformed, Reading, Stream
from warmturn.text.parsing.values import PYTHON_WORDS, ValueReader, quote, read_whole
from warmturn.text.schemas import kind_of, kinds_allowed, properties_of
from warmturn.text.types import ReplyFormat

_NAME = re.compile(r"[^\s\"<>{}\[\]]*")
_XML_KEY = re.compile(r"[^>\n]*")
_ARGUMENT_KEYS = ("arguments", "parameters")
_XML_END = "\n</function>\n</tool_call>"


class Finished(Exception):
    """The model began a second call where only one is allowed."""


class CallReader:
    def __init__(self, stream: Stream, reply: ReplyFormat) -> None:
        self._stream = stream
        self._reply = reply
        self._schemas = {tool["name"]: tool.get("parameters") or {} for tool in reply.tools}

    def read(self, opener: str) -> Reading[None]:
        """Read to the end of the call or list of calls that `opener` began."""
        stream, style = self._stream, self._reply.calls
        yield from stream.space()
        first = yield from stream.peek()
        if style == "gemma":
            yield from stream.expect("call:")
            yield from self.arguments((yield from self._name()), gemma=True)
        elif first in ("{", "["):
            yield from self._json_calls()
        elif style == "xml":
            if opener != "<function=":
                yield from stream.expect("<function=")
            yield from self._xml_call()
        elif opener == "[TOOL_CALLS]":
            yield from self._mistral_call()
        else:
            raise Malformed
        stream.forget()
        yield from stream.space()
        yield from stream.accept("</tool_call>", "<tool_call|>")

    def arguments(self, name: str, gemma: bool = False) -> Reading[None]:
        """Read an object of arguments. The call is reported once they have begun well."""
        stream = self._stream
        yield from stream.space()
        if (yield from stream.peek()) != "{":
            raise Malformed
        calls_before = stream.calls

        def sink(text: str) -> None:
            if stream.calls == calls_before:
                self._start(name)
            stream.arguments(text)

        yield from ValueReader(stream, sink, gemma).value()

    def _start(self, name: str) -> None:
        # Llama has no marker for a call: any other JSON object with a name is an answer.
        if self._reply.calls == "llama" and name not in self._schemas:
            raise Malformed
        if self._stream.calls and not self._reply.parallel_calls:
            raise Finished
        self._stream.start_call(name)

    def _name(self) -> Reading[str]:
        if name := (yield from self._stream.run(_NAME)):
            return name
        raise Malformed

    def _json_calls(self) -> Reading[None]:
        stream = self._stream
        listed = yield from stream.accept("[")
        while True:
            yield from stream.space()
            yield from self._json_call()
            stream.forget()
            yield from stream.space()
            if listed and (yield from stream.accept("]")):
                return
            yield from stream.accept(",", ";")
            yield from stream.space()
            if (yield from stream.peek()) != "{":
                stream.unread()
                return

    def _json_call(self) -> Reading[None]:
        """Read `{"name": ..., "arguments": {...}}`, with its keys in any order."""
        stream = self._stream
        fields: dict[str, str] = {}
        streamed = False
        more = yield from stream.expect("{")
        while more:
            key = yield from self._key()
            name = _text_of(fields.get("name"))
            if (
                key in _ARGUMENT_KEYS
                and name
                and not streamed
                and (yield from stream.peek()) == "{"
            ):
                yield from self.arguments(name)
                streamed = True
            elif self._reply.calls == "llama" and key not in ("name", "type", *_ARGUMENT_KEYS):
                raise Malformed
            else:
                fields[key] = yield from read_whole(stream)
            yield from stream.space()
            more = yield from stream.accept(",")
        if streamed:  # The call is whole, even if the model forgot the last brace.
            yield from stream.accept("}")
        else:
            yield from stream.expect("}")
            self._whole_call(fields)

    def _key(self) -> Reading[str]:
        stream = self._stream
        yield from stream.space()
        key = _text_of((yield from read_whole(stream)))
        yield from stream.space()
        yield from stream.expect(":")
        yield from stream.space()
        return key

    def _whole_call(self, fields: Mapping[str, str]) -> None:
        name = _text_of(fields.get("name"))
        given = next((fields[key] for key in _ARGUMENT_KEYS if key in fields), None)
        if given is None and fields.keys() - {"name", "id", "type"}:
            raise Malformed  # Arguments under some other key would be lost.
        arguments = "{}" if given in (None, "null", '""') else _text_of(given) or str(given)
        if not name or not isinstance(_parse(arguments), dict):
            raise Malformed
        self._start(name)
        self._stream.arguments(arguments)

    def _mistral_call(self) -> Reading[None]:
        name = yield from self._name()
        if (yield from self._stream.accept("[CALL_ID]")):
            yield from self._name()
        yield from self._stream.accept("[ARGS]")
        yield from self.arguments(name)

    def _xml_call(self) -> Reading[None]:
        stream = self._stream
        name = yield from self._name()
        yield from stream.expect(">")
        yield from stream.space()
        tag = yield from stream.expect("<parameter=", "</function>")
        self._start(name)
        schema = self._schemas.get(name, {})
        lead = "{"
        while tag == "<parameter=":
            key = yield from stream.run(_XML_KEY)
            yield from stream.expect(">\n", ">")
            stream.arguments(f"{lead}{quote(key)}: ")
            lead = ", "
            kinds = kinds_allowed(properties_of(schema).get(key), schema)
            if (yield from self._xml_value(kinds)) == _XML_END:
                break
            yield from stream.space()
            tag = yield from stream.expect("<parameter=", "</function>", "</tool_call>")
        stream.arguments("{}" if lead == "{" else "}")

    def _xml_value(self, kinds: set[str]) -> Reading[str]:
        """Values have no quotes, so only the schema tells the string 1 from the number."""
        stream = self._stream
        ends = ("\n</parameter>", "</parameter>", _XML_END)
        pieces: list[str] = []
        if kinds == {"string"}:
            stream.arguments('"')
            end = yield from stream.until(ends, lambda text: stream.arguments(quote(text)[1:-1]))
        else:
            end = yield from stream.until(ends, pieces.append)
        if not end:
            raise Malformed
        stream.arguments('"' if kinds == {"string"} else _typed("".join(pieces), kinds))
        return end


def _typed(text: str, kinds: set[str]) -> str:
    literal = PYTHON_WORDS.get(text.strip(), text.strip())
    value = _parse(literal)
    if (
        value is _NOT_JSON
        or isinstance(value, str)
        or ("string" in kinds and kind_of(value) not in kinds)
    ):
        return quote(text)
    return literal


_NOT_JSON = object()


def _parse(text: str) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return _NOT_JSON


def _text_of(source: str | None) -> str:
    """The string that `source` spells in JSON, or "" if it is anything else."""
    value = _parse(source) if source else None
    return well_formed(value) if isinstance(value, str) else ""
