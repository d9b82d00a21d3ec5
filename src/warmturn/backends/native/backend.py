"""Records a model once, and replays it in one call for each step."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from warmturn.backends.base import MAX_LOGIT_ROWS, NO_ADAPTER, Footprint, Span
from warmturn.backends.native import _native
from warmturn.backends.native.adapters import Adapters
from warmturn.backends.native.cache import States
from warmturn.backends.native.export import copy_in, copy_out
from warmturn.backends.native.isa import choose_isa
from warmturn.backends.native.layout import Format
from warmturn.backends.native.memory import Arena, Region
from warmturn.backends.native.operations import Gather
from warmturn.backends.native.ops import NativeOps
from warmturn.backends.native.program import Program
from warmturn.backends.native.weights import Weights
from warmturn.backends.portable import BlockFormat, Bytes
from warmturn.backends.settings import BackendSettings
from warmturn.checkpoints.adapter import Adapter
from warmturn.errors import ConfigError
from warmturn.models.model import Model

KERNEL_REVISION = 2
"""Raise it with any change to the kernels that can change a bit of their results."""


class NativeBackend:
    def __init__(self, model: Model, settings: BackendSettings) -> None:
        _check(settings)
        self._model, self._settings = model, settings
        self._isa = choose_isa()
        self._work = Arena("activations")
        self._weights = Weights(settings, self._isa)
        self._states = States(
            model.groups, Format.f32 if settings.dtype == "float32" else Format.bf16
        )
        self._portable = BlockFormat(model, 4 if settings.dtype == "float32" else 2)
        self._adapters = Adapters(settings, self._isa, self._work)
        self._groups = list(self._states.groups.values())
        self._pool = _native.Pool(settings.threads)
        self._spans: Sequence[Span] = ()
        self._record()
        self.footprint = Footprint(
            self._weights.arena.size, [group.block_bytes for group in self._groups]
        )

    def _record(self) -> None:
        """The layers are one program. The head is another, which runs only for chosen rows."""
        self._body = Program(self._settings.max_num_batched_tokens, self._settings.threads)
        ops = NativeOps(self._body, self._weights, self._states, self._adapters)
        hidden = ops.once(self._model.embedding)
        for layer in self._model.layers:
            hidden = layer(ops, hidden)
        hidden.buffer.shareable = False

        self._head = Program(MAX_LOGIT_ROWS, self._settings.threads)
        ops = NativeOps(self._head, self._weights, self._states, self._adapters)
        chosen = ops.produce(hidden.width, lambda out: Gather(hidden, out))
        self._output = self._model.head(ops, chosen)
        self._output.buffer.shareable = False

    def load(self, num_blocks: Sequence[int]) -> None:
        for group, blocks in zip(self._groups, num_blocks, strict=True):
            group.reserve(blocks)
        self._weights.load()
        self._body.place(self._work)
        self._head.place(self._work)
        scratch_bytes = max(self._body.scratch_bytes, self._head.scratch_bytes)
        scratch = self._work.take(scratch_bytes * self._settings.threads)
        self._work.reserve()

        self._limits = np.array([num_blocks, [group.window for group in self._groups]], np.int32)
        self._layers = self._plan(self._body, self._model.vocab_size, self._limits, scratch)
        self._top = self._plan(self._head, self._body.rows, self._limits[:, :0], scratch)
        output = self._output
        assert output.buffer.region
        rows = output.buffer.region.bytes.view(np.float32).reshape(-1, output.buffer.row_bytes // 4)
        self._logits = rows[:, output.first_column :][:, : self._model.vocab_size]

    def _plan(
        self, program: Program, tokens: int, limits: NDArray[np.int32], scratch: Region
    ) -> _native.Plan:
        blocks, windows = limits
        capacity = (
            *(program.rows, tokens, self._adapters.count),
            *(blocks.ctypes.data, windows.ctypes.data, len(blocks)),
            *(scratch.address, scratch.size // program.threads),
        )
        plan = _native.Plan(self._isa, self._pool, capacity)
        program.add_to(plan)
        return plan

    def numerics(self) -> dict[str, str]:
        formats = sorted({weight.panels.format for weight in self._weights.all})
        names = {Format.q8: "int8", Format.q4: "int4"}
        return {
            "backend": "native",
            "device": "cpu",
            "isa": self._isa.partition("_")[0],
            "kernels": f"{self._isa}-{KERNEL_REVISION}",
            "weights": ",".join(names.get(format, format.name) for format in formats),
            "quantization": self._settings.quantization,
            "kv": self._states.format.name,
        }

    def copy_block(self, group: int, source: int, target: int) -> None:
        self._groups[group].copy_block(source, target)

    def export_block(self, group: int, block: int, stop: int) -> Bytes:
        data = self._portable.empty(group, stop)
        for state, array in self._portable.arrays(group, stop, data).items():
            copy_out(state, self._states.memory(state, block), stop, array)
        return data

    def import_block(self, group: int, block: int, stop: int, data: Bytes) -> None:
        for state, array in self._portable.arrays(group, stop, data).items():
            copy_in(state, self._states.memory(state, block), stop, array)

    def forward(self, tokens: Sequence[int], spans: Sequence[Span]) -> None:
        self._spans = spans
        self._layers.run(tokens, [(s.start, s.count, s.adapter, s.tables) for s in spans])

    def logits(self, rows: Sequence[int]) -> NDArray[np.float32]:
        if any(span.adapter != NO_ADAPTER for span in self._spans):
            slots = [span.adapter for span in self._spans for _ in range(span.count)]
            self._top.run(rows, [(0, 1, slots[row], ()) for row in rows])
        elif len(rows):
            self._top.run(rows, [(0, len(rows), NO_ADAPTER, ())])
        return self._logits[: len(rows)]

    def set_adapter(self, slot: int, adapter: Adapter | None) -> None:
        self._adapters.fill(slot, adapter)

    def close(self) -> None:
        """Gives the memory back now, whoever still holds this object."""
        self._pool.stop()
        self._layers = self._top = _native.Plan(self._isa, self._pool, (0,) * 8)  # Takes no rows.
        self._logits = np.empty((0, 0), np.float32)
        self._adapters.clear()
        for arena in (self._work, self._weights.arena, *(group.arena for group in self._groups)):
            arena.release()


def _check(settings: BackendSettings) -> None:
    if settings.device not in ("auto", "cpu"):
        raise ConfigError(
            f'The native backend runs on the CPU, not on "{settings.device}": '
            'use backend="torch" for that device.',
            param="device",
        )
    for name in (
        "tensor_parallel_size",
        "pipeline_parallel_size",
        "async_scheduling",
        "ray_address",
    ):
        if (value := getattr(settings, name)) and value != getattr(BackendSettings, name):
            raise ConfigError(f'{name}={value} needs backend="torch".', param=name)
    if settings.dtype == "float16":
        raise ConfigError(
            'The native backend computes in bfloat16 or float32: use one, or backend="torch".',
            param="dtype",
        )
