"""The maths of the longer operations, for one sequence and free of any cache."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from warmturn.models.ops import Activation, ClampedSwiglu, DeltaRule, NgramTable

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def runs(x: Tensor, width: int) -> Tensor:
    """The last axis cut into runs, such as heads."""
    return torch.unflatten(x, -1, (x.shape[-1] // width, width))


def gate(gate_up: Tensor, activation: Activation | ClampedSwiglu) -> Tensor:
    gates, ups = gate_up.chunk(2, dim=-1)
    if not isinstance(activation, ClampedSwiglu):
        return ACTIVATIONS[activation](gates) * ups
    gates, ups = gates.clamp(max=activation.limit), ups.clamp(-activation.limit, activation.limit)
    return gates * torch.sigmoid(activation.alpha * gates) * (ups + 1)


def best(scores: Tensor, count: int) -> Tensor:
    """The columns of each row's highest scores. The earlier wins a tie."""
    return scores.sort(dim=-1, descending=True, stable=True).indices[:, :count]


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """[rows, heads, dim] by the angles of [rows, 1, pairs]."""
    pairs = cos.shape[-1]
    low, high, rest = heads[..., :pairs], heads[..., pairs : 2 * pairs], heads[..., 2 * pairs :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def attend(
    queries: Tensor, stored: Tensor, visible: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    """[rows, heads * dim] over stored [positions, 2, kv heads, dim] where [rows, positions]."""
    keys, values = stored.permute(1, 2, 0, 3)
    heads = runs(queries, stored.shape[-1]).transpose(0, 1)
    if sinks is None:
        mixed = functional.scaled_dot_product_attention(
            heads[None].to(stored.dtype),
            keys[None],
            values[None],
            attn_mask=visible,
            scale=scale,
            enable_gqa=True,
        )[0].float()
    else:
        grouped = torch.unflatten(heads, 0, (len(keys), -1))
        scores = (grouped @ keys.float().mT[:, None] * scale).masked_fill(~visible, -torch.inf)
        total = torch.logaddexp(scores.logsumexp(-1, True), sinks.view(len(keys), -1, 1, 1))
        mixed = ((scores - total).exp() @ values.float()[:, None]).flatten(0, 1)
    return mixed.transpose(0, 1).flatten(1)


def choose_groups(
    probes: Tensor, pooled: Tensor, positions: Tensor, group: int, count: int
) -> Tensor:
    """Which of the pooled groups, and of the one after them, each row may see."""
    scores = (probes @ pooled.T).relu().sum(dim=1)
    unfinished = torch.arange(len(pooled) + 1, device=probes.device) >= (positions + 1) // group
    chosen = best(scores.masked_fill(unfinished[:, :-1], -torch.inf), count)
    return unfinished.scatter(1, chosen, True)


def continue_from(history: Tensor, rows: Tensor) -> Tensor:
    """The history followed by the rows. The history then moves on to their end."""
    joined = torch.cat([history, rows])
    history.copy_(joined[len(rows) :])
    return joined


def convolve(history: Tensor, x: Tensor, weight: Tensor, dilation: int) -> Tensor:
    joined, total = continue_from(history, x), torch.zeros_like(x)
    for index, tap in enumerate(weight):
        total += tap * joined[index * dilation :][: len(x)]
    return total


def delta_heads(qkv: Tensor, rule: DeltaRule) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values as [rows, value heads, 1, dim], normalised."""
    width = 2 * rule.key_heads * rule.key_dim
    both = qkv[:, :width].reshape(-1, 2, rule.key_heads, 1, rule.key_dim)
    both = both * torch.rsqrt(both.square().sum(-1, keepdim=True) + 1e-6)
    both = both.repeat_interleave(rule.value_heads // rule.key_heads, dim=2)
    values = qkv[:, width:].reshape(-1, rule.value_heads, 1, rule.value_dim)
    return both[:, 0] / rule.key_dim**0.5, both[:, 1], values


def delta_rule(
    memory: Tensor, queries: Tensor, keys: Tensor, values: Tensor, writes: Tensor, decays: Tensor
) -> Tensor:
    outputs = []
    for query, key, value, write, decay in zip(queries, keys, values, writes, decays, strict=True):
        memory *= decay
        memory += key.mT * (write * (value - key @ memory))
        outputs.append(query @ memory)
    return torch.stack(outputs).flatten(1)


def ngram_rows(history: Tensor, tokens: Tensor, ngrams: NgramTable) -> Tensor:
    """[tokens, heads] of rows of the table."""
    joined = continue_from(history, tokens)
    hashes = [tokens * ngrams.multipliers[0]]
    ended = torch.zeros_like(tokens, dtype=torch.bool)
    for back, multiplier in enumerate(ngrams.multipliers[1:], start=1):
        earlier = joined[len(history) - back : -back]
        ended |= earlier == ngrams.separator
        hashes.append(hashes[-1] ^ earlier.masked_fill(ended, ngrams.separator) * multiplier)
    rows = [head.first_row + hashes[head.length - 1] % head.rows for head in ngrams.heads]
    return torch.stack(rows, dim=1)
