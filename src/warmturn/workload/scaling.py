"""Scales a trace's lengths, keeping what its prompts share."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from warmturn.errors import InputError
from warmturn.workload.blocks import Blocks, Ints
from warmturn.workload.sharing import Sharing
from warmturn.workload.trace import MAX_LENGTH, TraceRequest, common_block_size, pack_ids


def scale(
    requests: Sequence[TraceRequest], factor: float, output_factor: float | None = None
) -> list[TraceRequest]:
    """Multiplies lengths. Lengths that were positive stay so, and turns still extend turns."""
    blocks = Blocks.of(requests)
    sharing = Sharing.of(requests, blocks)
    inputs, outputs = _lengths(sharing, factor, output_factor)
    if (longest := int(max(inputs.max(), outputs.max()))) > MAX_LENGTH:
        raise InputError(f"A length would be {longest:,}, over {MAX_LENGTH:,}. Lower the scale.")
    size = _block_size(requests, factor)
    extended = set(sharing.previous[sharing.extends].tolist())
    ids = [
        _block_keys(
            blocks, index, request.input_length, length, factor, size, index not in extended
        )
        for index, (request, length) in enumerate(zip(requests, inputs.tolist(), strict=True))
    ]
    numbers = np.unique(np.concatenate(ids), return_inverse=True)[1].astype(np.int64)
    rows = np.split(numbers, np.cumsum([len(row) for row in ids])[:-1])
    return [
        replace(
            request,
            input_length=int(input),
            output_length=int(output),
            hash_ids=pack_ids(row.tobytes()),
            block_size=size if len(row) else None,
            block_lengths=None,
        )
        for request, input, output, row in zip(requests, inputs, outputs, rows, strict=True)
    ]


def factor_to_fit(
    requests: Sequence[TraceRequest], context: int, output_factor: float | None = None
) -> float:
    """The factor, at most 1, at which every prompt and its output fit in `context` tokens."""
    sharing = Sharing.of(requests)

    def needed(factor: float) -> int:
        inputs, outputs = _lengths(sharing, factor, output_factor)
        return int((inputs.clip(1) + outputs.clip(1)).max())

    if needed(1) <= context:
        return 1
    if (least := needed(0)) > context:
        raise InputError(
            f"No scale fits {context:,} tokens: a session's outputs, with one new token a turn, "
            f"need {least:,}. Raise --max-model-len, or lower --max-turns or --output-scale."
        )
    low, high = 0.0, 1.0
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if needed(middle) <= context else (low, middle)
    # A factor that makes blocks a whole number of tokens changes nothing in the sharing.
    size = common_block_size(requests)
    whole = math.floor(low * size) / size if size else 0
    return whole if whole >= 0.75 * low and needed(whole) <= context else low


def _lengths(sharing: Sharing, factor: float, output_factor: float | None) -> tuple[Ints, Ints]:
    def scaled(lengths: Ints, by: float) -> Ints:
        return np.maximum(np.ceil(lengths * by - 0.5), lengths > 0).astype(np.int64)

    inputs = scaled(sharing.input, factor)
    outputs = scaled(sharing.output, factor if output_factor is None else output_factor)
    appended = sharing.input - (sharing.input + sharing.output)[sharing.previous]
    for index in np.flatnonzero(sharing.extends).tolist():
        before = sharing.previous[index]
        growth = outputs[before] + (appended[index] > 0) if appended[index] >= 0 else 1
        inputs[index] = max(inputs[index], inputs[before] + growth)
    return inputs, outputs


def _block_size(requests: Sequence[TraceRequest], factor: float) -> int:
    """The old size scaled, if that is whole. Else small enough to land near every old edge."""
    size = (common_block_size(requests) or 0) * factor
    if size >= 1 and math.isclose(size, round(size)):
        return round(size)
    return max(1, int(size / 32))


def _block_keys(
    blocks: Blocks,
    index: int,
    old_length: int,
    length: int,
    factor: float,
    size: int,
    partial: bool,
) -> Ints:
    """Each new block is named by its position, and by the old block in which it ends.

    A turn that the next one extends gives up its partial block, whose id would not come again.
    """
    span = slice(blocks.starts[index], blocks.starts[index + 1])
    old_ends, old_keys = blocks.end[span], blocks.first[span].astype(np.int64)
    if not partial:
        old_ends = old_ends[old_ends <= old_length]
    ends = np.arange(size, length + size, size)
    old_blocks = old_ends.searchsorted((ends - 0.5) / factor)
    old_blocks = old_blocks[old_blocks < len(old_ends)]
    return old_keys[old_blocks] << 32 | np.arange(len(old_blocks))
