"""A profile: what steps cost on a machine that was measured, and its stored form."""

import math
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from warmturn.sim.costs.shape import Shape
from warmturn.sim.costs.stored import Accuracy, read_versioned
from warmturn.sim.costs.work import Delays, Price, Real, Work

VERSION = 1
KNOTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
"""A step's time is linear in its tokens between these, and beyond the last."""

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e4)]
_Size = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
_Slopes = Annotated[list[_Seconds], msgspec.Meta(min_length=len(KNOTS), max_length=len(KNOTS))]


class StepTimes(msgspec.Struct, kw_only=True):
    """In the order of `features`."""

    step_s: _Seconds
    sample_s: _Seconds
    position_s: _Seconds  # For each position whose keys and values are read.
    pair_s: _Seconds  # For each query and key of a prompt.
    token_s: _Slopes  # For each token after each knot.

    def as_list(self) -> list[float]:
        return [self.step_s, self.sample_s, self.position_s, self.pair_s, *self.token_s]


class Profile(msgspec.Struct, kw_only=True):
    version: int = VERSION
    model: str
    engine: str
    machine: str | None = None
    options: dict[str, Any] = {}  # Those that decide the speed.
    max_num_seqs: _Size
    max_num_batched_tokens: _Size
    kv_cache_tokens: _Size
    max_model_len: _Size | None = None
    steps: StepTimes
    request_s: _Seconds
    prompt_token_s: _Seconds
    handover_s: _Seconds = 0.005
    transfer_token_s: _Seconds | None = None  # None: no transfer was measured.
    longest_context: _Size  # These two are what the probes reached.
    largest_batch: _Size
    accuracy: Accuracy  # On the probes themselves.


def read_profile(path: Path) -> Profile:
    return read_versioned(path, Profile, VERSION, "warmturn profile")


def features(work: Work, shape: Shape | None) -> list[Real]:
    """What a step's time is a weighted sum of."""
    windowed = shape.window_layers / shape.layers if shape else 0.0
    context = work.context * (1 - windowed) + work.window_context * windowed
    pairs = work.pairs * (1 - windowed) + work.window_pairs * windowed
    spans = pairwise((*KNOTS, math.inf))
    tokens = [np.minimum(np.maximum(work.tokens - low, 0), high - low) for low, high in spans]
    return [1, work.samples, context, pairs, *tokens]


class Measured:
    def __init__(self, profile: Profile, shape: Shape | None) -> None:
        self.delays = Delays(profile.request_s, profile.prompt_token_s, profile.handover_s)
        self._weights, self._shape = profile.steps.as_list(), shape

    def price(self, work: Work) -> Price:
        seconds = 0.0
        for weight, feature in zip(self._weights, features(work, self._shape), strict=True):
            seconds = seconds + weight * feature
        return Price([seconds])
