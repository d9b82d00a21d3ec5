"""JSON as a job stores and writes it."""

import json
from typing import Any

# Line breaks to some readers, though JSON allows them in a string.
_BREAKS = ("\x85", "\u2028", "\u2029")


def dump(value: Any) -> bytes:
    """One line of UTF-8. A lone surrogate is written as its escape."""
    text = json.dumps(value, ensure_ascii=False)
    for mark in _BREAKS:
        text = text.replace(mark, f"\\u{ord(mark):04x}")
    return text.encode("utf-8", "backslashreplace")
