"""What a backend offers beyond `Backend` if its work goes on after a call has returned."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from warmturn.backends.base import Span


@dataclass(frozen=True, slots=True)
class Draw:
    """How to choose a token from one row of a step, where its logits are."""

    row: int
    temperature: float  # 0 is greedy.
    top_k: int  # 0 keeps all.
    top_p: float
    min_p: float
    chance: float
    logprobs: int | None  # How many alternatives to report.


class Drawn(NamedTuple):
    token: int
    peak: float  # The largest logit. A NaN counts as largest.
    logprob: float  # These two only if they were asked for.
    alternatives: dict[int, float]


@runtime_checkable
class QueueingBackend(Protocol):
    """`forward` is `launch`, then `land`. All calls take effect in the order they were made."""

    stages: int
    """So many steps can be worked on at once."""
    runs_ahead: bool
    """Whether a step may read tokens that the one before it draws."""

    def launch(self, tokens: Sequence[int], spans: Sequence[Span], draws: Sequence[Draw]) -> None:
        """Starts a step. A token of -1 - i stands for that of draw i of the step before."""

    def land(self) -> list[Drawn]:
        """Waits for the oldest step. `logits` and `predict` then read its rows."""

    def watch(self, on_failure: Callable[[Exception], None]) -> None:
        """Has this called, on any thread, if the backend fails while no one is calling it."""

    def device_memory(self) -> int | None:
        """The bytes that weights and cache may take on all its GPUs. None if it has none."""

    def cache_memory(self) -> int:
        """On GPUs: loads the weights, runs the largest step, and says what is left for blocks."""
