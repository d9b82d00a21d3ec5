"""All of `Ops`: the recorder's own operations, and those that take several stages."""

from warmturn.backends.native import experts, recurrent, sparse
from warmturn.backends.native.layout import Tensor
from warmturn.backends.native.recorder import Recorder
from warmturn.models.ops import Source


class NativeOps(Recorder):
    mix_experts = experts.mix_experts
    convolve = recurrent.convolve
    delta_rule = recurrent.delta_rule
    embed_ngrams = recurrent.embed_ngrams
    attend_sparse = sparse.attend_sparse

    def once(self, source: Source) -> Tensor:
        if id(source) not in self._sources:
            self._sources[id(source)] = source(self)
        return self._sources[id(source)]
