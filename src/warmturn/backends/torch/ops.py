"""`Ops` that keep no state, recorded for one rank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from warmturn.backends.torch import functions
from warmturn.backends.torch.cache import Cache
from warmturn.backends.torch.device import Device
from warmturn.backends.torch.parallel.groups import Peers
from warmturn.backends.torch.parallel.layout import Rank
from warmturn.backends.torch.program import PROLOGUE, Feed, Kind, Slot
from warmturn.backends.torch.tables import Tables
from warmturn.backends.torch.tape import Columns, Node, Tape, spread
from warmturn.backends.torch.weights import Adapters, Share, Weights
from warmturn.models.ops import Activation, Experts, Rope, Source
from warmturn.models.weights import Matrix, Vector


@dataclass(frozen=True)
class Resources:
    """What all the programs of a rank share."""

    rank: Rank
    device: Device
    peers: Peers
    weights: Weights
    cache: Cache
    tables: Tables
    feed: Feed


class RowOps:
    def __init__(self, resources: Resources, adapters: Adapters | None) -> None:
        self._rank, self._device, self._peers = resources.rank, resources.device, resources.peers
        self._weights, self._cache, self._feed = resources.weights, resources.cache, resources.feed
        self._tables, self._adapters = resources.tables, adapters
        self._constant = self._weights.constant
        self.tape = Tape(self._constant)
        self._node, self._emit = self.tape.node, self.tape.emit
        self._computed: dict[int, Node] = {}
        self._turns: dict[Rope, Slot] = {}

    def given(self, width: int) -> Node:
        """The rows that the program is fed: an earlier stage's, or those for the head."""
        return self._node(width, [], lambda _: self._feed.hidden, grain=width)

    def embed(self, table: Matrix) -> Node:
        return self._embedding(table, lambda: self._feed.tokens)

    def embed_positions(self, table: Matrix) -> Node:
        return self._embedding(table, lambda: self._feed.positions)

    def _embedding(self, table: Matrix, rows: Callable[[], Slot], heads: int = 1) -> Node:
        """Each rank holds some of the table's rows, unless the table lies outside them all."""
        width, split = heads * table.inputs, self._rank.shards > 1

        def gather(_: Columns) -> Slot:
            found = self._emit(
                self._tables.gather, self._tables.outside(table), rows(), kind=Kind.HOST
            )
            return self._emit(functions.widen, found)

        if self._tables.is_outside(table):
            return self._node(width, [], gather, grain=width)

        def lower(columns: Columns) -> Slot:
            own = self._rank.share(table.outputs)
            weight = self._weights.matrix(
                share := Share(table, own, columns[columns < table.inputs])
            )
            self._tables.note_resident(share, weight)
            if not split:
                return self._emit(functions.widen, self._emit(functions.look_up, weight, rows()))
            found = self._emit(functions.look_up_share, weight, rows(), int(own[0]))
            return self._emit(functions.widen, self._sum(found))

        return self._node(width, [], lower, grain=width if split or heads > 1 else 1)

    def _sum(self, share: Slot) -> Slot:
        """Of all the ranks of the stage."""
        if self._rank.shards == 1:
            return share
        return self._emit(
            self._peers.sum, share, kind=Kind.FIXED if self._device.gpu else Kind.HOST
        )

    def linear(self, x: Node, matrix: Matrix) -> Node:
        summed = matrix.shard == "inputs" and self._rank.shards > 1
        inputs = self._rank.share(matrix.inputs) if summed else np.arange(matrix.inputs)

        def lower(columns: Columns, x: Slot) -> Slot:
            share = Share(matrix, columns, inputs)
            y = self._emit(functions.product, x, self._weights.matrix(share))
            if self._adapters and matrix.adaptable:
                slots = self._feed.adapters, self._adapters.owners
                y = self._emit(functions.adapt, y, x, *slots, *self._adapters.room(share))
            bias = self._optional(share.bias())
            return self._emit(functions.widen, self._sum(y) if summed else y, bias)

        grain = matrix.outputs if summed else 1
        return self._node(matrix.outputs, [x], lower, lambda _: [inputs], grain)

    def gated_linear(self, x: Node, matrix: Matrix, activation: Activation) -> Node:
        gates, ups = self.split(self.linear(x, matrix), [part.outputs for part in matrix.parts])
        return self.multiply(self.activate(gates, activation), ups)

    def mix_experts(self, x: Node, logits: Node, experts: Experts) -> Node:
        """Each rank holds a share of every expert's width."""
        width, inner = experts.down[0].outputs, experts.down[0].inputs
        own, whole = self._rank.share(inner), np.arange(x.width)

        def lower(columns: Columns, x: Slot, logits: Slot) -> Slot:
            halves = np.concatenate([own, inner + own])
            gate_up = self._weights.stack([Share(m, halves, whole) for m in experts.gate_up])
            downs = [Share(matrix, columns, own) for matrix in experts.down]
            down = self._weights.stack(downs, biased=self._rank.shard == 0)
            arguments = x, logits, experts, self._optional(experts.scales), gate_up, down
            kind = Kind.FIXED if self._device.groups_products else Kind.HOST
            return self._sum(self._emit(functions.mix_experts, *arguments, kind=kind))

        return self._node(
            width, [x, logits], lower, lambda _: [whole, np.arange(logits.width)], width
        )

    def split(self, x: Node, widths: Sequence[int]) -> list[Node]:
        return [self.select(x, range(*ends)) for ends in pairwise([0, *accumulate(widths)])]

    def select(self, x: Node, columns: Sequence[int]) -> Node:
        sources = np.asarray(columns, np.intp)
        return self._node(len(sources), [x], lambda _, x: x, lambda wanted: [sources[wanted]])

    def rms_norm(self, x: Node, weight: Vector, eps: float) -> Node:
        return self._map(functions.rms_norm, [x], weight, eps, grain=len(weight))

    def layer_norm(self, x: Node, weight: Vector, bias: Vector, eps: float) -> Node:
        return self._map(functions.layer_norm, [x], weight, bias, eps, grain=x.width)

    def add(self, x: Node, y: Node) -> Node:
        return self._map(torch.add, [x, y])

    def multiply(self, x: Node, y: Node) -> Node:
        return self._map(torch.mul, [x, y])

    def scale(self, x: Node, factor: float) -> Node:
        # As a tensor, so that layers with different factors share their compiled code.
        return self._map(torch.mul, [x], np.full(1, factor, np.float32))

    def scale_columns(self, x: Node, factors: Vector) -> Node:
        def lower(columns: Columns, x: Slot) -> Slot:
            return self._emit(torch.mul, x, self._constant(factors[columns]))

        return self._node(x.width, [x], lower)

    def activate(self, x: Node, activation: Activation) -> Node:
        return self._map(functions.activate, [x], activation)

    def agreement(self, x: Node, y: Node, width: int) -> Node:
        def lower(_: Columns, x: Slot, y: Slot) -> Slot:
            return self._emit(functions.agreement, x, y, width)

        return self._node(x.width // width, [x, y], lower, lambda runs: [spread(runs, width)] * 2)

    def rotate(self, x: Node, rope: Rope) -> Node:
        def lower(_: Columns, x: Slot) -> Slot:
            if rope not in self._turns:
                arguments = self._feed.positions, self._constant(rope.frequencies), rope.magnitude
                self._turns[rope] = self._emit(functions.turns, *arguments, section=PROLOGUE)
            return self._emit(functions.rotate, x, self._turns[rope], rope.head_dim)

        return self._node(x.width, [x], lower, grain=rope.head_dim)

    def once(self, source: Source) -> Node:
        if id(source) not in self._computed:
            section, self.tape.section = self.tape.section, PROLOGUE
            self._computed[id(source)] = source(self)  # type: ignore[arg-type]
            self.tape.section = section
        return self._computed[id(source)]

    def _map(
        self, function: Callable[..., Any], inputs: Sequence[Node], *rest: Any, grain: int = 1
    ) -> Node:
        def lower(_: Columns, *slots: Slot) -> Slot:
            fixed = [
                self._constant(each) if isinstance(each, np.ndarray) else each for each in rest
            ]
            return self._emit(function, *slots, *fixed)

        return self._node(inputs[0].width, inputs, lower, grain=grain)

    def _optional(self, vector: Vector | None) -> Slot | None:
        return None if vector is None else self._constant(vector)
