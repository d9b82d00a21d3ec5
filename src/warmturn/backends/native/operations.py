"""The operations of csrc/operations.h, field for field. That file says what each one does."""

from dataclasses import dataclass
from typing import ClassVar, get_args

from warmturn.backends.native.cache import Cache
from warmturn.backends.native.layout import Buffer, Packed, Panels, Tensor
from warmturn.backends.native.memory import Region
from warmturn.models.ops import Activation
from warmturn.models.weights import Vector

ACTIVATIONS: dict[Activation, int] = {name: i for i, name in enumerate(get_args(Activation), 1)}


@dataclass
class Operation:
    by_row: ClassVar[bool] = False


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
