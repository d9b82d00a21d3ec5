"""Where a reply ends, and what its text is, streamed or not."""

import math
from itertools import pairwise

import numpy as np
import pytest

from tests.engine.support import edited_model, greedy
from tests.tiny import END_OF_TURN, tiny_model
from warmturn import GenerationConfig

HI = [{"query": "Hi"}]


def streamed(llm, config):
    """The pieces, and the last result, which must be the unstreamed one."""
    results = [result for [result] in llm.infer_stream(HI, config)]
    texts = ["", *(result["response"] for result in results)]
    assert all(after.startswith(before) for before, after in pairwise(texts))
    [whole] = llm.infer(HI, config)
    assert results[-1] | {"cached_tokens": 0} == whole | {"cached_tokens": 0}
    return [b[len(a) :] for a, b in pairwise(texts) if a != b], whole


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("the the", "Q "),  # Two whole tokens, less the first one's space.
        ("e t", "Q th"),  # From inside one token to inside the next.
        ("h", "Q t"),
        (["never", "9", " the 9"], "Q the"),
    ],
)
def test_text_ends_just_before_a_stop_string(start, puppet, stop, text):
    assert len(puppet.encode(" the")) == 1
    puppet.says("Q the the 9 and more")
    pieces, result = streamed(start(), greedy(stop=stop))
    assert ("".join(pieces), result["finish_reason"]) == (text, "stop")
    assert result["output_tokens"] <= 5


def test_a_stop_string_can_stay_and_is_reported(start, puppet):
    puppet.says("Q the 9 and more")
    [output] = start().generate("Hi", greedy(stop="e 9", include_stop_str_in_output=True))
    assert (output.text, output.choices[0].stop_reason) == ("Q the 9", "e 9")


def test_held_back_text_is_flushed_at_the_length_limit(start, puppet):
    puppet.says("Q123456")
    pieces, result = streamed(start(), greedy(3, stop="1234"))
    assert (pieces, result["finish_reason"]) == (["Q", "12"], "length")


def test_no_piece_splits_a_character(start, puppet):
    puppet.says("Q🙂你好")
    assert streamed(start(), greedy())[0] == ["Q", "🙂", "你", "好"]


def test_the_length_limit_inside_a_character_leaves_valid_text(start, puppet):
    puppet.says("Q🙂你")
    result = streamed(start(), greedy(7))[1]
    assert (result["response"], result["output_tokens"]) == ("Q🙂", 7)


@pytest.mark.parametrize("count", [0, 1, 2])
def test_exactly_max_new_tokens(start, count):
    [output] = start().generate("Hello", greedy(count))
    assert (len(output.token_ids), output.finish_reason) == (count, "length")


def test_with_no_limit_the_reply_takes_the_context_that_is_left(start, puppet):
    puppet.babbles()
    for config in (None, greedy(500)):
        [output] = start(max_model_len=50).generate([[9] * 20], config)
        assert (len(output.token_ids), output.finish_reason) == (30, "length")


@pytest.mark.parametrize("end", [END_OF_TURN, 50, 51])
def test_every_end_token_stops_unless_all_are_ignored(start, puppet, tmp_path, end):
    llm = start(
        edited_model(tmp_path, tiny_model(), "generation_config.json", eos_token_id=[50, 51])
    )
    puppet.says("!", end)
    for fields in ({"temperature": 0.5}, {"stop_token_ids": [99]}, {"stop": "never"}):
        [output] = llm.generate("Hi", GenerationConfig(**fields))
        assert (output.text, output.finish_reason) == ("!", "stop")
        assert output.token_ids[-1] == output.choices[0].stop_reason == end
    [output] = llm.generate("Hi", GenerationConfig(ignore_eos=True, max_new_tokens=6))
    assert (output.token_ids.count(end), output.finish_reason) == (3, "length")


def test_min_new_tokens_holds_off_end_tokens_and_stop_strings(start, puppet):
    llm = start()
    puppet.logits_for = lambda _: puppet.favouring(END_OF_TURN) + puppet.favouring(60) / 2
    assert llm.generate("Hi", greedy(min_new_tokens=3))[0].token_ids == [60] * 3 + [END_OF_TURN]
    puppet.says("Q.1.2.3")
    assert llm.generate("Hi", greedy(min_new_tokens=3, stop="."))[0].text == "Q.1"


def test_special_tokens_are_skipped_unless_asked_for(start, puppet):
    puppet.says("Q<|im_start|>1")
    outputs = start().generate(["Hi"] * 2, [greedy(), greedy(skip_special_tokens=False)])
    assert [output.text for output in outputs] == ["Q1", "Q<|im_start|>1"]


def test_a_seeded_request_is_the_same_cold_and_cached(start):
    llm, config = start(), GenerationConfig(seed=7, max_new_tokens=20, logprobs=3)
    [cold], [warm] = (
        llm.generate("The quick brown fox", config),
        llm.generate("The quick brown fox", config),
    )
    assert (cold.cached_tokens, warm.cached_tokens) == (0, warm.prompt_tokens - 1)
    assert cold.choices == warm.choices


def test_a_seed_gives_the_same_three_different_choices(start):
    llm, config = start(), GenerationConfig(seed=7, n=3, max_new_tokens=12)
    first, second = llm.generate(["Hello", "Hello"], config)
    assert first.choices == second.choices
    assert len({choice.text for choice in first.choices}) == 3
    config.seed, config.n = None, 1
    assert len({output.text for output in llm.generate(["Hello"] * 3, config)}) == 3


def test_logprobs_are_the_models_own_and_finite_under_masks(start):
    llm = start()
    free, *masked = llm.generate(
        ["Hello"] * 3,
        [
            greedy(1, logprobs=331),
            greedy(1, logprobs=331, regex="[0-9]"),
            greedy(1, logprobs=331, logit_bias={77: 100, 78: -math.inf}),
        ],
    )
    assert np.exp(list(free.top_logprobs[0].values())).sum() == pytest.approx(1)
    assert masked[0].text.isdigit() and masked[1].token_ids == [77]
    for output in masked:
        assert output.top_logprobs == free.top_logprobs
        assert output.logprobs == [free.top_logprobs[0][output.token_ids[0]]]


def test_beams_stop_at_a_stop_string(start, puppet):
    puppet.says("Q the 9 and more")
    [output] = start().generate("Hi", greedy(20, num_beams=2, stop="e 9", early_stopping=True))
    assert (output.text, output.finish_reason, len(output.token_ids)) == ("Q th", "stop", 4)
