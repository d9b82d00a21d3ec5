"""What the stored cost models have in common."""

import codecs
from pathlib import Path
from typing import TypeVar

import msgspec

from warmturn.errors import InputError

MAX_FILE_BYTES = 2**24

_T = TypeVar("_T")


class Accuracy(msgspec.Struct, frozen=True):
    """Eight measurements in ten lay between these multiples of the prediction."""

    ttft: tuple[float, float]
    tpot: tuple[float, float]
    throughput: tuple[float, float]


class _Versioned(msgspec.Struct):
    version: int


def read_versioned(path: Path, kind: type[_T], newest: int, command: str) -> _T:
    remedy = f"Name a file that `{command}` wrote."
    try:
        with path.open("rb") as file:
            text = file.read(MAX_FILE_BYTES + 1).removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {remedy}") from None
    if len(text) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over {MAX_FILE_BYTES:,} bytes. {remedy}")
    try:
        version = msgspec.json.decode(text, type=_Versioned).version
        if version <= newest:
            return msgspec.json.decode(text, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} cannot be used ({error}). {remedy}") from None
    raise InputError(f"{path} has version {version}; this warmturn reads {newest}. Upgrade it.")


def write_stored(value: msgspec.Struct, path: Path) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n")
