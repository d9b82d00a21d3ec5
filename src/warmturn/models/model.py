"""What a backend needs to know of any architecture."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from warmturn.core.state import StateKind
from warmturn.models.ops import KVLayer, Ops, T


class Embedding(Protocol):
    def __call__(self, ops: Ops[T]) -> T: ...


class Layer(Protocol):
    def __call__(self, ops: Ops[T], x: T) -> T: ...


@dataclass(frozen=True)
class Model:
    """Logits are head(layers[-1](... layers[0](embedding))). The head works row by row."""

    embedding: Embedding
    layers: Sequence[Layer]
    head: Layer
    states: Sequence[KVLayer]  # Each once, however many layers read it.
    vocab_size: int
    max_positions: int

    @property
    def groups(self) -> list[StateKind]:
        """The kinds of state, in the order of a sequence's block tables."""
        return list(dict.fromkeys(state.kind for state in self.states))
