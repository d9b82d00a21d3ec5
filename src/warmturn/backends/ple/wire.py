"""What a table's owner and its clients say to each other, one message for each request."""

import ml_dtypes  # noqa: F401 - it teaches numpy the name bfloat16.
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from warmturn.backends.ple.tables import Rows
from warmturn.checkpoints.tensor import Codes

VERSION = 1
"""Part of the socket's name, so that two versions never meet."""


class Ask(Struct):
    module: str
    coded: bool
    ids: bytes  # Of type intp.


class Answer(Struct):
    pid: int
    arrays: list[tuple[str, int, bytes]] = []  # Each with its dtype and width.
    error: str | None = None

    def rows(self) -> Rows:
        arrays = [np.frombuffer(data, kind).reshape(-1, width) for kind, width, data in self.arrays]
        return arrays[0] if len(arrays) == 1 else Codes(*arrays)


def arrays_of(rows: Rows) -> list[NDArray[np.generic]]:
    if not isinstance(rows, Codes):
        return [rows]
    return [array for array in (rows.codes, rows.scales, rows.minimums) if array is not None]
