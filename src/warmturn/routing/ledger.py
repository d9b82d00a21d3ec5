"""The tokens that each worker holds for sessions, and has promised to turns in flight."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from warmturn.routing.workers import Worker


@dataclass(eq=False, slots=True)
class Holding:
    """One session on one worker."""

    session: str
    tokens: int = 0
    busy: int = 0  # Turns in flight.
    leaving: bool = False  # It goes when they have ended.
    changed_at: float = 0.0


class Account:
    """One worker's page of the ledger."""

    __slots__ = ("holdings", "reserved", "resident", "worker")

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.holdings: OrderedDict[str, Holding] = OrderedDict()  # Least recently used first.
        self.resident = 0
        self.reserved = 0

    def tokens(self, session: str) -> int:
        holding = self.holdings.get(session)
        return 0 if holding is None or holding.leaving else holding.tokens

    def idle(self, but: str) -> Iterator[Holding]:
        return (h for h in self.holdings.values() if not h.busy and h.session != but)

    def lacking(self, growth: int, headroom: int) -> int:
        """How many tokens must go for this much more to fit."""
        if (capacity := self.worker.capacity) is None:
            return 0
        return max(0, self.resident + self.reserved + growth + headroom - capacity)

    def reserve(self, session: str | None, length: int, now: float) -> "Reservation":
        """Promises the growth to `length`. With no session, nothing stays afterwards."""
        holding = None
        if session is not None:
            holding = self.hold(session, now)
            holding.busy += 1
        growth = max(0, length - (holding.tokens if holding else 0))
        self.reserved += growth
        return Reservation(self, holding, growth)

    def hold(self, session: str, now: float) -> Holding:
        holding = self.holdings.get(session) or self.holdings.setdefault(session, Holding(session))
        self.holdings.move_to_end(session)
        holding.leaving, holding.changed_at = False, now
        return holding

    def resize(self, holding: Holding, tokens: int) -> None:
        self.resident += tokens - holding.tokens
        holding.tokens = tokens

    def drop(self, session: str) -> bool:
        """Whether it has gone now. One that is in use goes with its last turn."""
        if (holding := self.holdings.get(session)) is None:
            return False
        if holding.busy:
            holding.leaving = True
            return False
        self.resize(self.holdings.pop(session), 0)
        return True

    def check_invariants(self, reservations: Iterable["Reservation"]) -> None:
        own = [each for each in reservations if each.account is self and each.open]
        assert self.reserved == sum(each.tokens for each in own)
        assert self.resident == sum(holding.tokens for holding in self.holdings.values())
        for holding in self.holdings.values():
            assert holding.busy == sum(each.holding is holding for each in own)
            assert holding.busy or (holding.tokens > 0 and not holding.leaving)


@dataclass(eq=False, slots=True)
class Reservation:
    account: Account
    holding: Holding | None
    tokens: int
    open: bool = True

    def settle(self, length: int | None, now: float) -> bool:
        """Commits a session of `length` tokens, or with None releases. Only the first call counts.

        Returns whether the session has thereby left the worker.
        """
        if not self.open:
            return False
        self.open = False
        account, holding = self.account, self.holding
        account.reserved -= self.tokens
        if holding is None:
            return False
        holding.busy -= 1
        holding.changed_at = now
        if length is not None:
            account.resize(holding, length)
            account.holdings.move_to_end(holding.session)
        return (holding.leaving or not holding.tokens) and account.drop(holding.session)


def victims(candidates: Iterable[Holding], lacking: int) -> list[Holding] | None:
    """The first candidates that together free enough, or None if all of them would not."""
    chosen = []
    for holding in candidates:
        if lacking <= 0:
            break
        chosen.append(holding)
        lacking -= holding.tokens
    return chosen if lacking <= 0 else None
