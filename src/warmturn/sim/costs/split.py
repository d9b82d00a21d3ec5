"""A step whose attention and FFN run on different workers, with a round trip in every layer."""

from functools import lru_cache, reduce

import numpy as np

from warmturn.sim.costs import roofline
from warmturn.sim.costs.layout import Layout
from warmturn.sim.costs.parameters import Constants
from warmturn.sim.costs.roofline import HIDDEN_BYTES, Peaks
from warmturn.sim.costs.work import Delays, Price, Real, Work


class SplitRoofline:
    """Each layout's `dp` counts all the copies on its side.

    The batch is cut into micro-batches, so that one is in attention while another is in the FFN.
    With fewer tokens than micro-batches, those that there are still run.
    """

    def __init__(
        self,
        attention: tuple[Layout, Constants],
        ffn: tuple[Layout, Constants],
        micro_batches: int,
        link_bytes_per_s: tuple[float, float],
        link_latency_s: float,
    ) -> None:
        """The links are those of one copy on each side."""
        (layout, constants), (ffn_layout, ffn_constants) = attention, ffn
        self.delays = Delays(constants.request_s, constants.token_s, constants.handover_s)
        self._attention = Peaks.of(layout), constants
        self._ffn = Peaks.of(ffn_layout), ffn_constants
        self._copies, self._micro_batches = ffn_layout.dp, micro_batches
        shape = layout.shape
        fan_out = min(shape.active_experts, ffn_layout.dp) if shape.experts else 1
        token_bytes = shape.layers * shape.hidden * HIDDEN_BYTES * fan_out
        self._token_s = [token_bytes / rate for rate in link_bytes_per_s]
        self._latency_s = shape.layers * link_latency_s
        self._fixed = lru_cache(4096)(self._fixed_s)

    def _fixed_s(self, tokens: int, all_tokens: int) -> tuple[float, float, float]:
        """Projections, FFN and the link one way, for one micro-batch in all layers."""
        each = -(-all_tokens // self._copies)
        sending = max(tokens * self._token_s[0], each * self._token_s[1])
        ffn = roofline.ffn_s(*self._ffn, each, all_tokens)
        return float(roofline.projections_s(*self._attention, tokens)), float(ffn), sending

    def price(self, work: Work) -> Price:
        peaks, constants = self._attention
        count = min(self._micro_batches, work.tokens)
        projections, ffn, sending = self._fixed(
            -(-work.tokens // count), -(-work.all_tokens // count)
        )
        attention = projections + roofline.attending_s(peaks, constants, work) / count

        def seconds(sending: float, latency: float) -> Real:
            trip = attention + ffn + 2 * (sending + latency)
            slowest = reduce(np.maximum, (attention, ffn, sending))
            # A layer takes a round trip, or the slowest part's time for all the micro-batches.
            drain = trip + (count - 1) * slowest
            total = np.maximum(trip, count * slowest) * (peaks.layers - 1) + drain
            return total / peaks.layers

        layers = seconds(sending, self._latency_s)
        transfer = layers - seconds(0.0, 0.0)
        if work.prompt_tokens:
            layers = roofline.launched_s(peaks, constants, layers, work.prompt_tokens)
        return Price([layers + roofline.sampling_s(peaks, constants, work.samples)], transfer)
