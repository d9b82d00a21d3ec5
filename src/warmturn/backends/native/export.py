"""Between the layouts that the kernels read and the portable one."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmturn.backends.native.layout import CHUNK, PANEL, count_chunks
from warmturn.backends.native.memory import round_up
from warmturn.backends.portable import Bytes
from warmturn.core.state import BLOCK_SIZE
from warmturn.models.ops import Convolution, DeltaRule, KVLayer, NgramTable, SparseIndex, State

Array = NDArray[Any]
Pairs = Iterator[tuple[Array, Array]]
"""Views of the same values: in a kernel's memory, and in a plain array."""


def copy_out(state: State, memory: Bytes, stop: int, array: Array) -> None:
    """`memory` begins at the state's room in a block."""
    if isinstance(state, Convolution | NgramTable):
        ring, positions = _ring(state, memory, stop, array)
        array[...] = ring[positions % len(ring)]
        array[positions < 0] = state.separator if isinstance(state, NgramTable) else 0
        return
    padded = _padded(state, array)
    for stored, plain in _pairs(state, memory, padded):
        plain[...] = stored
    for part, place in _parts(state, stop, array, padded):
        part[...] = place


def copy_in(state: State, memory: Bytes, stop: int, array: Array) -> None:
    if isinstance(state, Convolution | NgramTable):
        ring, positions = _ring(state, memory, stop, array)
        ring[positions % len(ring)] = array
        return
    padded = _padded(state, array)
    for part, place in _parts(state, stop, array, padded):
        place[...] = part
    for stored, plain in _pairs(state, memory, padded):
        stored[...] = plain


def _view(memory: Bytes, dtype: Any, *shape: int) -> Array:
    return np.ndarray(shape, dtype, memory.data)


def _ring(
    state: Convolution | NgramTable, memory: Bytes, stop: int, array: Array
) -> tuple[Array, Array]:
    positions = np.arange(stop - len(array), stop)
    if isinstance(state, NgramTable):
        return _view(memory, np.int32, len(state.multipliers)), positions
    return _view(memory, np.float32, *array.shape), positions


def _padded(state: KVLayer | SparseIndex | DeltaRule, array: Array) -> Array:
    """An array of a whole block and whole vectors: `array` itself, if that is one."""
    *outer, rows, width = array.shape
    if isinstance(state, KVLayer):
        rows = BLOCK_SIZE
    elif isinstance(state, SparseIndex):
        rows = BLOCK_SIZE + max(16, BLOCK_SIZE // state.group)
    shape = (*outer, rows, round_up(width, CHUNK))
    return array if shape == array.shape else np.zeros(shape, array.dtype)


def _parts(state: State, stop: int, array: Array, padded: Array) -> Pairs:
    """Where the parts of `array` lie in `padded`."""
    *_, rows, width = array.shape
    if padded is array:
        return
    if isinstance(state, SparseIndex):
        tokens = (stop - 1) % BLOCK_SIZE + 1
        yield array[:tokens], padded[:tokens, :width]
        yield array[tokens:], padded[BLOCK_SIZE : BLOCK_SIZE + rows - tokens, :width]
    else:
        yield array, padded[..., :rows, :width]


def _pairs(state: KVLayer | SparseIndex | DeltaRule, memory: Bytes, padded: Array) -> Pairs:
    if isinstance(state, KVLayer):
        yield from _attention_pairs(state, memory, padded)
    elif isinstance(state, SparseIndex):
        keys, pooled = padded[:BLOCK_SIZE], padded[BLOCK_SIZE:].view(np.uint32)
        yield _view(memory, keys.dtype, *keys.shape), keys
        yield _view(memory[keys.nbytes :], np.uint32, *pooled.T.shape), pooled.T
    else:
        plain = padded.reshape(state.value_heads, state.key_dim, -1, PANEL).swapaxes(1, 2)
        yield _view(memory, np.float32, *plain.shape), plain


def _attention_pairs(layer: KVLayer, memory: Bytes, padded: Array) -> Pairs:
    """See `Cache` in csrc/layout.h. A 32-bit word holds `per_word` values."""
    heads, chunks, halves = layer.heads, count_chunks(layer.head_dim), BLOCK_SIZE // PANEL
    per_word = 4 // padded.itemsize
    lines = CHUNK // per_word

    stored = _view(memory, np.uint32, heads, 2, halves, chunks, lines, PANEL)[:, 0]
    keys = padded[0].view(np.uint32).reshape(heads, halves, PANEL, chunks, lines)
    yield stored, keys.transpose(0, 1, 3, 4, 2)

    stored = _view(memory, padded.dtype, heads, 2, chunks, halves * lines, PANEL, per_word)[:, 1]
    values = padded[1].reshape(heads, halves * lines, per_word, chunks, PANEL)
    for place in range(per_word):  # Or else the innermost loop would be of two values.
        yield stored[..., place], values[:, :, place].swapaxes(1, 2)
