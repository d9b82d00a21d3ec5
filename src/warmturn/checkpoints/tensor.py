"""A tensor in a file, read a few rows at a time so that loading never holds a model twice."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

CodeFormat = Literal["q8", "q4", "q4_table", "q4_min", "q5_min", "q6"]
"""How a weight follows from its unsigned code c. A group is 32 inputs, or 16 for q6.

q8: scale * (c - 128), c >= 1      q4: scale * (c - 8)        q4_table: scale * table[c]
q4_min, q5_min: scale * c + minimum                           q6: scale * (c - 32)
"""


@dataclass(frozen=True)
class Quantization:
    """The quantised form a tensor is stored in, where the kernels can run it as it is."""

    format: CodeFormat
    table: tuple[int, ...] | None = None  # For q4_table: 16 values from -127 to 127.


@dataclass(frozen=True)
class Codes:
    """Rows of a quantised matrix, free of any file's or kernel's layout."""

    codes: NDArray[np.uint8]  # [rows, inputs]
    scales: NDArray[np.float32]  # [rows, groups]
    minimums: NDArray[np.float32] | None = None  # [rows, groups]


class StoredTensor(ABC):
    """A tensor whose rows lie along its first axis."""

    name: str
    shape: tuple[int, ...]
    quantization: Quantization | None = None

    @abstractmethod
    def read(self, start: int, stop: int) -> NDArray[Any]:
        """These rows as float32, float16 or bfloat16 values (or integers, if stored so)."""

    def read_codes(self, start: int, stop: int) -> Codes:
        """These rows as they are quantised. Only for a tensor that has a `quantization`."""
        raise TypeError(f"{self.name} is not quantised")

    def floats(self) -> NDArray[np.float32]:
        """The whole tensor, for small ones."""
        return np.ascontiguousarray(self.read(0, self.shape[0]), dtype=np.float32)
