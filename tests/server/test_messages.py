"""Anthropic Messages, through the official SDK."""

import anthropic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.server.support import HELLO, MESSAGES_TOOL, MODEL, TWO_CALLS, call, recite, thought

THINKING = {"type": "enabled", "budget_tokens": 1024}
FIELDS = {"model": MODEL, "max_tokens": 1100, "tools": [MESSAGES_TOOL], "thinking": THINKING}


def whole_prompt(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_the_stream_accumulator_gives_the_unstreamed_message(puppet, scripted):
    recite(puppet, thought("Hm") + "Let me look." + TWO_CALLS)
    whole = Message.model_validate(scripted.ok("/v1/messages", {**FIELDS, "messages": HELLO}))
    with scripted.anthropic.messages.stream(**FIELDS, messages=HELLO) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thinking, text, first, second = message.content
        assert (thinking.thinking, text.text) == ("Hm", "Let me look.")
        assert thinking.signature
        assert (first.input, second.input) == ({"city": "Paris"}, {"city": "Oslo"})
        assert first.id.startswith("toolu_")
        assert first.id != second.id
        assert message.stop_reason == "tool_use"
    assert (whole.usage.cache_read_input_tokens, streamed.usage.input_tokens) == (0, 1)
    assert whole_prompt(streamed.usage) == whole.usage.input_tokens

    reply = scripted.ask("/v1/messages?beta=true", {**FIELDS, "messages": HELLO, "stream": True})
    events = [TypeAdapter(RawMessageStreamEvent).validate_python(event) for event in reply.events]
    names = [line[7:] for line in reply.text.split("\n") if line.startswith("event: ")]
    assert names == [event.type for event in events]
    assert [event.index for event in events if event.type == "content_block_stop"] == [0, 1, 2, 3]
    assert ModelInfo.model_validate(scripted.ok("/v1/models")["data"][0]).id == MODEL


def test_a_tool_loop_is_warm_though_its_billing_line_changes(puppet, scripted):
    prompts = recite(puppet, lambda p: "Sunny." if p.count("21C") == 2 else thought("Ask") + call())
    messages, known = list(HELLO), 0
    for turn in range(3):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={turn};"},
            {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
        ]
        prompt = {"model": MODEL, "system": system, "messages": messages, "thinking": THINKING}
        reply = scripted.anthropic.messages.create(**FIELDS | prompt)
        count = scripted.anthropic.messages.count_tokens(**prompt, tools=[MESSAGES_TOOL])
        assert count.input_tokens == whole_prompt(reply.usage)
        assert reply.usage.cache_read_input_tokens >= known
        known = whole_prompt(reply.usage) + reply.usage.output_tokens - 1
        result = {"type": "tool_result", "content": [{"type": "text", "text": "21C"}]}
        results = [{**result, "tool_use_id": b.id} for b in reply.content if b.type == "tool_use"]
        messages += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results},
        ]
    assert (reply.stop_reason, reply.content[0].text) == ("end_turn", "Sunny.")
    assert "<|im_start|>system\nBe brief.<|im_end|>" in prompts[-1]


def test_blocks_are_rendered_where_they_stand(puppet, serve):
    prompts = recite(puppet, "Fine")
    document = {"type": "document", "source": {"type": "text", "data": "A page."}}
    use = {"type": "tool_use", "id": "1", "name": "weather", "input": {"z": "é", "a": 1}}
    failed = {"type": "tool_result", "tool_use_id": "1", "content": "No city", "is_error": True}
    messages = [
        {"role": "user", "content": [document]},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, use]},
        {"role": "user", "content": [failed, {"type": "tool_result", "tool_use_id": "2"}]},
        {"role": "system", "content": "Now be brief."},
        {"role": "user", "content": "Again"},
    ]
    tools = [MESSAGES_TOOL, {"type": "web_search_20250305", "name": "web_search"}]
    serve().ok("/v1/messages", {"messages": messages, "tools": tools, "max_tokens": 9})
    marks = ["weather", "A page.", '{"z": "é", "a": 1}', "Error: No city", "system\nNow", "Again"]
    places = [prompts[0].index(mark) for mark in marks]
    assert places == sorted(places)
    assert "web_search" not in prompts[0]


def test_a_final_assistant_message_is_continued(puppet, serve):
    recite(puppet, '{"x": 1}')
    messages = [*HELLO, {"role": "assistant", "content": '{"x"'}]
    reply = serve().anthropic.messages.create(model=MODEL, messages=messages, max_tokens=20)
    assert reply.content[0].text == ": 1}"


def test_the_limits_on_length(puppet, serve):
    puppet.babbles()
    create = serve(max_model_len=64).anthropic.messages.create
    filled = create(model=MODEL, messages=HELLO, max_tokens=0)
    assert (filled.content, filled.stop_reason, filled.usage.output_tokens) == ([], "max_tokens", 0)
    reply = create(model=MODEL, messages=HELLO, max_tokens=2)
    assert (reply.stop_reason, reply.usage.input_tokens) == ("max_tokens", 1)
    reply = create(model=MODEL, messages=HELLO, max_tokens=9999)
    assert reply.stop_reason == "model_context_window_exceeded"
    assert whole_prompt(reply.usage) + reply.usage.output_tokens == 64


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_required_call_is_enforced(serve, choice):
    choice = {**choice, "disable_parallel_tool_use": True}
    reply = serve().anthropic.messages.create(
        **FIELDS, messages=HELLO, tool_choice=choice, extra_body={"seed": 1}
    )
    [use] = reply.content
    assert (use.name, use.input["city"] in ("Paris", "Oslo")) == ("weather", True)


def test_errors_have_anthropics_shape(puppet, serve):
    served = serve()
    with pytest.raises(anthropic.NotFoundError) as raised:
        served.anthropic.messages.create(model="claude", messages=HELLO, max_tokens=1)
    assert (raised.value.body["type"], raised.value.type) == ("error", "not_found_error")
    assert "--served-model-name" in raised.value.message
    assert raised.value.request_id.startswith("req_")
    with pytest.raises(anthropic.NotFoundError) as raised:
        served.anthropic.models.retrieve("claude")
    assert raised.value.body["type"] == "error"
    assert served.ask("/v1/messages", {"messages": HELLO}).message == "max_tokens is required."
    assert [card.id for card in served.anthropic.models.list()] == [MODEL]
