"""The tables of one step: which rows are whose, and where their state lies."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from warmturn.backends.base import NO_ADAPTER, Span
from warmturn.core.state import BLOCK_SIZE


@dataclass(frozen=True)
class Step:
    tokens: Tensor
    positions: Tensor
    adapters: Sequence[int]  # Each row's slot.
    spans: Sequence[tuple[slice, Span]]  # With their rows.
    _slots: dict[tuple[int, int, int], Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, tokens: Sequence[int], spans: Sequence[Span], device: torch.device) -> "Step":
        positions: list[int] = []
        adapters: list[int] = []
        placed = []
        for span in spans:
            placed.append((slice(len(positions), len(positions) + span.count), span))
            positions += range(span.start, span.start + span.count)
            adapters += [span.adapter] * span.count
        return cls(_integers(tokens, device), _integers(positions, device), adapters, placed)

    def only(self, rows: Sequence[int]) -> "Step":
        """These rows, for operations that keep no state."""
        chosen = list(rows)
        adapters = [self.adapters[row] for row in chosen]
        return Step(self.tokens[chosen], self.positions[chosen], adapters, [])

    @cached_property
    def adapter_rows(self) -> dict[int, Tensor]:
        rows: dict[int, list[int]] = {}
        for row, slot in enumerate(self.adapters):
            if slot != NO_ADAPTER:
                rows.setdefault(slot, []).append(row)
        return {slot: _integers(found, self.tokens.device) for slot, found in rows.items()}

    def slots(self, span: Span, group: int, first: int) -> Tensor:
        """Where the group's pool holds the span's positions, from `first` to its last."""
        key = (id(span), group, first)
        if key not in self._slots:
            positions = torch.arange(first, span.start + span.count, device=self.tokens.device)
            blocks = _integers(span.tables[group], positions.device)[positions // BLOCK_SIZE]
            self._slots[key] = blocks * BLOCK_SIZE + positions % BLOCK_SIZE
        return self._slots[key]

    def new_slots(self, group: int) -> Tensor:
        """Where each row goes."""
        return torch.cat([self.slots(span, group, span.start) for _, span in self.spans])


def _integers(values: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device=device)
