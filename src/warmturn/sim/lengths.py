"""How long a workload's requests are, and the block size that suits them."""

from collections.abc import Sequence
from typing import NamedTuple

from warmturn.core.state import BLOCK_SIZE
from warmturn.workload.trace import TraceRequest


class Lengths(NamedTuple):
    """Of a workload's requests."""

    mean: float
    longest_input: int
    longest: int

    @classmethod
    def of(cls, requests: Sequence[TraceRequest]) -> "Lengths":
        totals = [request.input_length + request.output_length for request in requests]
        longest_input = max(request.input_length for request in requests)
        return cls(sum(totals) / len(totals), longest_input, max(totals))

    @property
    def block_size(self) -> int:
        """Reuse is exact to the token, so a larger block costs only room: here at most 2%."""
        size = BLOCK_SIZE
        while size < 1024 and size * 2 <= self.mean / 24:
            size *= 2
        return size
