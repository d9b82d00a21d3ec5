"""On the native backend, a position's logits depend only on the tokens up to it."""

import numpy as np
import pytest

from tests.engine.test_exactness import PRECISIONS, check_exact, two_adapters
from tests.models.support import (
    BACKENDS,
    TOLERANCE,
    expected_logits,
    load_model,
    log_softmax,
    logits_of,
    make_backend,
    random_tokens,
    run,
)
from tests.tiny import RECIPES, reference_model, tiny_model
from warmturn import GenerationConfig
from warmturn.backends.native import _native

pytestmark = pytest.mark.parametrize("family", RECIPES)


def test_batched_chunked_threaded_cached_and_preempted(family, tmp_path):
    model = tiny_model(family)
    check_exact(model, two_adapters(tmp_path, model), chunks=[13])


def forks(llm, prompt):
    """Three sampled replies and two beams, each with the log-probabilities it was made with."""
    common = {"max_new_tokens": 20, "logprobs": 0, "ignore_eos": True}
    sampled = GenerationConfig(**common, seed=3, temperature=1.0, n=3)
    beams = GenerationConfig(**common, do_sample=False, num_beams=3, n=2)
    outputs = llm.generate([prompt, prompt], [sampled, beams])
    choices = [choice for output in outputs for choice in output.choices]
    assert len({tuple(choice.token_ids) for choice in choices}) == 5
    assert llm.stats().prompt_tokens == 2 * len(prompt)  # So the five did fork from two.
    return choices


def test_a_fork_has_the_bits_of_a_sequence_that_ran_alone(family, start):
    llm, prompt = start(tiny_model(family)), random_tokens(118)
    for choice in forks(llm, prompt):
        scoring = GenerationConfig(max_new_tokens=1, prompt_logprobs=0)
        [alone] = llm.generate([prompt + choice.token_ids], scoring)
        assert alone.cached_tokens == 0
        assert alone.prompt_logprobs[len(prompt) :] == choice.logprobs


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_engine_matches_transformers(family, backend, start):
    folder, prompt = tiny_model(family), random_tokens(118)
    llm, reference = start(folder, backend=backend, dtype="float32"), reference_model(folder)
    for choice in forks(llm, prompt):
        logits = logits_of(reference, prompt + choice.token_ids)[len(prompt) - 1 : -1]
        expected = log_softmax(logits)[range(len(logits)), choice.token_ids]
        assert choice.logprobs == pytest.approx(expected, abs=TOLERANCE)


# The most that rounding adds to the mean divergence of these random models, which are far more
# sensitive than trained ones. A wrong kernel gives about 4.
DIVERGENCE = {"float32": 1e-6, "bf16": 0.1, "int8": 0.3, "int4": 2.0}


@pytest.mark.parametrize("isa", _native.instruction_sets())
@pytest.mark.parametrize("precision", PRECISIONS)
def test_each_precision_on_each_instruction_set(family, precision, isa, monkeypatch):
    monkeypatch.setenv("WARMTURN_ISA", isa.removesuffix("_bf16"))
    folder = tiny_model(family, aligned=precision.startswith("int"))
    model, tokens = load_model(folder), random_tokens(270)
    settings = {"dtype": "auto", **PRECISIONS[precision]}
    assert isa.startswith(make_backend("native", model, **settings).numerics()["isa"])
    [whole] = run("native", model, [tokens], chunks=[270], **settings)
    beside = [random_tokens(40, 1), tokens]
    _, cut = run("native", model, beside, chunks=[1, 61, 2, 7, 130], threads=2, **settings)
    np.testing.assert_array_equal(cut, whole)
    expected = log_softmax(expected_logits(folder, 270))
    divergence = (np.exp(expected) * (expected - log_softmax(whole))).sum(axis=1).mean()
    print("KL", family, precision, isa, divergence)
    assert divergence < DIVERGENCE[precision]
