"""Recording sparse attention."""

from warmturn.backends.native import operations as op
from warmturn.backends.native.layout import CHUNK, TILE, Buffer, Format, Tensor, count_chunks
from warmturn.backends.native.memory import round_up
from warmturn.backends.native.recorder import Recorder, partial_bytes
from warmturn.core.state import BLOCK_SIZE
from warmturn.models.ops import KVLayer, SparseIndex

_SCORES_AT_ONCE = 4096  # kScoresAtOnce in csrc/kernels/sparse_index.h.
_SEGMENT = 256  # kSegment in csrc/layout.h.


def attend_sparse(
    recorder: Recorder,
    queries: Tensor,
    layer: KVLayer,
    scale: float,
    probes: Tensor,
    keys: Tensor,
    index: SparseIndex,
) -> Tensor:
    assert layer.kind == index.kind
    stored = _store(recorder, keys, index)
    chosen = _choose(recorder, probes, stored)
    attention = op.AttendSparse(recorder.attention(queries, layer, scale), stored, chosen)
    recorder.record(attention)
    recorder.record(op.MergeSparse(attention))

    tiles = round_up(queries.width // (layer.heads * layer.head_dim), TILE) // TILE
    segment_bytes = 2 * _SEGMENT * round_up(layer.head_dim, CHUNK) * 4
    table_bytes = 4 * ((index.chosen + 1) * index.group // BLOCK_SIZE + 1)
    partials = (2 * tiles + 1) * partial_bytes(layer)
    recorder.program.need_scratch(partials + segment_bytes + table_bytes)
    return attention.attend.out


def _store(recorder: Recorder, keys: Tensor, index: SparseIndex) -> op.Index:
    rope, format = index.rope, recorder.states.format
    assert keys.width == rope.head_dim == len(index.norm) and BLOCK_SIZE % index.group == 0
    key_bytes = round_up(keys.width, CHUNK) * (4 if format is Format.f32 else 2)
    keys_per_block = BLOCK_SIZE + max(16, BLOCK_SIZE // index.group)  # Pooled ones fill a vector.
    state = recorder.states.room(index, keys_per_block * key_bytes)
    stored = op.Index(state, format, keys.width, index.group, index.chosen)
    recorder.record(op.StoreIndex(keys, stored))
    angles = rope.frequencies, len(rope.frequencies), float(rope.magnitude)
    recorder.record(op.PoolKeys(stored, index.norm, float(index.eps), *angles))
    recorder.program.need_scratch(3 * round_up(keys.width, CHUNK) * 4)
    return stored


def _choose(recorder: Recorder, probes: Tensor, index: op.Index) -> Buffer:
    assert probes.width % index.dim == 0
    nominee_bytes, chosen = 8 * index.chosen, Buffer(row_bytes=4 * index.chosen)
    nominees = Buffer(nominee_bytes, fixed_bytes=recorder.program.threads * nominee_bytes)
    scores = op.ScoreGroups(index, probes, nominees)
    recorder.record(scores)
    recorder.record(op.ChooseGroups(scores, chosen))
    probe_bytes = probes.width // index.dim * count_chunks(index.dim) * CHUNK * 4
    recorder.program.need_scratch(probe_bytes + 2 * nominee_bytes + 8 * _SCORES_AT_ONCE)
    return chosen
