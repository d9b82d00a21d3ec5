"""What follows a model's last stored state runs only for the rows whose logits are read.

In most models that is the last layer from its attention on. Where later layers share an earlier
one's keys and values, it is all of them.
"""

from collections.abc import Sequence
from dataclasses import replace

from warmturn.backends.base import Span
from warmturn.backends.native.layout import Buffer
from warmturn.backends.native.routine import Routine


class Tail:
    def __init__(self, routine: Routine, carried: Sequence[Buffer]) -> None:
        """`carried` are the buffers that it takes over from the operations before it."""
        self._routine, self._carried = routine, carried
        self._places: dict[int, int] | None = None

    def run(self, tokens: Sequence[int], spans: Sequence[Span]) -> Sequence[Span]:
        """Moves the rows that will be read to the front, runs them, and returns their spans."""
        self._places = None
        if any(span.unread for span in spans):
            rows, spans = _without_unread(spans)
            self._places = {row: place for place, row in enumerate(rows)}
            tokens = [tokens[row] for row in rows]
            for buffer in self._carried:
                buffer.rows[: len(rows)] = buffer.rows[rows]
        if spans:
            self._routine.run(tokens, spans)
        return spans

    def locate(self, rows: Sequence[int]) -> Sequence[int]:
        """Where these rows of the last step now lie."""
        if self._places is None:
            return rows
        try:
            return [self._places[row] for row in rows]
        except KeyError as row:
            raise ValueError(f"row {row} is unread, or out of range") from None


def _without_unread(spans: Sequence[Span]) -> tuple[list[int], list[Span]]:
    rows: list[int] = []
    kept, end = [], 0
    for span in spans:
        end += span.count
        if count := span.count - span.unread:
            rows += range(end - count, end)
            kept.append(replace(span, start=span.start + span.unread, count=count, unread=0))
    return rows, kept
