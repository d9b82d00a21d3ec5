"""The contents of an exported block, which owe nothing to any kernel's layout.

A block holds each state of its group, in the order of `Model.states`, as one array in row-major
order, little-endian and with no padding. An attention block that reaches to position `stop` has
the tokens from the last multiple of `BLOCK_SIZE` below it. A recurrent one is the state at `stop`.

    KVLayer      [2, heads, tokens, head_dim]          keys, then values, as attention reads them
    SparseIndex  [tokens + tokens // group, head_dim]  keys, then each whole group's pooled key
    Convolution  [history, columns] float32            oldest first; zeros before position 0
    DeltaRule    [value_heads, key_dim, value_dim] float32
    NgramTable   [longest n-gram - 1] int64            oldest first; the separator before 0

A backend that does not keep pooled keys writes zeros for them.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmturn.core.state import BLOCK_SIZE
from warmturn.models.model import Model
from warmturn.models.ops import Convolution, DeltaRule, KVLayer, NgramTable, SparseIndex, State

Bytes = NDArray[np.uint8]


class BlockFormat:
    def __init__(self, model: Model, kv_bytes: int) -> None:
        """Keys and values are seen as unsigned integers of `kv_bytes`: their bits."""
        self._states = [[s for s in model.states if s.kind == kind] for kind in model.groups]
        self._kv = np.dtype(f"<u{kv_bytes}")

    def size(self, group: int, stop: int) -> int:
        forms = (self._form(state, stop) for state in self._states[group])
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in forms)

    def empty(self, group: int, stop: int) -> Bytes:
        return np.empty(self.size(group, stop), np.uint8)

    def arrays(self, group: int, stop: int, data: Bytes) -> dict[State, NDArray[Any]]:
        """Each state's part of `data`, as a view. Raises `ValueError` if its size is wrong."""
        views, offset = {}, 0
        for state in self._states[group]:
            shape, dtype = self._form(state, stop)
            size = math.prod(shape) * dtype.itemsize
            views[state] = data[offset : offset + size].view(dtype).reshape(shape)
            offset += size
        if offset != len(data):
            raise ValueError(f"the block has {len(data):,} bytes, not {offset:,}")
        return views

    def _form(self, state: State, stop: int) -> tuple[tuple[int, ...], np.dtype[Any]]:
        tokens = (stop - 1) % BLOCK_SIZE + 1
        match state:
            case KVLayer():
                return (2, state.heads, tokens, state.head_dim), self._kv
            case SparseIndex():
                return (tokens + tokens // state.group, state.rope.head_dim), self._kv
            case Convolution():
                return (state.history, state.weight.shape[1]), np.dtype("<f4")
            case DeltaRule():
                return (state.value_heads, state.key_dim, state.value_dim), np.dtype("<f4")
            case NgramTable():
                return (len(state.multipliers) - 1,), np.dtype("<i8")
