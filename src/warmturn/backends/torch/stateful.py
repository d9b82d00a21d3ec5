"""`Ops` that read and write the cache, recorded for one rank."""

import numpy as np

from warmturn.backends.torch import attention, functions, recurrent
from warmturn.backends.torch.ops import Resources, RowOps
from warmturn.backends.torch.program import PROLOGUE, Kind, Slot
from warmturn.backends.torch.tape import Columns, Node, runs_of, spread
from warmturn.backends.torch.weights import Adapters
from warmturn.core.state import SlidingWindow
from warmturn.models.ops import Convolution, DeltaRule, KVLayer, NgramTable, SparseIndex, State
from warmturn.models.weights import Vector

_WHOLE = np.zeros(1, np.intp)  # What a rank keeps of a state that has no heads.


class TorchOps(RowOps):
    def __init__(self, resources: Resources, adapters: Adapters | None) -> None:
        super().__init__(resources, adapters)
        self._stored: dict[KVLayer, Node] = {}
        self._slots: dict[int, Slot] = {}

    def _state(self, state: State, kept: Columns) -> tuple[Slot, int, Slot]:
        """The arguments that every function of a state begins with."""
        return self._feed.batch, self._cache.group(state), self._cache.pool(state, kept)

    def _write(self, state: KVLayer | SparseIndex, dim: int, *parts: Node) -> Node:
        """A node that stands for the pool, once these rows are in it."""

        def lower(columns: Columns, *parts: Slot) -> Slot:
            batch, group, pool = self._state(state, runs_of(columns, dim))
            if group not in self._slots:
                self._slots[group] = self._emit(
                    attention.slots, batch, group, kind=Kind.FIXED, section=PROLOGUE
                )
            rows = self._emit(functions.to_store, dim, self._device.dtype, *parts)
            self._emit(attention.write, pool, self._slots[group], rows, kind=Kind.FIXED)
            return pool

        return self._node(parts[0].width, parts, lower, grain=dim)

    def store(self, keys: Node, values: Node, layer: KVLayer) -> None:
        self._stored[layer] = self._write(layer, layer.head_dim, keys, values)

    def attend(
        self, queries: Node, layer: KVLayer, scale: float, sinks: Vector | None = None
    ) -> Node:
        return self._attend(queries, layer, scale, sinks, [])

    def attend_sparse(
        self,
        queries: Node,
        layer: KVLayer,
        scale: float,
        probes: Node,
        keys: Node,
        index: SparseIndex,
    ) -> Node:
        def choose(_: Columns, probes: Slot, pool: Slot) -> Slot:
            vectors = self._constant(index.norm), self._constant(index.rope.frequencies)
            arguments = self._feed.batch, self._cache.group(index), index, probes, pool, *vectors
            return self._emit(attention.choose_groups, *arguments, kind=Kind.HOST)

        inputs = [probes, self._write(index, index.rope.head_dim, keys)]
        seen = self._node(1, inputs, choose, lambda _: [np.arange(x.width) for x in inputs])
        return self._attend(queries, layer, scale, None, [seen])

    def _attend(
        self, queries: Node, layer: KVLayer, scale: float, sinks: Vector | None, seen: list[Node]
    ) -> Node:
        dim, flex = layer.head_dim, self._device.gpu
        sharing = queries.width // dim // layer.heads
        window = layer.kind.window if isinstance(layer.kind, SlidingWindow) else None
        attend = attention.Attend(self._cache.group(layer), window, scale, flex)
        kind = Kind.SHAPED if flex and not seen else Kind.HOST
        # Cast before the keys are stored, so that one compiled piece does all the preparing.
        narrowed = self._map(functions.cast, [queries], self._device.dtype)
        self.tape.move_after(narrowed, queries)

        def reads(columns: Columns) -> list[Columns]:
            stored = spread(runs_of(columns, dim * sharing), dim)
            return [columns, stored, *[_WHOLE] * len(seen)]

        def lower(columns: Columns, queries: Slot, pool: Slot, *seen: Slot) -> Slot:
            own = None if sinks is None else self._constant(sinks[runs_of(columns, dim)])
            mixed = self._emit(attend, self._feed.batch, queries, pool, own, *seen, kind=kind)
            return self._emit(functions.widen, mixed)

        return self._node(queries.width, [narrowed, self._stored[layer], *seen], lower, reads, dim)

    def convolve(self, x: Node, convolution: Convolution) -> Node:
        def lower(columns: Columns, x: Slot) -> Slot:
            weight = self._constant(np.ascontiguousarray(convolution.weight[:, columns]))
            arguments = *self._state(convolution, columns), x, weight, convolution.dilation
            return self._emit(recurrent.convolve, *arguments, kind=Kind.SHAPED)

        return self.activate(self._node(x.width, [x], lower), convolution.activation)

    def delta_rule(self, qkv: Node, writes: Node, steps: Node, rule: DeltaRule) -> Node:
        key_width = rule.key_heads * rule.key_dim

        def reads(columns: Columns) -> list[Columns]:
            heads = runs_of(columns, rule.value_dim)
            keys = spread(heads // (rule.value_heads // rule.key_heads), rule.key_dim)
            return [keys, key_width + keys, 2 * key_width + columns, heads, heads]

        def lower(columns: Columns, q: Slot, k: Slot, v: Slot, writes: Slot, steps: Slot) -> Slot:
            heads = runs_of(columns, rule.value_dim)
            vectors = self._constant(rule.rates[heads]), self._constant(rule.step_bias[heads])
            inputs = (
                self._emit(recurrent.unit_heads, q, rule.key_dim),
                self._emit(recurrent.unit_heads, k, rule.key_dim),
                v,
                self._emit(functions.activate, writes, "sigmoid"),
                self._emit(recurrent.decays, steps, *vectors),
            )
            state = self._state(rule, heads)
            return self._emit(recurrent.delta_rule, *state, *inputs, kind=Kind.SHAPED)

        width = rule.value_heads * rule.value_dim
        return self._node(width, [qkv, qkv, qkv, writes, steps], lower, reads, rule.value_dim)

    def embed_ngrams(self, ngrams: NgramTable) -> Node:
        def rows() -> Slot:
            state = self._state(ngrams, _WHOLE)
            return self._emit(recurrent.ngram_rows, *state, ngrams, kind=Kind.SHAPED)

        return self._embedding(ngrams.table, rows, len(ngrams.heads))
