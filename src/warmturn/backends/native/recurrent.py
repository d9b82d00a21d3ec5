"""Recording the operations whose state lies in the recurrent group's block."""

import numpy as np

from warmturn.backends.native import operations as op
from warmturn.backends.native.layout import PANEL, Buffer, Tensor
from warmturn.backends.native.memory import round_up
from warmturn.backends.native.recorder import Recorder
from warmturn.models.ops import Convolution, DeltaRule, NgramTable

_LENGTH_EPS = 1e-6


def convolve(recorder: Recorder, x: Tensor, convolution: Convolution) -> Tensor:
    weight, activation = convolution.weight, op.ACTIVATIONS[convolution.activation]
    assert weight.shape[1] == x.width
    state = recorder.states.room(convolution, convolution.history * x.width * 4)
    return recorder.produce(
        x.width,
        lambda out: op.Convolve(
            x, weight, len(weight), convolution.dilation, activation, state, out
        ),
    )


def delta_rule(
    recorder: Recorder, qkv: Tensor, writes: Tensor, steps: Tensor, rule: DeltaRule
) -> Tensor:
    heads, dim = rule.value_heads, rule.key_dim
    assert writes.width == steps.width == heads and heads % rule.key_heads == 0
    q, k, values = recorder.split(qkv, [rule.key_heads * dim] * 2 + [heads * rule.value_dim])
    # A vector's length is its root mean square times sqrt(dim).
    queries = recorder.rms_norm(q, np.full(dim, 1 / dim, np.float32), _LENGTH_EPS / dim)
    keys = recorder.rms_norm(k, np.full(dim, dim**-0.5, np.float32), _LENGTH_EPS / dim)
    strengths = recorder.activate(writes, "sigmoid")
    decays = recorder.produce(heads, lambda out: op.Decay(steps, rule.step_bias, rule.rates, out))
    state = recorder.states.room(rule, heads * dim * round_up(rule.value_dim, PANEL) * 4)
    return recorder.produce(
        values.width,
        lambda out: op.DeltaRule(
            queries, keys, values, strengths, decays, dim, rule.value_dim, state, out
        ),
    )


def embed_ngrams(recorder: Recorder, ngrams: NgramTable) -> Tensor:
    table, longest = ngrams.table, len(ngrams.multipliers)
    heads = np.array([(head.length, head.first_row, head.rows) for head in ngrams.heads], np.uint64)
    assert all(h.length <= longest and h.first_row + h.rows <= table.outputs for h in ngrams.heads)
    multipliers, rows = np.array(ngrams.multipliers, np.uint64), Buffer(row_bytes=8 * len(heads))
    state = recorder.states.room(ngrams, 4 * longest)
    hashing = op.HashNgrams(heads, len(heads), multipliers, longest, ngrams.separator, state, rows)
    recorder.program.need_scratch(multipliers.nbytes)
    width = len(heads) * table.inputs
    if staging := recorder.weights.stage(table, recorder.program.rows * len(heads)):
        staging.hashing, rows.shareable = hashing, False
        return recorder.produce(width, lambda out: op.EmbedRows(staging.panels, staging.order, out))
    [weight] = recorder.weights.alike([table])
    recorder.record(hashing)
    return recorder.produce(width, lambda out: op.EmbedRows(weight.panels, rows, out))
