"""Drives a backend without the engine, and asks transformers for the right answer."""

import importlib
import json
import shutil
from functools import cache

import numpy as np

from tests.tiny import END_OF_TURN, VOCAB_SIZE, reference_model
from warmturn.backends.base import MAX_LOGIT_ROWS, NO_ADAPTER, Span
from warmturn.backends.settings import BackendSettings
from warmturn.checkpoints import open_checkpoint
from warmturn.core.state import BLOCK_SIZE, Recurrent, SlidingWindow
from warmturn.models import build_model

BACKENDS = ["torch", "native"]
TOLERANCE = 1e-3


def random_tokens(count, seed=0, vocab_size=VOCAB_SIZE):
    """With end tokens among them, since n-grams stop there."""
    rng = np.random.default_rng(seed)
    return np.where(
        rng.random(count) < 0.05, END_OF_TURN, rng.integers(vocab_size, size=count)
    ).tolist()


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def distance(logits, expected):
    """The largest error of any log-probability."""
    return float(np.abs(log_softmax(logits) - log_softmax(expected)).max())


def divergence(logits, expected):
    """The mean Kullback-Leibler divergence, which suits errors of rounding."""
    found, expected = log_softmax(logits), log_softmax(expected)
    return float((np.exp(expected) * (expected - found)).sum(axis=1).mean())


def logits_of(reference, tokens):
    import torch

    with torch.no_grad():
        return reference(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


@cache
def expected_logits(folder, count, seed=0):
    return logits_of(reference_model(folder), random_tokens(count, seed))


def make_backend(name, model, **settings):
    module = importlib.import_module(f"warmturn.backends.{name}")
    settings = BackendSettings(**{"dtype": "float32", "device": "cpu", **settings})
    return getattr(module, f"{name.title()}Backend")(model, settings)


def load_model(folder, max_model_len=None):
    return build_model(open_checkpoint(folder), max_model_len)


def edited(folder, target, drop=(), **changes):
    """A copy of a checkpoint with another config.json."""
    shutil.copytree(folder, target, dirs_exist_ok=True)
    config = {**json.loads((folder / "config.json").read_text()), **changes}
    kept = {key: value for key, value in config.items() if key not in drop}
    (target / "config.json").write_text(json.dumps(kept))
    return target


def run(name, model, sequences, chunks=(97, 1, 1, 30), adapters=None, **settings):
    """Every position's logits for each sequence. They run together, in chunks of these sizes."""
    backend = make_backend(name, model, **settings)
    each = max(map(len, sequences)) // BLOCK_SIZE + 1
    blocks = np.random.default_rng(0).permutation(each * len(sequences)).reshape(-1, each).tolist()
    backend.load([each * len(sequences)] * len(model.groups))
    slots = [NO_ADAPTER if adapter is None else i for i, adapter in enumerate(adapters or [])]
    for slot in slots:
        if slot != NO_ADAPTER:
            backend.set_adapter(slot, adapters[slot])
    found, step = [[] for _ in sequences], 0
    while waiting := [i for i, tokens in enumerate(sequences) if len(found[i]) < len(tokens)]:
        tokens, spans, owners = [], [], []
        for i in waiting:
            start = len(found[i])
            chunk = sequences[i][start : start + chunks[(step + i) % len(chunks)]]
            tables = [_table(kind, blocks[i], start) for kind in model.groups]
            spans.append(Span(start, len(chunk), tables, slots[i] if slots else NO_ADAPTER))
            tokens += chunk
            owners += [i] * len(chunk)
        backend.forward(tokens, spans)
        for first in range(0, len(tokens), MAX_LOGIT_ROWS):
            rows = range(first, min(first + MAX_LOGIT_ROWS, len(tokens)))
            for row, logits in zip(rows, backend.logits(rows).copy(), strict=True):
                found[owners[row]].append(logits)
        step += 1
    backend.close()
    return [np.stack(rows) for rows in found]


def _table(kind, blocks, start):
    if isinstance(kind, Recurrent):
        return blocks[:1]
    gone = max(0, start - kind.window + 1) // BLOCK_SIZE if isinstance(kind, SlidingWindow) else 0
    return [-1] * gone + blocks[gone:]
