"""The operations of csrc/operations.h, field for field. That file says what each one does."""

from dataclasses import dataclass
from typing import ClassVar, get_args

import numpy as np
from numpy.typing import NDArray

from warmturn.backends.native.cache import Cache, Room
from warmturn.backends.native.layout import Buffer, Format, Packed, Panels, Tensor
from warmturn.backends.native.memory import Region
from warmturn.models.ops import Activation
from warmturn.models.weights import Vector

ACTIVATIONS: dict[Activation, int] = {name: i for i, name in enumerate(get_args(Activation), 1)}


@dataclass
class Structure:
    """Reaches C++ as the tuple of its fields."""


@dataclass
class Operation(Structure):
    by_row: ClassVar[bool] = False
    every_row: ClassVar[bool] = False
    """It writes state, or reads rows that were laid out before the step, so it can skip none."""


@dataclass
class RowOperation(Operation):
    by_row: ClassVar[bool] = True


@dataclass
class Embed(RowOperation):
    table: Panels
    by_position: bool
    out: Tensor


@dataclass
class Gather(RowOperation):
    x: Tensor
    out: Tensor


@dataclass
class Add(RowOperation):
    x: Tensor
    y: Tensor
    out: Tensor


@dataclass
class Multiply(RowOperation):
    x: Tensor
    y: Tensor
    out: Tensor


@dataclass
class Scale(RowOperation):
    x: Tensor
    factor: float
    out: Tensor


@dataclass
class ScaleColumns(RowOperation):
    x: Tensor
    factors: Vector
    out: Tensor


@dataclass
class Select(RowOperation):
    x: Tensor
    runs: NDArray[np.int32]
    out: Tensor


@dataclass
class Agreement(RowOperation):
    x: Tensor
    y: Tensor
    out: Tensor


@dataclass
class Activate(RowOperation):
    x: Tensor
    activation: int
    out: Tensor


@dataclass
class Norm(RowOperation):
    x: Tensor
    weight: Vector
    bias: Vector | None
    size: int
    eps: float
    out: Tensor


@dataclass
class Angles(RowOperation):
    frequencies: Vector
    magnitude: float
    out: Tensor


@dataclass
class Rotate(RowOperation):
    x: Tensor
    angles: Tensor
    head_dim: int
    out: Tensor


@dataclass
class Pack(RowOperation):
    x: Tensor
    adapted_only: bool
    out: Packed


@dataclass
class StoreKV(RowOperation):
    every_row = True
    keys: Tensor
    values: Tensor
    cache: Cache


@dataclass
class LoraDown(Operation):
    x: Packed
    slots: Region
    out: Packed


@dataclass
class Linear(Operation):
    x: Packed
    weights: Panels
    bias: Region | None
    gate: int
    slots: Region | None
    lora: Packed | None
    out: Tensor | None
    packed: Packed | None = None
    packed_if_adapted: Packed | None = None
    alpha: float = 0.0
    limit: float = 0.0


@dataclass
class Attend(Operation):
    queries: Tensor
    cache: Cache
    scale: float
    sinks: Vector | None
    out: Tensor
    first_item: Buffer
    partials: Buffer
    max_partials: int


@dataclass
class MergeAttention(RowOperation):
    attend: Attend


@dataclass
class Routes(Structure):
    experts: int
    active: int
    choices: Buffer
    row_of_slot: Buffer
    batches: Buffer
    num_batches: Buffer


@dataclass
class Route(RowOperation):
    routes: Routes
    logits: Tensor
    normalize: bool
    scales: Vector | None


@dataclass
class SortByExpert(Operation):
    routes: Routes
    x: Packed


@dataclass
class ExpertLinear(Operation):
    routes: Routes
    first: Linear
    stride: int


@dataclass
class MixExperts(RowOperation):
    routes: Routes
    outputs: Tensor
    out: Tensor


@dataclass
class Convolve(Operation):
    every_row = True
    x: Tensor
    weight: Vector
    taps: int
    dilation: int
    activation: int
    state: Room
    out: Tensor


@dataclass
class Decay(RowOperation):
    steps: Tensor
    bias: Vector
    rates: Vector
    out: Tensor


@dataclass
class DeltaRule(Operation):
    every_row = True
    queries: Tensor
    keys: Tensor
    values: Tensor
    writes: Tensor
    decays: Tensor
    key_dim: int
    value_dim: int
    state: Room
    out: Tensor


@dataclass
class HashNgrams(Operation):
    every_row = True
    heads: NDArray[np.uint64]
    num_heads: int
    multipliers: NDArray[np.uint64]
    longest: int
    separator: int
    state: Room
    out: Buffer


@dataclass
class EmbedRows(RowOperation):
    every_row = True
    table: Panels
    rows: Buffer | NDArray[np.int64]
    out: Tensor


@dataclass
class Index(Structure):
    state: Room
    format: Format
    dim: int
    group: int
    chosen: int


@dataclass
class StoreIndex(RowOperation):
    every_row = True
    keys: Tensor
    index: Index


@dataclass
class PoolKeys(Operation):
    every_row = True
    index: Index
    norm: Vector
    eps: float
    frequencies: Vector
    pairs: int
    magnitude: float


@dataclass
class ScoreGroups(Operation):
    index: Index
    probes: Tensor
    nominees: Buffer


@dataclass
class ChooseGroups(RowOperation):
    scores: ScoreGroups
    out: Buffer


@dataclass
class AttendSparse(Operation):
    attend: Attend
    index: Index
    chosen: Buffer


@dataclass
class MergeSparse(RowOperation):
    attend: AttendSparse
