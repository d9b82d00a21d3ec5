"""Reading a request's JSON, within the limits."""

import codecs
import re
from typing import Any, TypeVar

import msgspec
import numpy as np

from warmturn.errors import InputError
from warmturn.server.options import MAX_NESTING

T = TypeVar("T")

# Escaped backslashes and whole pairs are matched too, so that the scan steps over them.
_SURROGATE = re.compile(
    rb"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE
)
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{}')
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1
_PLACE = re.compile(r" - at (?:`key` in )?`\$(.*)`$")
_MISSING = re.compile(r"missing required field `(\w+)`")


def parse(body: bytes, kind: type[T]) -> T:
    """Half of a surrogate pair, which clients send when they cut a string, is read as U+FFFD."""
    body = body.removeprefix(codecs.BOM_UTF8)
    if body.count(b"[") + body.count(b"{") > MAX_NESTING and _depth(body) > MAX_NESTING:
        raise InputError(f"The JSON is nested more than {MAX_NESTING} levels deep. Flatten it.")
    if b"\\ud" in body or b"\\uD" in body:
        body = _SURROGATE.sub(lambda match: rb"\ufffd" if match[1] else match[0], body)
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        raise _wrong_field(error, "") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"The request body is not valid JSON in UTF-8: {error}.") from None


def convert(value: Any, kind: type[T], where: str) -> T:
    """Checks the part of a parsed body that lies at `where`."""
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise _wrong_field(error, where) from None


def _depth(body: bytes) -> int:
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    codes = np.frombuffer(marks, np.uint8)
    outside_strings = ~np.logical_xor.accumulate(codes == ord('"'))
    return int(np.cumsum(_DEPTH_CHANGE[codes[outside_strings]], dtype=np.int32).max(initial=0))


def _wrong_field(error: msgspec.ValidationError, where: str) -> InputError:
    message = str(error)
    if place := _PLACE.search(message):
        message, where = message[: place.start()], where + place[1]
    if missing := _MISSING.search(message):
        param = f"{where}.{missing[1]}".lstrip(".")
        return InputError(f"{param} is required.", param=param)
    param = where.lstrip(".")
    return InputError(f"{param or 'The request body'}: {message:.200}.", param=param or None)
