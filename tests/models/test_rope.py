"""Rotary frequencies against transformers', at the sizes of real checkpoints."""

import copy

import numpy as np
import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from tests.models.support import (
    BACKENDS,
    TOLERANCE,
    distance,
    expected_logits,
    load_model,
    random_tokens,
    run,
)
from tests.tiny import tiny_model
from warmturn.errors import ModelError
from warmturn.models.config import Config
from warmturn.models.rope import build_rope, max_positions

TRAINED = "original_max_position_embeddings"


def scalings(pairs, trained):
    longrope = {
        "rope_type": "longrope",
        "short_factor": np.linspace(1, 2, pairs).tolist(),
        "long_factor": np.linspace(1, 60, pairs).tolist(),
        TRAINED: trained,
    }
    yarn = {"rope_type": "yarn", "factor": 4.0, TRAINED: trained}
    return {
        "default": {"rope_type": "default"},
        "linear": {"type": "linear", "factor": 3.0},
        "dynamic": {"type": "dynamic", "factor": 2.0},
        "llama3": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            TRAINED: trained,
        },
        "yarn": yarn,
        "yarn untruncated": {**yarn, "truncate": False, "beta_fast": 16, "beta_slow": 2},
        "yarn with mscale": {**yarn, "mscale": 1.0, "mscale_all_dim": 0.7},
        "yarn with its own magnitude": {**yarn, "attention_factor": 1.3},
        "longrope": longrope,
        "longrope with a factor": {**longrope, "factor": 8.0},
        "proportional": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
    }


def ours(scaling, max_model_len=None, **values):
    values = {"max_position_embeddings": 16384, "rope_scaling": scaling, **values}
    return Config("model", values, max_model_len)


@pytest.mark.parametrize("length", [2000, 16384, 30000])
@pytest.mark.parametrize(("theta", "dim"), [(1e4, 128), (1e5, 64), (5e5, 128), (1e6, 96)])
@pytest.mark.parametrize("name", scalings(1, 1))
def test_frequencies_are_those_for_a_sequence_of_max_model_len(name, theta, dim, length):
    scaling = scalings(dim // 2, 4096)[name]
    config = LlamaConfig(
        head_dim=dim,
        rope_theta=theta,
        rope_scaling=copy.deepcopy(scaling),
        max_position_embeddings=16384,
    )
    theirs = LlamaRotaryEmbedding(config)
    theirs(torch.zeros(1), torch.tensor([[length - 1]]))
    rope = build_rope(ours(scaling, length, rope_theta=theta), dim)
    expected = theirs.inv_freq.numpy()
    assert rope.magnitude == pytest.approx(theirs.attention_scaling, rel=1e-12)
    # torch's power function is within one unit in the last place; ours is correctly rounded.
    np.testing.assert_array_max_ulp(rope.frequencies, expected, maxulp=3)
    if name != "dynamic":  # There transformers rounds the base differently at each length.
        assert np.mean(rope.frequencies == expected) > 0.95


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["linear", "dynamic", "llama3", "yarn", "longrope"])
def test_a_model_past_its_trained_length(backend, name):
    stated = 100 if name == "dynamic" else 200
    folder = tiny_model(rope_scaling=scalings(10, 50)[name], max_position_embeddings=stated)
    [logits] = run(backend, load_model(folder, max_model_len=180), [random_tokens(180)])
    assert distance(logits, expected_logits(folder, 180)) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "asked", "longest"),
    [
        ("default", 99_999, 16384),
        ("llama3", 99_999, 16384),
        ("yarn", None, 32768),
        ("dynamic", None, 16384),
        ("dynamic", 20_000, 20_000),
        ("dynamic", 99_999, 32768),
        ("linear", 99_999, 49152),
    ],
)
def test_longest_context(name, asked, longest):
    assert max_positions(ours(scalings(1, 8192)[name], asked)) == longest


@pytest.mark.parametrize("name", ["linear", "yarn"])
def test_frequencies_that_overflow_are_refused(name):
    with pytest.raises(ModelError, match="not finite"):
        build_rope(ours(scalings(1, 8192)[name] | {"factor": 1e-40}, None), 64)


@pytest.mark.parametrize("factor", [10**400, float("nan")])
def test_a_listed_factor_must_be_a_number_that_a_float_holds(factor):
    lists = dict.fromkeys(["short_factor", "long_factor"], [factor] * 32)
    with pytest.raises(ModelError, match="a list of numbers within"):
        build_rope(ours(scalings(32, 8192)["longrope"] | lists, None), 64)


def test_rope_id_changes_only_with_the_frequencies():
    folder = tiny_model(rope_scaling=scalings(10, 50)["longrope"], max_position_embeddings=200)
    short, long, longest = (load_model(folder, length).rope_id for length in (50, 51, None))
    assert short != long == longest
