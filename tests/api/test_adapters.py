"""Adapters by name and by path, and the cache that must never cross them."""

import pytest

from tests.engine.support import greedy, tokens, write_adapter
from tests.tiny import tiny_model
from warmturn.errors import InputError, ModelError

PROMPT, CONFIG = tokens(100), greedy(8, logprobs=2)


def answer(llm, adapter):
    return llm.generate([PROMPT], CONFIG, adapter=adapter)[0]


@pytest.mark.parametrize("by_name", [True, False])
def test_each_adapter_and_each_version_answers_as_a_cold_run(start, tmp_path, by_name):
    a, b = (write_adapter(tmp_path / name, tiny_model(), ord(name)) for name in "ab")
    llm = start(lora_modules={"a": a, "b": b}, max_loras=1)
    names = ["a", "b", None] if by_name else [a, b, None]
    outputs = llm.generate([PROMPT] * 3, CONFIG, adapter=names)
    cold = [answer(start(), path) for path in (a, b, None)]
    write_adapter(a, tiny_model(), seed=0)
    if by_name:
        assert answer(llm, "a").cached_tokens == 99
        llm.load_adapter("a", a)
    outputs.append(answer(llm, names[0]))
    cold.append(answer(start(), a))
    assert [output.choices for output in outputs] == [output.choices for output in cold]
    assert len({output.logprobs[0] for output in outputs}) == 4
    assert [output.cached_tokens for output in outputs] == [0] * 4
    assert [output.adapter for output in outputs] == [n and str(n) for n in (*names, names[0])]


def test_a_requests_adapter_wins_over_the_calls(start, tmp_path):
    llm = start(
        lora_modules=[f"{n}={write_adapter(tmp_path / n, tiny_model(), ord(n))}" for n in "ab"]
    )
    results = llm.infer([{"query": "Hi"}, {"query": "Hi", "adapter": "b"}], CONFIG, adapter="a")
    assert [result["adapter"] for result in results] == ["a", "b"]
    assert results[0]["logprobs"] != results[1]["logprobs"]


def test_unloading_spares_running_requests_and_refuses_new_ones(start, tmp_path):
    llm = start(lora_modules={"a": write_adapter(tmp_path, tiny_model(), 0)})
    config = greedy(400, ignore_eos=True)
    stream = llm.infer_stream({"query": "Hi"}, config, adapter="a")
    next(stream)
    llm.unload_adapter("a")
    assert (
        list(stream)[-1][0]["response"]
        == llm.infer({"query": "Hi"}, config, adapter=tmp_path)[0]["response"]
    )
    assert llm.adapters == {}
    with pytest.raises(InputError, match="No adapter named 'a'"):
        answer(llm, "a")


def test_an_adapter_that_does_not_fit_is_refused_by_tensor(start, tmp_path):
    llm = start(max_lora_rank=4)
    with pytest.raises(ModelError, match=r"_proj.lora_A.weight .* rank 5"):
        llm.load_adapter("a", write_adapter(tmp_path / "a", tiny_model(), 0, rank=5))
    with pytest.raises(ModelError, match=r"_proj.lora_[AB].weight .* has shape"):
        answer(llm, write_adapter(tmp_path / "b", tiny_model(aligned=True), 0))
    with pytest.raises(InputError, match="max_loras"):
        answer(start(max_loras=0), tmp_path / "a")
    assert answer(llm, None).finish_reason


def test_salts_and_flushing_keep_the_cache_from_a_request(start):
    llm = start()
    hits = [
        llm.generate([PROMPT], CONFIG, cache_salt=salt)[0].cached_tokens
        for salt in (None, "", "x", "x")
    ]
    assert hits == [0, 0, 0, 99]
    llm.flush_cache()
    assert answer(llm, None).cached_tokens == 0
