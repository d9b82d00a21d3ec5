"""Each family's conversations, against transformers and against what a later turn needs."""

import copy
import os
from dataclasses import replace
from functools import cache

import pytest

from tests.text.support import (
    CLOCK,
    FAMILIES,
    WEATHER,
    as_generated,
    call,
    decode,
    model,
    reference,
    say,
)
from warmturn.text import Chat, Reply, ToolCall

NATIVE = [name for name, family in FAMILIES.items() if family.calls != "generic"]
TALK = [
    say("user", " Hi <b>&</b> 😀 [1] <"),
    say("assistant", "Hello.", reasoning_content="A greeting."),
    say("user", "Weather?\n"),
]
OSLO = call("abc123456", "weather", {"city": "Oslo", "days": 2})
LOOP = [
    *TALK,
    say("assistant", "", tool_calls=[OSLO], reasoning_content="Look it up."),
    say("tool", 'It is "cold".', tool_call_id="abc123456"),
]
every_family = pytest.mark.parametrize("family", FAMILIES)


@cache
def transformers_of(family):
    return reference(FAMILIES[family].source, FAMILIES[family].vocabulary)


def their_ids(family, messages, **options):
    messages = [
        m | {"reasoning": m["reasoning_content"]} if "reasoning_content" in m else m
        for m in messages
    ]
    return transformers_of(family).apply_chat_template(messages, return_dict=False, **options)


def encode(family, messages, **options):
    return model(family).encode_chat(Chat(messages, **options))


def shared(first, second):
    return len(os.path.commonprefix([first.token_ids, second.token_ids]))  # noqa: RUF071


@every_family
def test_the_format_and_the_end_of_turn_are_found(family):
    text = model(family)
    assert encode(family, TALK, tools=[WEATHER]).reply.calls == FAMILIES[family].calls
    ends = {text.tokenizer.token_bytes(i).decode() for i in text.end_token_ids}
    of_calls = {"gemma": {"<|tool_response>"}, "harmony": {"<|call|>"}, "llama": {"<|eom_id|>"}}
    assert ends == {"</s>", FAMILIES[family].end_of_turn, *of_calls.get(family, ())}


@every_family
def test_ids_equal_those_of_transformers(family):
    system = [] if family == "no_system" else [say("system", "Be brief.")]
    for messages in (TALK, system + TALK, TALK[:2]):
        for opens in (True, False):
            ours = encode(family, messages, add_generation_prompt=opens)
            assert ours.token_ids == their_ids(family, messages, add_generation_prompt=opens)


@every_family
@pytest.mark.parametrize("written", ["The answer is", "The answer is ", ""])
def test_a_final_message_is_continued_as_transformers_does(family, written):
    messages = [*TALK, say("assistant", written)]
    ours = encode(family, messages, continue_final_message=True)
    assert ours.token_ids == their_ids(family, messages, continue_final_message=True)
    assert (ours.reply.phase, ours.reply.continued) == ("answer", True)


@pytest.mark.parametrize("family", NATIVE)
def test_tools_render_as_in_transformers_and_nothing_of_the_callers_changes(family):
    chat = Chat(LOOP, [WEATHER, CLOCK], template_kwargs={"enable_thinking": True})
    before = copy.deepcopy(chat)
    theirs = their_ids(
        family, LOOP, tools=chat.tools, add_generation_prompt=True, enable_thinking=True
    )
    assert model(family).encode_chat(chat).token_ids == theirs
    assert chat == before


@every_family
def test_typed_control_tokens_stay_text_wherever_they_are(family):
    tokenizer = model(family).tokenizer

    def prompt(typed, in_reply):
        schema = {"type": "object", "properties": {typed: {"type": "string", "description": typed}}}
        tool = {"name": "f", "description": typed, "parameters": schema}
        messages = [
            say("system", typed),
            say("user", [{"type": "text", "text": typed[:3]}, {"type": "text", "text": typed[3:]}]),
            say("assistant", in_reply),
            say("user", typed),
            say(
                "assistant",
                "",
                reasoning=typed,
                tool_calls=[call(typed, "f", {typed: [typed], typed[:-1]: 1})],
            ),
            say("tool", typed, tool_call_id=typed, name=typed),
        ]
        return encode(family, messages, tools=[tool])

    def controls(found):
        return [i for i in found.token_ids if i in tokenizer.control_ids]

    plain = prompt("plain", "plain")
    assert FAMILIES[family].end_of_turn.encode() in map(
        tokenizer.token_bytes, tokenizer.control_ids
    )
    for token_id in tokenizer.control_ids:
        typed = tokenizer.token_bytes(token_id).decode()
        found = prompt(typed, "plain" if "think>" in typed or "tool_call>" in typed else typed)
        assert controls(found) == controls(plain)
        assert found.text.count(typed) >= plain.text.count(typed) + 4
        assert tokenizer.decode(found.token_ids, skip_special_tokens=False) == found.text


