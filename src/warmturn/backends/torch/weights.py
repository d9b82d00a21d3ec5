"""A model's weights and adapters, on the device."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmturn.checkpoints.adapter import Adapter
from warmturn.models import Model
from warmturn.models.weights import Matrix, Vector

READ_VALUES = 1 << 22
"""Values read at a time, so that loading never holds a large tensor twice."""


class Weights:
    def __init__(self, model: Model, device: torch.device, dtype: torch.dtype) -> None:
        self._declared = model.find(Matrix)
        self._device, self._dtype = device, dtype
        self.bytes = sum(m.outputs * m.inputs for m in self._declared) * dtype.itemsize
        self.matrices: dict[Matrix, Tensor] = {}
        self.biases: dict[Matrix, Tensor] = {}
        self.adapters: dict[int, dict[str, tuple[Tensor, Tensor]]] = {}
        self._vectors: dict[int, Tensor] = {}

    def load(self, on_load: Callable[[int, int], None] | None) -> None:
        loaded = 0
        for matrix in self._declared:
            for count in self._read(matrix):
                loaded += count
                if on_load:
                    on_load(loaded, self.bytes)
            if any(part.bias for part in matrix.parts):
                biases = [p.bias.floats() if p.bias else np.zeros(p.outputs) for p in matrix.parts]
                self.biases[matrix] = self._copy(np.concatenate(biases, dtype=np.float32))

    def _read(self, matrix: Matrix) -> Iterator[int]:
        """Yields the bytes of each run of rows once it is in place."""
        whole = torch.empty(matrix.outputs, matrix.inputs, dtype=self._dtype, device=self._device)
        self.matrices[matrix] = whole
        stride = max(1, READ_VALUES // matrix.inputs)
        targets = whole.split_with_sizes([part.outputs for part in matrix.parts])
        for part, target in zip(matrix.parts, targets, strict=True):
            for start in range(0, part.outputs, stride):
                rows = target[start : start + stride]
                values = part.weight.read(start, start + len(rows))
                rows.copy_(torch.from_numpy(values.astype(np.float32)))
                yield rows.nbytes

    def vector(self, vector: Vector) -> Tensor:
        """For a vector that the model holds, which keeps its id from being reused."""
        if id(vector) not in self._vectors:
            self._vectors[id(vector)] = self._copy(vector)
        return self._vectors[id(vector)]

    def set_adapter(self, slot: int, adapter: Adapter | None) -> None:
        modules = adapter.modules if adapter else {}
        self.adapters[slot] = {
            module: (self._copy(pair.down), self._copy(pair.up)) for module, pair in modules.items()
        }

    def clear(self) -> None:
        for held in (self.matrices, self.biases, self.adapters, self._vectors):
            held.clear()

    def _copy(self, array: NDArray[np.float32]) -> Tensor:
        return torch.tensor(array, device=self._device)
