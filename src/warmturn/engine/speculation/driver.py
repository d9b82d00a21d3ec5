"""Gives the drafter its turn after each step, and tells the scheduler what a row costs here."""

from collections import deque
from collections.abc import Sequence

from warmturn import core
from warmturn.engine.generation import Context
from warmturn.engine.sampled import Sampled
from warmturn.engine.speculation.drafter import Drafter, Wanting

_TIMED_STEPS = 128
_FIRST_FIT, _FIT_EVERY = 4, 32


class Speculation:
    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        self._timings: deque[tuple[int, float]] = deque(maxlen=_TIMED_STEPS)
        self._until_fit = _FIRST_FIT

    def after(
        self, context: Context, step: core.Step, chunks: Sequence[core.Chunk], seconds: float
    ) -> None:
        """`chunks` are those of the step that were not stale. Their tokens have been sampled."""
        scheduler, owners = context.scheduler, context.owners
        self._timings.append((step.num_tokens, seconds))
        self._until_fit -= 1
        if not self._until_fit:
            self._until_fit = _FIT_EVERY
            scheduler.draft_policy = scheduler.draft_policy.fitted(self._timings)
        wanting: Wanting = {}
        if scheduler.has_room_to_guess():
            wanting = {
                chunk.request: generation
                for chunk in chunks
                if chunk.samples and isinstance(generation := owners.get(chunk.request), Sampled)
            }
        self.drafter.guess(scheduler, chunks, wanting)
