"""A LoRA adapter in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from warmturn.errors import ModelError


@dataclass(frozen=True)
class LoraPair:
    """Adds x @ down.T @ up.T to a module's output. The adapter's scaling is folded into `up`."""

    down: NDArray[np.float32]  # [rank, inputs]
    up: NDArray[np.float32]  # [outputs, rank]


@dataclass(frozen=True)
class Adapter:
    modules: Mapping[str, LoraPair]  # By `Part.module`.
    fingerprint: str  # A hash of the contents, which roots the prefix cache.
    name: str = "the adapter"  # As the user gave it.
    stored_as: Mapping[str, str] = field(default_factory=dict)  # Each module's name in the file.

    @property
    def rank(self) -> int:
        return max((len(pair.down) for pair in self.modules.values()), default=0)

    def check(self, shapes: Mapping[str, tuple[int, int]], max_rank: int) -> None:
        """Raises `ModelError` unless this fits a model with modules of these (outputs, inputs)."""
        for module, pair in self.modules.items():
            stored = self.stored_as.get(module, module)
            if module not in shapes:
                raise ModelError(
                    f"Tensor {stored}.lora_A.weight of {self.name} adapts {module}, which is not "
                    "a layer of this model that takes adapters. Load the model it was trained "
                    "on, or merge it into that model."
                )
            rank, (outputs, inputs) = len(pair.down), shapes[module]
            for half, found, wanted in (
                ("lora_A", pair.down.shape, (rank, inputs)),
                ("lora_B", pair.up.shape, (outputs, rank)),
            ):
                if found != wanted:
                    raise ModelError(
                        f"Tensor {stored}.{half}.weight of {self.name} has shape {list(found)}, "
                        f"but this model needs {list(wanted)}. Load the model it was trained on."
                    )
            if rank > max_rank:
                raise ModelError(
                    f"Tensor {stored}.lora_A.weight of {self.name} has rank {rank}, but "
                    f"max_lora_rank is {max_rank}. Raise max_lora_rank to {self.rank}."
                )
