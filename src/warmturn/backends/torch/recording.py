"""The programs of one rank."""

from collections.abc import Sequence

import numpy as np

from warmturn.backends.torch.ops import Resources
from warmturn.backends.torch.program import Program
from warmturn.backends.torch.stateful import TorchOps
from warmturn.backends.torch.weights import Adapters
from warmturn.models.model import Layer, Model


class Recorder:
    def __init__(self, model: Model, resources: Resources) -> None:
        self._model, self._resources = model, resources
        self.width = model.embedding(TorchOps(resources, None)).width
        """Of the rows between layers."""

    def stage(self, adapters: Adapters | None = None) -> Program:
        """The rank's layers. The first stage embeds the tokens, and the others are fed rows."""
        rank, layers = self._resources.rank, self._model.layers
        own = [layers[index] for index in rank.layers(len(layers))]
        return self.layers(own, adapters, embeds=rank.stage == 0)

    def layers(
        self, layers: Sequence[Layer], adapters: Adapters | None = None, embeds: bool = False
    ) -> Program:
        ops = TorchOps(self._resources, adapters)
        x = self._model.embedding(ops) if embeds else ops.given(self.width)
        for ops.tape.section, layer in enumerate(layers, 1):
            x = layer(ops, x)
        return ops.tape.finish(x, np.arange(x.width))

    def head(self, head: Layer, adapters: Adapters | None = None) -> Program:
        """The logits of the rank's share of the vocabulary."""
        ops = TorchOps(self._resources, adapters)
        logits = head(ops, ops.given(self.width))
        return ops.tape.finish(logits, self._resources.rank.share(self._model.vocab_size))
