"""Rows of a table that lies elsewhere, brought in before each step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warmturn.backends import ple
from warmturn.backends.native.layout import Panels
from warmturn.backends.native.operations import HashNgrams


@dataclass(eq=False)
class Staging:
    """Rows are packed as the whole table would have been, and so give the same bits."""

    open: Callable[[], ple.Table]
    panels: Panels
    order: NDArray[np.int64]  # 0, 1, 2 and so on: a step's rows lie in the order it reads them.
    hashing: HashNgrams | None = None  # What chooses the rows, unless the tokens do.
    table: ple.Table | None = None

    def rows(self, tokens: Sequence[int]) -> ple.Rows:
        assert self.table is not None
        if self.hashing is None:
            return self.table.gather(np.array(tokens, np.intp))
        assert self.hashing.out.region is not None
        ids = self.hashing.out.region.bytes.view(np.intp)
        return self.table.gather(ids[: len(tokens) * self.hashing.num_heads])

    def close(self) -> None:
        if self.table is not None:
            self.table.close()
        self.table = None
