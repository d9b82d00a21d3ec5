"""Memory that is laid out first, reserved later, and becomes real only where it is touched."""

import contextlib
import mmap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from warmturn.errors import ConfigError

_HUGE_PAGE = 2 << 20
_ALIGNMENT = 128


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _ask_for_huge_pages(mapping: mmap.mmap) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # The kernel was built without them.
            mapping.madvise(mmap.MADV_HUGEPAGE)


class Arena:
    """One mapping of zeros, on huge pages where the system has them."""

    def __init__(self, purpose: str) -> None:
        self.purpose = purpose
        self.size = 0
        self.bytes: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, size: int) -> "Region":
        region = Region(self, self.size, size)
        self.size += round_up(size, _ALIGNMENT)
        return region

    def reserve(self) -> None:
        try:
            mapping = mmap.mmap(-1, self.size + _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError):
            raise ConfigError(
                f"The system refused {self.size / 1e9:,.1f} GB of memory for {self.purpose}: "
                "free some, or lower kv_cache_tokens or max_num_batched_tokens."
            ) from None
        _ask_for_huge_pages(mapping)
        whole = np.frombuffer(mapping, np.uint8)
        start = -whole.ctypes.data % _HUGE_PAGE
        self.bytes = whole[start : start + self.size]

    def map(self, path: Path) -> None:
        """Takes its bytes from a file. Processes share each page until they write to it."""
        try:
            with path.open("rb") as file:
                mapping = mmap.mmap(file.fileno(), self.size, access=mmap.ACCESS_COPY)
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot map {path}: {error}. Make the snapshot again.") from None
        _ask_for_huge_pages(mapping)
        self.bytes = np.frombuffer(mapping, np.uint8)

    def release(self) -> None:
        self.bytes = np.empty(0, np.uint8)


@dataclass(frozen=True)
class Region:
    arena: Arena
    offset: int
    size: int

    @property
    def bytes(self) -> NDArray[np.uint8]:
        return self.arena.bytes[self.offset : self.offset + self.size]

    @property
    def address(self) -> int:
        return int(self.arena.bytes.ctypes.data) + self.offset
