"""What the readers of users' files have in common."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"PAR1": "a Parquet file",
    b"%PDF-": "a PDF",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
}


def binary_kind(head: bytes) -> str | None:
    """What a file that begins with these bytes is, if it is known not to be text."""
    return next((kind for magic, kind in _NOT_TEXT.items() if head.startswith(magic)), None)


def levels(value: Any) -> Iterator[list[Any]]:
    """The value, the values in it, those in them, and so on. No depth can overflow the stack."""
    level = [value]
    while level:
        yield level
        holders = (each for each in level if isinstance(each, dict | list))
        level = [item for h in holders for item in (h.values() if isinstance(h, dict) else h)]


def is_too_deep(value: Any, limit: int) -> bool:
    return any(islice(levels(value), limit, None))
