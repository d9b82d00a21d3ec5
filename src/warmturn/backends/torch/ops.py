"""`Ops` on torch tensors, for the length of one step."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from warmturn.backends.base import Span
from warmturn.backends.torch import functions
from warmturn.backends.torch.cache import Cache
from warmturn.backends.torch.step import Step
from warmturn.backends.torch.weights import Weights
from warmturn.core.state import SlidingWindow
from warmturn.models.ops import (
    Activation,
    Convolution,
    DeltaRule,
    Experts,
    KVLayer,
    NgramTable,
    Rope,
    Source,
    SparseIndex,
)
from warmturn.models.weights import Matrix, Vector


class TorchOps:
    def __init__(self, weights: Weights, cache: Cache, step: Step) -> None:
        self._weights, self._cache, self._step = weights, cache, step
        self._computed: dict[int, Tensor] = {}
        self._rotations: dict[Rope, tuple[Tensor, Tensor]] = {}

    def embed(self, table: Matrix) -> Tensor:
        return self._weights.matrices[table][self._step.tokens].float()

    def embed_positions(self, table: Matrix) -> Tensor:
        return self._weights.matrices[table][self._step.positions].float()

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        y = self._product(x, matrix)
        for slot, rows in self._step.adapter_rows.items():
            pairs = self._weights.adapters[slot]
            outputs = self.split(y, [part.outputs for part in matrix.parts])
            for part, output in zip(matrix.parts, outputs, strict=True):
                if part.module in pairs:
                    down, up = pairs[part.module]
                    output[rows] += x[rows] @ down.T @ up.T
        return y

    def _product(self, x: Tensor, matrix: Matrix) -> Tensor:
        weight, bias = self._weights.matrices[matrix], self._weights.biases.get(matrix)
        y = functional.linear(x.to(weight.dtype), weight).float()
        return y if bias is None else y + bias

    def gated_linear(self, x: Tensor, matrix: Matrix, activation: Activation) -> Tensor:
        return functions.gate(self.linear(x, matrix), activation)

    def split(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        return list(x.split_with_sizes(list(widths), dim=1))

    def rms_norm(self, x: Tensor, weight: Vector, eps: float) -> Tensor:
        runs = functions.runs(x, len(weight))
        return functional.rms_norm(runs, [len(weight)], self._vector(weight), eps).flatten(1)

    def layer_norm(self, x: Tensor, weight: Vector, bias: Vector, eps: float) -> Tensor:
        shape = [len(weight)]
        return functional.layer_norm(x, shape, self._vector(weight), self._vector(bias), eps)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return functions.ACTIVATIONS[activation](x)

    def rotate(self, x: Tensor, rope: Rope) -> Tensor:
        if rope not in self._rotations:
            self._rotations[rope] = self._rotation(rope, self._step.positions)
        heads = functions.runs(x, rope.head_dim)
        return functions.rotate(heads, *self._rotations[rope]).flatten(1)

    def _rotation(self, rope: Rope, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions.float()[:, None, None] * self._vector(rope.frequencies)
        return angles.cos() * rope.magnitude, angles.sin() * rope.magnitude

    def store(self, keys: Tensor, values: Tensor, layer: KVLayer) -> None:
        self._write(layer, functions.runs(torch.stack([keys, values], dim=1), layer.head_dim))

    def _write(self, state: KVLayer | SparseIndex, rows: Tensor) -> None:
        slots = self._cache.slots(state)
        slots[self._step.new_slots(self._cache.groups[state])] = rows.to(slots.dtype)

    def _read(self, state: KVLayer | SparseIndex, span: Span, first: int = 0) -> Tensor:
        return self._cache.slots(state)[self._step.slots(span, self._cache.groups[state], first)]

    def attend(
        self, queries: Tensor, layer: KVLayer, scale: float, sinks: Vector | None = None
    ) -> Tensor:
        sink_logits = None if sinks is None else self._vector(sinks)
        outputs = []
        for rows, span in self._step.spans:
            end = span.start + span.count
            window = layer.kind.window if isinstance(layer.kind, SlidingWindow) else end
            first = max(0, span.start - window + 1)
            ages = self._step.positions[rows, None] - torch.arange(
                first, end, device=queries.device
            )
            stored, visible = self._read(layer, span, first), (ages >= 0) & (ages < window)
            outputs.append(functions.attend(queries[rows], stored, visible, scale, sink_logits))
        return torch.cat(outputs)

    def once(self, source: Source) -> Tensor:
        if id(source) not in self._computed:
            self._computed[id(source)] = source(self)
        return self._computed[id(source)]

    def select(self, x: Tensor, columns: Sequence[int]) -> Tensor:
        return x[:, list(columns)]

    def scale_columns(self, x: Tensor, factors: Vector) -> Tensor:
        return x * self._vector(factors)

    def mix_experts(self, x: Tensor, logits: Tensor, experts: Experts) -> Tensor:
        chosen = functions.best(logits, experts.active)
        if experts.normalize:
            shares = logits.gather(1, chosen).softmax(dim=1)
        else:
            shares = logits.softmax(dim=1).gather(1, chosen)
        if experts.scales is not None:
            shares = shares * self._vector(experts.scales)[chosen]
        total = x.new_zeros(len(x), experts.down[0].outputs)
        for expert in sorted(set(chosen.flatten().tolist())):
            rows, ranks = torch.where(chosen == expert)
            gate_up = self._product(x[rows], experts.gate_up[expert])
            y = self._product(functions.gate(gate_up, experts.activation), experts.down[expert])
            total[rows] += y * shares[rows, ranks, None]
        return total

    def convolve(self, x: Tensor, convolution: Convolution) -> Tensor:
        weight, dilation = self._vector(convolution.weight), convolution.dilation
        outputs = [
            functions.convolve(self._cache.resume(convolution, span), x[rows], weight, dilation)
            for rows, span in self._step.spans
        ]
        return self.activate(torch.cat(outputs), convolution.activation)

    def delta_rule(self, qkv: Tensor, writes: Tensor, steps: Tensor, rule: DeltaRule) -> Tensor:
        steps = functional.softplus(steps + self._vector(rule.step_bias))
        gates = (writes.sigmoid(), (self._vector(rule.rates) * steps).exp())
        inputs = (*functions.delta_heads(qkv, rule), *(g[..., None, None] for g in gates))
        outputs = [
            functions.delta_rule(self._cache.resume(rule, span), *(x[rows] for x in inputs))
            for rows, span in self._step.spans
        ]
        return torch.cat(outputs)

    def embed_ngrams(self, ngrams: NgramTable) -> Tensor:
        found = [
            functions.ngram_rows(self._cache.resume(ngrams, span), self._step.tokens[rows], ngrams)
            for rows, span in self._step.spans
        ]
        return self._weights.matrices[ngrams.table][torch.cat(found)].flatten(1).float()

    def agreement(self, x: Tensor, y: Tensor, width: int) -> Tensor:
        dots = functions.runs(x * y, width).sum(dim=-1) * width**-0.5
        return torch.sigmoid(dots.sign() * dots.abs().clamp(min=1e-6).sqrt())

    def attend_sparse(
        self,
        queries: Tensor,
        layer: KVLayer,
        scale: float,
        probes: Tensor,
        keys: Tensor,
        index: SparseIndex,
    ) -> Tensor:
        self._write(index, keys)
        probes = functions.runs(probes, index.rope.head_dim)
        outputs = []
        for rows, span in self._step.spans:
            stored, positions = self._read(layer, span), self._step.positions[rows, None]
            pooled = self._pooled_keys(index, span)
            seen = functions.choose_groups(
                probes[rows], pooled, positions, index.group, index.chosen
            )
            earlier = torch.arange(len(stored), device=queries.device)
            visible = seen[:, earlier // index.group] & (earlier <= positions)
            outputs.append(functions.attend(queries[rows], stored, visible, scale, None))
        return torch.cat(outputs)

    def _pooled_keys(self, index: SparseIndex, span: Span) -> Tensor:
        keys = self._read(index, span).float()
        count = len(keys) // index.group
        means = keys[: count * index.group].view(count, index.group, keys.shape[1]).mean(dim=1)
        starts = torch.arange(count, device=keys.device) * index.group
        normed = self.rms_norm(means, index.norm, index.eps)[:, None]
        return functions.rotate(normed, *self._rotation(index.rope, starts))[:, 0]

    def _vector(self, vector: Vector) -> Tensor:
        return self._weights.vector(vector)
