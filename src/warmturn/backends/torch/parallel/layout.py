"""Which part of a model each rank holds."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from warmturn.backends.settings import BackendSettings
from warmturn.errors import ConfigError
from warmturn.models import Model
from warmturn.models.ops import DeltaRule, KVLayer
from warmturn.models.weights import Matrix


@dataclass(frozen=True)
class Rank:
    stage: int
    shard: int  # Its place among the ranks of its stage.
    stages: int
    shards: int

    @property
    def name(self) -> str:
        return f"PP{self.stage}_TP{self.shard}"

    @property
    def index(self) -> int:
        return self.stage * self.shards + self.shard

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    def layers(self, count: int) -> range:
        return range(self.stage * count // self.stages, (self.stage + 1) * count // self.stages)

    def share(self, count: int) -> NDArray[np.intp]:
        """Its rows or columns of a matrix that the stage splits."""
        return np.array_split(np.arange(count), self.shards)[self.shard]


def lay_out(model: Model, settings: BackendSettings) -> list[Rank]:
    """All ranks, the engine's own first. Refuses sizes that do not divide the model."""
    stages, shards = settings.pipeline_parallel_size, settings.tensor_parallel_size
    if shards > 1:
        _check_shards(model, shards)
    if stages > 1:
        _check_stages(model, stages)
    ranks = [
        Rank(stage, shard, stages, shards) for stage in range(stages) for shard in range(shards)
    ]
    return sorted(ranks, key=lambda rank: not rank.is_last or rank.shard > 0)


def _layer(model: Model, index: int) -> Model:
    """A model in which `find` sees one layer."""
    layer = model.layers[index]
    return replace(model, embedding=None, layers=[layer], head=None, predictor=None)  # type: ignore[arg-type]


def _check_shards(model: Model, shards: int) -> None:
    """Query heads are shared out. Key heads are too, or several ranks keep a copy of one."""
    heads: set[tuple[int, int]] = set()
    for layer in (_layer(model, index) for index in range(len(model.layers))):
        heads.update((rule.value_heads, rule.key_heads) for rule in layer.find(DeltaRule))
        for state in layer.find(KVLayer):
            out = next(matrix for matrix in layer.find(Matrix) if matrix.shard == "inputs")
            heads.add((out.inputs // state.head_dim, state.heads))

    def works(size: int) -> bool:
        return all(q % size == 0 and (k % size == 0 or size % k == 0) for q, k in heads)

    if not works(shards):
        counts = " and ".join(f"{q} query heads over {k} key heads" for q, k in sorted(heads))
        most = max(queries for queries, _ in heads)
        raise _refusal("tensor_parallel_size", shards, f"the model's {counts}", works, most)


def _check_stages(model: Model, stages: int) -> None:
    """A layer that reads another's keys must be in its stage."""
    count = len(model.layers)
    states = [_layer(model, index).find(KVLayer) for index in range(count)]

    def works(size: int) -> bool:
        stage_of: dict[KVLayer, int] = {}
        return count % size == 0 and all(
            stage_of.setdefault(state, index * size // count) == index * size // count
            for index, own in enumerate(states)
            for state in own
        )

    if not works(stages):
        what = f"the model's {count} layers"
        if count % stages == 0:
            what += " without parting some that share their keys and values"
        raise _refusal("pipeline_parallel_size", stages, what, works, count)


def _refusal(
    name: str, size: int, what: str, works: Callable[[int], bool], most: int
) -> ConfigError:
    *sizes, last = map(str, filter(works, range(1, most + 1)))
    listed = f"{', '.join(sizes)} or {last}" if sizes else last
    return ConfigError(f"{name}={size} does not divide {what}. Use {listed}.", param=name)
