"""The operations a model file is written in.

A tensor has one row per token of the step. Model files never look inside one, so the native
backend can record a model once and replay it, while the torch backend computes as it goes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

from warmturn.core.state import FullAttention, SlidingWindow
from warmturn.models.weights import Matrix, Vector

T = TypeVar("T")
"""A backend's tensor."""

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid", "tanh"]


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotates dimension i of each head with dimension i + len(frequencies); the rest pass."""

    head_dim: int
    frequencies: Vector  # The angle is float32(position) * frequency, in float32.
    magnitude: float = 1.0


@dataclass(frozen=True, eq=False)
class KVLayer:
    """One layer's keys and values. Layers that share them hold the same object."""

    kind: FullAttention | SlidingWindow
    heads: int
    head_dim: int


class Ops(Protocol[T]):
    def embed(self, table: Matrix) -> T:
        """The table's row for each token."""

    def embed_positions(self, table: Matrix) -> T:
        """The table's row for each position."""

    def linear(self, x: T, matrix: Matrix) -> T:
        """x times the matrix, plus its biases and each row's adapter."""

    def gated_linear(self, x: T, matrix: Matrix, activation: Activation) -> T:
        """activation(first part's output) * (second part's output)."""

    def split(self, x: T, widths: Sequence[int]) -> list[T]:
        """Neighbouring ranges of columns."""

    def rms_norm(self, x: T, weight: Vector, eps: float) -> T:
        """Normalises each run of len(weight) columns by itself: the whole row, or each head."""

    def layer_norm(self, x: T, weight: Vector, bias: Vector, eps: float) -> T: ...

    def add(self, x: T, y: T) -> T: ...

    def multiply(self, x: T, y: T) -> T: ...

    def scale(self, x: T, factor: float) -> T: ...

    def activate(self, x: T, activation: Activation) -> T: ...

    def rotate(self, x: T, rope: Rope) -> T:
        """The rotary embedding of every head in x."""

    def store(self, keys: T, values: T, layer: KVLayer) -> None:
        """Writes this step's keys and values to the cache."""

    def attend(self, queries: T, layer: KVLayer, scale: float, sinks: Vector | None = None) -> T:
        """Causal attention over the layer as stored. A sink is one more logit for each head."""
