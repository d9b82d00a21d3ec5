"""The blocks of every state."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from warmturn.backends.base import Span
from warmturn.core.state import BLOCK_SIZE
from warmturn.models import Model
from warmturn.models.ops import Convolution, DeltaRule, KVLayer, NgramTable, SparseIndex, State


class Cache:
    """Pools start out unwritten, so that memory is touched lazily. Only written slots are read."""

    def __init__(self, model: Model, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._layouts = {state: _block_layout(state, dtype) for state in model.states}
        self._pools: dict[State, Tensor] = {}
        groups = model.groups
        self.groups = {state: groups.index(state.kind) for state in model.states}
        self.block_bytes = [0] * len(groups)
        for state, (shape, kind) in self._layouts.items():
            self.block_bytes[self.groups[state]] += math.prod(shape) * kind.itemsize

    def reserve(self, num_blocks: Sequence[int]) -> None:
        for state, (shape, dtype) in self._layouts.items():
            count = num_blocks[self.groups[state]]
            self._pools[state] = torch.empty(count, *shape, dtype=dtype, device=self._device)

    def clear(self) -> None:
        self._pools.clear()

    def copy_block(self, group: int, source: int, target: int) -> None:
        for state, pool in self._pools.items():
            if self.groups[state] == group:
                pool[target] = pool[source]

    def slots(self, state: KVLayer | SparseIndex) -> Tensor:
        """The pool with one row for each token."""
        return self._pools[state].flatten(0, 1)

    def resume(self, state: Convolution | DeltaRule | NgramTable, span: Span) -> Tensor:
        """The span's block, to be updated in place."""
        block = self._pools[state][span.tables[self.groups[state]][0]]
        if span.start == 0:
            block.fill_(state.separator if isinstance(state, NgramTable) else 0)
        return block


def _block_layout(state: State, dtype: torch.dtype) -> tuple[tuple[int, ...], torch.dtype]:
    match state:
        case KVLayer():
            return (BLOCK_SIZE, 2, state.heads, state.head_dim), dtype
        case SparseIndex():
            return (BLOCK_SIZE, state.rope.head_dim), dtype
        case Convolution():
            return (state.history, state.weight.shape[1]), torch.float32
        case DeltaRule():
            return (state.value_heads, state.key_dim, state.value_dim), torch.float32
        case NgramTable():
            return (len(state.multipliers) - 1,), torch.int64
