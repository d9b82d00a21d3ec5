"""Recording and running a model's multi-token prediction layer."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from warmturn.backends.base import MAX_LOGIT_ROWS, Span
from warmturn.backends.native.layout import Tensor
from warmturn.backends.native.operations import Gather
from warmturn.backends.native.routine import NewRoutine, floats
from warmturn.models.model import Predictor


class NativePredictor:
    def __init__(
        self, predictor: Predictor, hidden: Tensor, rows: int, vocab_size: int, new: NewRoutine
    ) -> None:
        """Two routines fill the layer's input: one from the model, one from its own output."""
        self._first, self.body = new(rows, rows, False), new(rows, vocab_size, True)
        self._again, self._head = new(rows, rows, False), new(MAX_LOGIT_ROWS, rows, False)
        given = self._first.gather(hidden, predictor.entry)
        own = predictor.layer(self.body.ops, given)
        self._again.ops.record(Gather(own, given))
        self._logits = self._head.gather(own, predictor.head)

    def run(
        self,
        sources: Sequence[int],
        tokens: Sequence[int],
        spans: Sequence[Span],
        rows: Sequence[int],
        again: bool,
    ) -> NDArray[np.float32]:
        (self._again if again else self._first).run_rows(sources)
        self.body.run(tokens, spans)
        self._head.run_rows(rows)
        return floats(self._logits)[: len(rows)]
