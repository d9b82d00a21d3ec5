"""The kinds of state a layer keeps between steps. Layers of one kind share a block table."""

from dataclasses import dataclass

BLOCK_SIZE = 64
"""Tokens in one block of keys and values."""


@dataclass(frozen=True, slots=True)
class FullAttention:
    """Every earlier token stays visible."""


@dataclass(frozen=True, slots=True)
class SlidingWindow:
    """Position p sees the positions from p - window + 1 to p."""

    window: int


@dataclass(frozen=True, slots=True)
class Recurrent:
    """One block holds all the history, summed up. It is updated in place and cannot be rewound."""


StateKind = FullAttention | SlidingWindow | Recurrent
