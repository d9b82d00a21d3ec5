"""Learns what a chat template can do by rendering small conversations with it."""

import re
from collections.abc import Collection
from itertools import pairwise
from typing import Any

from warmturn.errors import InputError
from warmturn.text.formats import CALLS, REASONING
from warmturn.text.template import Template
from warmturn.text.types import CallStyle, ReasoningStyle

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_ABOUT = "Qzabout"
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "probe",
            "description": _ABOUT,
            "parameters": {
                "type": "object",
                "properties": {"key": {"type": "string", "description": "A key."}},
                "required": ["key"],
            },
        },
    }
]


def _word(position: int) -> str:
    return f"Qzword{position}"


def _conversation(*roles: str) -> list[dict[str, Any]]:
    """Messages that each hold their own word. The role `call` is an assistant's tool call."""
    messages: list[dict[str, Any]] = []
    for position, role in enumerate(roles):
        message: dict[str, Any] = {"role": role, "content": _word(position)}
        if role == "call":
            function = {"name": "probe", "arguments": {"key": _word(position)}}
            call = {"id": "a" * 9, "type": "function", "function": function}
            message = {"role": "assistant", "content": "", "tool_calls": [call]}
        elif role == "tool":
            message |= {"tool_call_id": "a" * 9, "name": "probe"}
        messages.append(message)
    return messages


class Dialect:
    """One template, with the roles, tool calls and reasoning that it knows."""

    def __init__(self, template: Template, added_tokens: Collection[str]) -> None:
        self.template = template
        # Hermes' template for tools cannot run without any.
        self._base = {} if self._try(_conversation("user")) else {"tools": _TOOLS}
        self.has_system = self._keeps_order("system", "user")
        self.has_later_system = self.has_system and self._keeps_order(
            "system", "user", "assistant", "system", "user"
        )
        # Older Mistral templates show the system prompt only while a user has the last word.
        self.loses_system = self.has_system and not self._keeps_order("system", "user", "assistant")
        self.must_alternate = not self._keeps_order("user", "user")
        self.calls = self._call_style()
        self.has_parallel_calls = self._renders_two_calls()
        self.mentions_reasoning = self._reasoning_style([template.source]) is not None
        self.reasoning = self._reasoning_style([template.source, " ".join(added_tokens)])
        self.efforts = self._efforts()
        sample = self._try(_conversation("system", "user", "assistant", "user"))
        sample += self._try(_conversation("user", "assistant"))
        self.markers = [t for t in added_tokens if _is_marker(t, template.source + sample)]
        self.end_tokens = self._end_tokens()
        self.message_start = self._message_start()

    def _try(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        try:
            return self.template.render(messages, variables)
        except InputError:
            return ""

    def _render(self, *roles: str, **variables: Any) -> str:
        tools = {"tools": _TOOLS} if "call" in roles else self._base
        return self._try(_conversation(*roles), **tools, **variables)

    def _keeps_order(self, *roles: str) -> bool:
        text = self._render(*roles)
        places = [text.find(_word(position)) for position in range(len(roles))]
        return all(a < b for a, b in pairwise([-1, *places]))

    def _call_style(self) -> CallStyle:
        text = self._render("user", "call", "tool")
        if _ABOUT in text and _word(2) in text:
            for style, markers in CALLS.items():
                if re.search(markers.signature, text):
                    return style
        return "generic"

    def _renders_two_calls(self) -> bool:
        user, first, second = _conversation("user", "call", "call")
        first["tool_calls"] += second["tool_calls"]
        return _word(2) in self._try([user, first], tools=_TOOLS)

    @staticmethod
    def _reasoning_style(texts: list[str]) -> ReasoningStyle | None:
        for text in texts:
            for style, markers in REASONING.items():
                if markers.open in text or (style != "harmony" and markers.close in text):
                    return style
        return None

    def _efforts(self) -> list[str]:
        """The values of `reasoning_effort` that the template takes."""
        if "reasoning_effort" not in self.template.variables:
            return []
        return [
            effort
            for effort in EFFORTS
            if effort in ("low", "medium", "high")
            or re.search(f"[\"']{effort}[\"']", self.template.source)
            if self._render("user", reasoning_effort=effort, add_generation_prompt=True)
        ]

    def _leading_marker(self, text: str) -> str | None:
        return max((m for m in self.markers if text.startswith(m)), key=len, default=None)

    def _common_start(self, first: str, second: str) -> str:
        """What two texts both start with, in whole markers and characters."""
        at = 0
        while at < len(first):
            piece = self._leading_marker(first[at:]) or first[at]
            if not second.startswith(piece, at):
                break
            at += len(piece)
        return first[:at]

    def _end_tokens(self) -> list[str]:
        closing = self._render("user", "assistant").partition(_word(1))[2].lstrip()
        if not closing:  # Some templates end a turn only by starting the next.
            closing = self._render("user", "assistant", "user").partition(_word(1))[2].lstrip()
        marker = self._leading_marker(closing)
        return [*([marker] if marker else []), *CALLS[self.calls].end_tokens]

    def _message_start(self) -> re.Pattern[str]:
        """A pattern whose matches end where the messages of a rendered conversation start."""
        samples = [("user", "assistant", "user"), ("system", "user")]
        if self.calls != "generic":
            samples.append(("user", "call", "tool", "assistant", "user"))
        found = {self._seam(roles, at) for roles in samples for at in range(1, len(roles))}
        return re.compile("|".join(sorted(found - {""})) or "(?!)")

    def _seam(self, roles: tuple[str, ...], at: int) -> str:
        """A pattern for the place between messages `at - 1` and `at`, or "" if there is none."""
        _, _, rest = self._render(*roles).partition(_word(at - 1))
        between, found, _ = rest.partition(_word(at))
        _, rendered, ending = self._render(*roles[:at]).partition(_word(at - 1))
        closing = self._common_start(between, ending)  # A last message may end in its own way.
        if not found or not rendered or (ending and not closing):
            return ""
        header = between[len(closing) :].strip()
        if header:
            return f"(?={re.escape(self._leading_marker(header) or header)})"
        closers = [marker for marker in self.markers if closing.rstrip().endswith(marker)]
        return re.escape(max(closers, key=len, default=closing.strip()))


def _is_marker(token: str, template_text: str) -> bool:
    """Whether an added token is part of the chat format, not a word or a run of spaces."""
    if len(token.strip()) < 2 or token.strip().isalnum():
        return False
    return token in template_text or re.fullmatch(r"<[|\uff5c].+[|\uff5c]>", token) is not None