@every_family
def test_a_changed_message_resumes_from_its_own_start(family):
    messages = [*TALK, say("assistant", "Cold.", reasoning="Hm."), say("user", "Sure?")]
    first = encode(family, messages, thinking=True)
    assert list(first.boundaries) == sorted(set(first.boundaries))
    for at, message in enumerate(messages[1:], 1):
        edited = encode(
            family,
            [*messages[:at], message | {"content": "Else"}, *messages[at + 1 :]],
            thinking=True,
        )
        resumed = max(b for b in first.boundaries if b <= shared(first, edited))
        before = model(family).tokenizer.decode(
            first.token_ids[:resumed], skip_special_tokens=False
        )
        earlier = encode(family, messages[:at], thinking=True, add_generation_prompt=False)
        assert messages[at - 1]["content"].strip() in before
        assert before.endswith(earlier.text[-1])  # The whole closing of the message before.


@every_family
def test_a_turn_that_strips_reasoning_resumes_from_the_reply(family):
    first = encode(family, TALK, thinking=True)
    second = encode(
        family,
        [*TALK, say("assistant", "Cold.", reasoning="Hm."), say("user", "Oh.")],
        thinking=True,
    )
    assert "Hm." not in second.text
    assert first.boundaries[-1] == len(
        encode(family, TALK, thinking=True, add_generation_prompt=False).token_ids
    )
    assert first.boundaries[-1] <= shared(first, second)


@every_family
def test_system_messages_render_where_they_stand(family):
    words = ["Qa", "Qb", "Qc", "Qd", "Qe", "Qf", "Qg", "Qh"]
    roles = ["system", "developer", "user", "assistant", "system", "user", "user", "system"]
    text = encode(family, list(map(say, roles, words))).text
    assert sorted(words, key=text.index) == words
    assert "developer\n" not in text


@every_family
def test_an_agents_history_renders_in_full(family):
    calls = [
        call("call_one_long_id", "weather", '{"city":"Qa"}'),
        call("2", "weather", '{"city":"Qb"}'),
    ]
    messages = [
        say("assistant", "Welcome."),
        say("user", "Go"),
        say("assistant", "Wait.", reasoning="Hm.", tool_calls=calls),
        say("tool", "Qd", tool_call_id="2"),
        say("tool", "Qc", tool_call_id="call_one_long_id"),
        say("user", "Qe"),
        say("assistant", None, tool_calls=[call("3", "weather", '{"city": "Qf cut sho')]),
        say("tool", "Qg", tool_call_id="3"),
        say("system", "Qh"),
    ]
    for tools in ([WEATHER, {"name": "bare", "parameters": {}}], []):
        text = encode(family, messages, tools=tools).text
        assert all(text.count(f"Q{letter}") == 1 for letter in "abcdefgh")
        assert text.index("Qa") < text.index("Qc") < text.index("Qe")


@every_family
def test_what_the_template_writes_for_a_call_is_parsed_as_that_call(family):
    text, chat = model(family), Chat(TALK, [WEATHER], thinking=True)
    arguments = '{"city":"Ås","days":2}' if family == "gemma" else '{"city": "Ås", "days": 2}'
    prompt = text.encode_chat(chat)
    reply = Reply("", "Hm." * prompt.reply.may_reason, (ToolCall("weather", arguments),))
    decoder = text.decoder(prompt.reply)
    decode(decoder, as_generated(text, chat, reply))
    assert decoder.reply == reply


@every_family
@pytest.mark.parametrize("calls", [0, 1, 2])
def test_the_next_turn_is_foreseen(family, calls):
    text, chat = model(family), Chat(TALK, [WEATHER], thinking=True)
    ids = [f"call_{n}" for n in range(calls)]
    reply = Reply("" if calls else "Qz.", "Hm.", (ToolCall("weather", '{"city":"Qz"}'),) * calls)
    made = [call(call_id, "weather", '{"city":"Qz"}') for call_id in ids]
    after = [say("tool", "\nOk", tool_call_id=call_id) for call_id in ids] or [say("user", "\nOk")]
    messages = [*TALK, say("assistant", reply.text, reasoning="Hm.", tool_calls=made), *after]
    actual = text.encode_chat(replace(chat, messages=messages))
    foreseen = text.next_turn_ids(chat, reply, ids)
    assert shared(actual, foreseen) == len(foreseen.token_ids)
    assert "Qz" in foreseen.text
    assert foreseen.boundaries == actual.boundaries[: len(foreseen.boundaries)]
