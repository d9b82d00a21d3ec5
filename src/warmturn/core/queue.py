"""The order in which requests are served."""

import heapq
from dataclasses import dataclass, field
from typing import NamedTuple

from warmturn.core.checkpoints import Checkpoints
from warmturn.core.drafts import Draft, Record
from warmturn.core.request import Request
from warmturn.core.step import Step
from warmturn.core.tables import Tables
from warmturn.core.tokens import Chain


class Rank(NamedTuple):
    """Lower goes first. It never changes, so only so many requests can ever pass a given one."""

    background: bool
    due: float  # The time of arrival, moved by the priority.
    serial: int


@dataclass(eq=False, slots=True)
class Ticket:
    """What the scheduler knows of a request that has not ended."""

    request: Request
    rank: Rank
    chain: Chain
    checkpoints: Checkpoints
    tables: Tables | None = None  # Only while it runs.
    last_step: Step | None = None  # The latest in flight with a chunk of it.
    reached: int = 0  # The most it has ever computed.
    started: bool = False
    queued: bool = False
    wants_token: bool = False  # Its logits are out, and the caller has not appended yet.
    overtaken: int = 0
    draft: Draft | None = None  # From when it is offered until it has been checked.
    record: Record = field(default_factory=Record)


class Queue:
    """The waiting requests, by rank."""

    def __init__(self) -> None:
        self._heap: list[tuple[Rank, Ticket]] = []
        self._size = 0
        self.tokens = 0  # These two leave out background requests.
        self.preempted = 0

    def __len__(self) -> int:
        return self._size

    def tickets(self) -> list[Ticket]:
        return [ticket for _, ticket in self._heap if ticket.queued]

    def push(self, ticket: Ticket) -> None:
        heapq.heappush(self._heap, (ticket.rank, ticket))
        ticket.queued = True
        self._count(ticket.request, 1)

    def _count(self, request: Request, change: int) -> None:
        self._size += change
        if not request.background:
            self.tokens += change * len(request.tokens)
            self.preempted += change * (request.preemptions > 0)

    def peek(self) -> Ticket | None:
        return self._heap[0][1] if self._heap else None

    def remove(self, ticket: Ticket) -> None:
        """Any but the first is only marked, and may not be pushed again."""
        ticket.queued = False
        self._count(ticket.request, -1)
        while self._heap and not self._heap[0][1].queued:
            heapq.heappop(self._heap)
        if len(self._heap) > 2 * self._size:
            self._heap = [item for item in self._heap if item[1].queued]
            heapq.heapify(self._heap)
