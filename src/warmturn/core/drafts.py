"""How many tokens to guess, from how often guesses were right and how full the steps are."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

MAX_DRAFT_TOKENS = 63
MAX_LAG = 6
"""Recurrent state that is further behind than this catches up before the next guess."""

_MARGIN = 1.15  # A guess must promise this many times what it costs.
_ROW_COST = 0.02  # Of a step, for what never overlaps with reading the weights.
_RIDGES = [2 * 1.25**power for power in range(22)]
_MODEL_MISS = 0.3
_PRIOR = 1.5  # The misses that a sequence starts with, both seen and foreseen.
_MEMORY = 0.9  # What is left of the past after each draft.
_FORGIVENESS = 0.98  # And after each step without one, so that a poor drafter is tried again.


def usual_miss(match: int | None, depth: int) -> float:
    """The chance that guess number `depth` is wrong when all before it were right.

    `match` is the length of the repeated text that the guesses continue, or None for a model's.
    """
    return _MODEL_MISS if match is None else min(0.9, 3 / (match + depth + 1.5))


@dataclass(slots=True)
class Record:
    """One sequence's recent misses, against those that `usual_miss` foresaw."""

    seen: float = 0.0
    foreseen: float = 0.0

    @property
    def surprise(self) -> float:
        return (self.seen + _PRIOR) / (self.foreseen + _PRIOR)

    def learn(self, match: int | None, accepted: int, missed: bool) -> None:
        foreseen = sum(usual_miss(match, depth) for depth in range(accepted + missed))
        self.seen = self.seen * _MEMORY + missed
        self.foreseen = self.foreseen * _MEMORY + foreseen

    def rest(self) -> None:
        self.seen *= _FORGIVENESS
        self.foreseen *= _FORGIVENESS


@dataclass(slots=True)
class Draft:
    """Guesses at the tokens that follow a request's known ones."""

    tokens: Sequence[int]
    match: int | None
    scheduled: bool = False
    accepted: int = 0


@dataclass(slots=True)
class DraftTotals:
    """Only what a step has checked is counted."""

    drafts: int = 0
    whole: int = 0  # Drafts of which every token was accepted,
    futile: int = 0  # and those of which none was.
    tokens: int = 0
    accepted: int = 0

    def count(self, draft: Draft) -> None:
        self.drafts += 1
        self.whole += draft.accepted == len(draft.tokens)
        self.futile += draft.accepted == 0
        self.tokens += len(draft.tokens)
        self.accepted += draft.accepted


def _cost(rows: int, ridge: float) -> float:
    return math.hypot(1, rows / ridge) + _ROW_COST * rows


@dataclass(frozen=True, slots=True)
class DraftPolicy:
    """Lengthens a draft for as long as that raises the tokens expected per unit of time."""

    ridge: float = 8.0
    """The rows at which a step's arithmetic takes as long as reading its weights."""
    most: int = 23
    drafter_cost: float = 0.0  # Of guessing one token for each sequence, in steps.
    fixed: bool = False  # Always `most`, whatever the acceptance and the load.

    def cost(self, rows: int) -> float:
        """The time of a step, where reading the weights takes 1."""
        return _cost(rows, self.ridge)

    def fitted(self, timings: Iterable[tuple[int, float]]) -> "DraftPolicy":
        """With the ridge that best explains how many seconds steps of so many rows took."""
        by_size: defaultdict[int, list[tuple[float, int]]] = defaultdict(list)
        for rows, seconds in timings:
            by_size[rows.bit_length()].append((max(seconds, 1e-9), rows))
        fastest = [min(steps) for steps in by_size.values()]  # Noise only ever adds time.
        if len(fastest) < 2:
            return self

        def misfit(ridge: float) -> float:
            logs = [math.log(seconds / _cost(rows, ridge)) for seconds, rows in fastest]
            return sum(x * x for x in logs) - sum(logs) ** 2 / len(logs)

        return replace(self, ridge=min(_RIDGES, key=misfit))

    def has_room(self, sequences: int) -> bool:
        """False if steps are so full that even a sure guess would gain nothing."""
        return self.fixed or self.cost(2 * sequences) < (1 + 0.9 / _MARGIN) * self.cost(sequences)

    def length(self, record: Record, match: int | None, sequences: int, lag: int = 0) -> int:
        """The best length if all the sequences guess alike. `lag` rows are run again with it."""
        if lag > MAX_LAG:
            return 0
        if self.fixed:
            return self.most
        surprise, drafting = record.surprise, self.drafter_cost * self.cost(sequences)
        chance, tokens, time = 1.0, 1.0, self.cost(sequences * (1 + lag))
        for depth in range(self.most):
            chance *= 1 - min(1.0, surprise * usual_miss(match, depth))
            longer = self.cost(sequences * (2 + lag + depth)) + drafting * (depth + 1)
            if chance / tokens <= _MARGIN * (longer - time) / time:
                return depth
            tokens, time = tokens + chance, longer
        return self.most
