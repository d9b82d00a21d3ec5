"""Reads a server's reply to Chat Completions or Completions."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from warmturn.api.outputs import Choice, Output
from warmturn.jobs.client import ServerError
from warmturn.text import ToolCall


class _Function(Struct):
    name: str
    arguments: str


class _Call(Struct):
    function: _Function


class _Message(Struct):
    content: Any = None  # msgspec would refuse a string with a lone surrogate.
    reasoning_content: Any = None
    reasoning: Any = None
    tool_calls: list[_Call] | None = None


class _Token(Struct):
    token: Any = None
    logprob: float | None = None
    top_logprobs: "list[_Token] | None" = None


class _Logprobs(Struct):
    content: list[_Token] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[Any] | None = None


class _Choice(Struct):
    message: _Message | None = None
    text: Any = None
    finish_reason: Any = None
    logprobs: _Logprobs | None = None
    probabilities: dict[str, float] | None = None  # Of `choices`, from warmturn.


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Reply(Struct):
    choices: list[_Choice]
    usage: _Usage | None = None


def read_output(value: Any, read: Callable[[str], str]) -> tuple[Output, dict[str, int | None]]:
    """The replies, and the token counts, which are None where the server gives none."""
    try:
        reply = msgspec.convert(value, _Reply)
        if not reply.choices:
            raise ValueError("it has no choices")
    except ValueError as error:
        raise ServerError(f"The reply is not of OpenAI's API ({error}). Check --url.") from None
    usage = reply.usage or _Usage()
    counts = {
        "prompt_tokens": usage.prompt_tokens,
        "output_tokens": usage.completion_tokens,
        "cached_tokens": (usage.prompt_tokens_details or _Details()).cached_tokens,
    }
    choices = [_choice(i, each, read) for i, each in enumerate(reply.choices)]
    return Output(choices, 0, probabilities=reply.choices[0].probabilities), counts


def _choice(index: int, given: _Choice, read: Callable[[str], str]) -> Choice:
    message = given.message or _Message(given.text)
    calls = (call.function for call in message.tool_calls or ())
    scores = given.logprobs or _Logprobs()
    logprobs: Any = scores.token_logprobs
    top: Any = scores.top_logprobs or []
    if scores.content is not None:
        logprobs = [token.logprob for token in scores.content]
        top = [
            {str(t.token): t.logprob for t in each.top_logprobs or ()} for each in scores.content
        ]
    return Choice(
        index,
        text=read(str(message.content or "")),
        reasoning=str(message.reasoning_content or message.reasoning or ""),
        tool_calls=tuple(ToolCall(call.name, call.arguments) for call in calls),
        logprobs=logprobs,
        top_logprobs=top,
        finish_reason=given.finish_reason,
    )
