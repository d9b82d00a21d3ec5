"""A LoRA adapter in memory."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class LoraPair:
    """Adds x @ down.T @ up.T to a module's output. The adapter's scaling is folded into `up`."""

    down: NDArray[np.float32]  # [rank, inputs]
    up: NDArray[np.float32]  # [outputs, rank]


@dataclass(frozen=True)
class Adapter:
    modules: Mapping[str, LoraPair]  # By `Part.module`.
    fingerprint: str  # A hash of the contents, which roots the prefix cache.
