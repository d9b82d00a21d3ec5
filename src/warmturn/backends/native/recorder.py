"""`Ops` that compute nothing: they write down a program."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from warmturn.backends.native import operations as op
from warmturn.backends.native.adapters import Adapters
from warmturn.backends.native.cache import States
from warmturn.backends.native.layout import (
    CELL_BYTES,
    TILE,
    Buffer,
    Format,
    Packed,
    Tensor,
    count_chunks,
)
from warmturn.backends.native.program import Program
from warmturn.backends.native.weights import Weight, Weights
from warmturn.models.ops import Activation, KVLayer, Rope
from warmturn.models.weights import Matrix, Vector

_PARTIALS_BYTES = 16 << 20
_ATTENTION_TILES = 8  # kItemTiles in csrc/kernels/attention.h.
PRODUCT_SCRATCH = 21 * 1024 + 32 * 2 * TILE * CELL_BYTES
"""kSliceBytes, then the sums of kSliceTiles tiles, in csrc/kernels/linear.h."""


class Recorder:
    def __init__(
        self, program: Program, weights: Weights, states: States, adapters: Adapters
    ) -> None:
        self.program = program
        self.weights, self.states, self._adapters = weights, states, adapters
        self._packed: dict[tuple[Tensor, Format, bool], Packed] = {}
        self._producers: dict[Tensor, op.Linear] = {}
        self._angles: dict[Rope, Tensor] = {}
        self._sources: dict[int, Tensor] = {}

    def record(self, operation: op.Operation) -> None:
        self.program.operations.append(operation)

    def produce(self, width: int, operation: Callable[[Tensor], op.Operation]) -> Tensor:
        """Records an operation that writes a new tensor."""
        out = Tensor.empty(width)
        self.record(operation(out))
        return out

    def embed(self, table: Matrix) -> Tensor:
        if staging := self.weights.stage(table, self.program.rows):
            panels, order = staging.panels, staging.order
            return self.produce(table.inputs, lambda out: op.EmbedRows(panels, order, out))
        [weight] = self.weights.alike([table])
        return self.produce(table.inputs, lambda out: op.Embed(weight.panels, False, out))

    def embed_positions(self, table: Matrix) -> Tensor:
        [weight] = self.weights.alike([table])
        return self.produce(table.inputs, lambda out: op.Embed(weight.panels, True, out))

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._multiply(x, matrix, self.weights.of(matrix))

    def gated_linear(self, x: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
        weights = self.weights.of(matrix, gated=True)
        width = matrix.outputs // 2
        if not weights[0].gated:
            gate, up = self.split(self._multiply(x, matrix, weights), [width, width])
            return self.multiply(self.activate(gate, activation), up)
        out = Tensor.empty(width)
        gate_code = op.ACTIVATIONS[activation]
        self._producers[out] = self._product(x, weights[0], matrix.adaptable, out, gate_code)
        return out

    def _multiply(self, x: Tensor, matrix: Matrix, weights: list[Weight]) -> Tensor:
        out = Tensor.empty(matrix.outputs)
        for weight in weights:  # All in one stage.
            self.pack(x, weight.panels.format)
        slices = self.split(out, [weight.outputs for weight in weights])
        for weight, columns in zip(weights, slices, strict=True):
            self._product(x, weight, matrix.adaptable, columns, gate=0)
        return out

    def _product(
        self, x: Tensor, weight: Weight, adaptable: bool, out: Tensor, gate: int
    ) -> op.Linear:
        assert x.width == weight.panels.inputs
        cells = self.pack(x, weight.panels.format)
        slots = lora = None
        if adaptable and self._adapters.count:
            slots = self._adapters.table(weight)
            lora = Packed.empty(self._adapters.widest(weight), Format.f32)
            self.record(op.LoraDown(self.pack(x, Format.f32, adapted_only=True), slots, lora))
        product = op.Linear(cells, weight.panels, weight.bias, gate, slots, lora, out)
        self.record(product)
        self.program.need_scratch(PRODUCT_SCRATCH)
        return product

    def pack(self, x: Tensor, format: Format, *, adapted_only: bool = False) -> Packed:
        """x as cells. A gated product writes them itself, while its outputs are in registers."""
        key = (x, format, adapted_only)
        if key not in self._packed:
            packed = self._packed[key] = Packed.empty(x.width, format)
            producer = self._producers.get(x)
            if producer and adapted_only:
                producer.packed_if_adapted = packed
            elif producer and not producer.packed:
                producer.packed = packed
            else:
                self.record(op.Pack(x, adapted_only, packed))
        return self._packed[key]

    def split(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        assert sum(widths) == x.width
        return [x.columns(sum(widths[:index]), width) for index, width in enumerate(widths)]

    def select(self, x: Tensor, columns: Sequence[int]) -> Tensor:
        assert min(columns) >= 0 and max(columns) < x.width
        runs = _column_runs(columns)
        if len(runs) == 1 and not runs[0, 2]:
            return x.columns(columns[0], len(columns))
        return self.produce(len(columns), lambda out: op.Select(x, runs, out))

    def rms_norm(self, x: Tensor, weight: Vector, eps: float) -> Tensor:
        assert x.width % len(weight) == 0
        return self.produce(x.width, lambda out: op.Norm(x, weight, None, len(weight), eps, out))

    def layer_norm(self, x: Tensor, weight: Vector, bias: Vector, eps: float) -> Tensor:
        assert x.width == len(weight) == len(bias)
        return self.produce(x.width, lambda out: op.Norm(x, weight, bias, x.width, eps, out))

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        assert x.width == y.width
        return self.produce(x.width, lambda out: op.Add(x, y, out))

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        assert x.width == y.width
        return self.produce(x.width, lambda out: op.Multiply(x, y, out))

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self.produce(x.width, lambda out: op.Scale(x, float(factor), out))

    def scale_columns(self, x: Tensor, factors: Vector) -> Tensor:
        assert x.width == len(factors)
        return self.produce(x.width, lambda out: op.ScaleColumns(x, factors, out))

    def agreement(self, x: Tensor, y: Tensor, width: int) -> Tensor:
        assert x.width == y.width and x.width % width == 0
        return self.produce(x.width // width, lambda out: op.Agreement(x, y, out))

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return self.produce(x.width, lambda out: op.Activate(x, op.ACTIVATIONS[activation], out))

    def rotate(self, x: Tensor, rope: Rope) -> Tensor:
        assert x.width % rope.head_dim == 0
        if rope not in self._angles:
            self._angles[rope] = self.produce(
                2 * len(rope.frequencies),
                lambda out: op.Angles(rope.frequencies, float(rope.magnitude), out),
            )
        angles = self._angles[rope]
        return self.produce(x.width, lambda out: op.Rotate(x, angles, rope.head_dim, out))

    def store(self, keys: Tensor, values: Tensor, layer: KVLayer) -> None:
        assert keys.width == values.width == layer.heads * layer.head_dim
        self.record(op.StoreKV(keys, values, self.states.cache(layer)))

    def attend(
        self, queries: Tensor, layer: KVLayer, scale: float, sinks: Vector | None = None
    ) -> Tensor:
        attention = self.attention(queries, layer, scale, sinks)
        self.record(attention)
        self.record(op.MergeAttention(attention))
        self.program.need_scratch((2 * _ATTENTION_TILES + 1) * partial_bytes(layer))
        return attention.out

    def attention(
        self, queries: Tensor, layer: KVLayer, scale: float, sinks: Vector | None = None
    ) -> op.Attend:
        assert queries.width % (layer.heads * layer.head_dim) == 0
        return op.Attend(
            queries,
            self.states.cache(layer),
            float(scale),
            sinks,
            out=Tensor.empty(queries.width),
            # Filled before the step begins, so no other buffer may lie there.
            first_item=Buffer(row_bytes=4, fixed_bytes=8, shareable=False),
            partials=Buffer(fixed_bytes=_PARTIALS_BYTES),
            max_partials=_PARTIALS_BYTES // partial_bytes(layer),
        )


def partial_bytes(layer: KVLayer) -> int:
    return (1 + count_chunks(layer.head_dim) * TILE) * CELL_BYTES


def _column_runs(columns: Sequence[int]) -> NDArray[np.int32]:
    """As rows of ColumnRun in csrc/operations.h."""
    wanted = np.asarray(columns)
    steps = np.diff(wanted)
    # A run ends at a jump, and where it would turn from repeating to counting or back.
    breaks = (steps < 0) | (steps > 1)
    breaks[1:] |= (steps[1:] != steps[:-1]) & ~breaks[:-1]
    starts = np.concatenate([[0], np.flatnonzero(breaks) + 1])
    counts = np.diff(starts, append=len(wanted))
    repeats = (counts > 1) & (wanted[starts] == wanted[starts + counts - 1])
    return np.stack([wanted[starts], counts, repeats], axis=1).astype(np.int32)
