"""Answers against those of transformers and peft, in float32."""

import math
from functools import cache

import numpy as np
import pytest

from tests.engine.support import greedy, tokens, write_adapter
from tests.tiny import END_OF_TURN, reference_model, tiny_model
from warmturn import LLM, GenerationConfig


@cache
def reference():
    return reference_model(tiny_model())


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny_model(), dtype="float32", threads=1) as llm:
        yield llm


def reference_logprobs(model, token_ids):
    """Of each token but the first."""
    import torch

    with torch.no_grad():
        rows = model(input_ids=torch.tensor([token_ids])).logits[0].log_softmax(-1).numpy()
    return rows[np.arange(len(token_ids) - 1), token_ids[1:]].tolist()


def reference_generate(model, prompt, **fields):
    import torch

    found = model.generate(
        input_ids=torch.tensor([prompt]),
        **{"do_sample": False, "return_dict_in_generate": True, "output_scores": True, **fields},
    )
    ends = fields.get("eos_token_id", [END_OF_TURN])
    replies = [row[len(prompt) :] for row in found.sequences.tolist()]
    lengths = [next((i + 1 for i, t in enumerate(r) if t in ends), len(r)) for r in replies]
    return [reply[:length] for reply, length in zip(replies, lengths, strict=True)], found


@pytest.mark.parametrize("fields", [{}, {"repetition_penalty": 1.7}], ids=str)
def test_greedy_tokens_and_logprobs(llm, fields):
    prompt = tokens(150)
    llm.generate([prompt], greedy(1))  # Prompt log-probabilities must not be lost to the cache.
    [output] = llm.generate([prompt], greedy(30, logprobs=0, prompt_logprobs=0, **fields))
    assert [output.token_ids] == reference_generate(
        reference(), prompt, max_new_tokens=30, **fields
    )[0]
    expected = reference_logprobs(reference(), prompt + output.token_ids)
    assert output.prompt_logprobs + output.logprobs == pytest.approx([None, *expected], abs=1e-3)


def test_a_prompt_is_scored_without_a_reply(llm):
    [output] = llm.generate([tokens(70)], GenerationConfig(max_new_tokens=0, prompt_logprobs=1))
    expected = reference_logprobs(reference(), tokens(70))
    assert output.prompt_logprobs == pytest.approx([None, *expected], abs=1e-3)
    assert (output.token_ids, output.finish_reason) == ([], "length")


@pytest.mark.parametrize(
    "fields",
    [
        {"num_beams": 2},
        {"num_beams": 4, "length_penalty": 2.0},
        {"num_beams": 3, "length_penalty": 0.0},
        {"num_beams": 3, "length_penalty": -0.5},
        {"num_beams": 3, "early_stopping": True},
        {"num_beams": 3, "early_stopping": "never"},
        {"num_beams": 3, "repetition_penalty": 1.5, "min_new_tokens": 5},
    ],
    ids=str,
)
def test_beams(llm, fields):
    ends = [END_OF_TURN, *range(10, 331, 9)]  # So many that beams end at all lengths.
    count, reasons = fields["num_beams"], set()
    for seed in range(5):
        prompt = tokens(59, seed)
        [output] = llm.generate([prompt], greedy(10, n=count, stop_token_ids=ends, **fields))
        replies, found = reference_generate(
            reference(),
            prompt,
            max_new_tokens=10,
            num_return_sequences=count,
            eos_token_id=ends,
            **fields,
        )
        assert [choice.token_ids for choice in output.choices] == replies
        scores = [choice.score for choice in output.choices]
        assert scores == pytest.approx(found.sequences_scores.tolist(), abs=1e-3)
        reasons |= {choice.finish_reason for choice in output.choices}
    assert "stop" in reasons


def test_beams_and_choices_share_the_prompts_blocks(start):
    llm = start(kv_cache_tokens=1024, enable_prefix_caching=False)
    for config in (greedy(8, num_beams=4), GenerationConfig(max_new_tokens=8, n=4, seed=0)):
        before = llm.stats().steps
        [output] = llm.generate([tokens(500)], config)  # Four copies would not fit.
        assert output.preemptions == 0
        assert llm.stats().steps - before <= 8


def test_more_beams_than_may_run_at_once(llm, start):
    narrow = start(dtype="float32", max_num_seqs=2)
    config = greedy(6, num_beams=5, n=5)
    assert narrow.generate("Hi", config)[0].choices == llm.generate("Hi", config)[0].choices


def test_choices_have_the_models_probabilities(llm):
    prompt, choices = tokens(20), ["a", "ab", "ac", "b", "qq"]

    def chance(choice):
        [ids] = llm.text.choice_ids([choice])
        return math.exp(sum(reference_logprobs(reference(), prompt + ids)[-len(ids) :]))

    weights = {choice: chance(choice) for choice in choices}
    weights["a"] -= weights["ab"] + weights["ac"]
    [output] = llm.generate([prompt], greedy(choices=choices))
    total = sum(weights.values())
    assert output.probabilities == pytest.approx(
        {c: w / total for c, w in weights.items()}, rel=1e-3
    )
    assert (output.text, output.finish_reason) == (max(weights, key=weights.get), "stop")


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_adapters_in_one_batch_match_peft(start, tmp_path, backend):
    from peft import PeftModel

    paths = [write_adapter(tmp_path / str(rank), tiny_model(), rank, rank) for rank in (3, 16)]
    llm, prompt = start(backend=backend, device="cpu", dtype="float32"), tokens(80)
    outputs = llm.generate([prompt] * 3, greedy(10, logprobs=0), adapter=[*paths, None])
    models = [PeftModel.from_pretrained(reference_model(tiny_model()), path) for path in paths]
    for output, model in zip(outputs, [*models, reference()], strict=True):
        assert [output.token_ids] == reference_generate(model, prompt, max_new_tokens=10)[0]
        expected = reference_logprobs(model, prompt + output.token_ids)[-len(output.token_ids) :]
        assert output.logprobs == pytest.approx(expected, abs=1e-3)
    assert len({output.text for output in outputs}) == 3


def test_the_backends_agree(llm, start):
    other = start(backend="torch", device="cpu", dtype="float32", max_num_batched_tokens=50)
    prompts = [tokens(130), tokens(70), tokens(5, 1)]
    configs = [
        greedy(9, logprobs=0),
        greedy(9, logprobs=0, num_beams=2),
        {"max_new_tokens": 9, "logprobs": 0, "seed": 3},
    ]
    pairs = zip(llm.generate(prompts, configs), other.generate(prompts, configs), strict=True)
    for ours, theirs in pairs:
        assert ours.token_ids == theirs.token_ids
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)
