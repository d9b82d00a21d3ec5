"""The grammar of a whole reply: reasoning if the model may reason, then an answer or calls."""

from collections.abc import Mapping
from typing import Any

from warmturn.errors import InputError
from warmturn.text.formats import CALLS, REASONING
from warmturn.text.grammars.arguments import ArgumentGrammar
from warmturn.text.grammars.constraints import bound_numbers, check_schema
from warmturn.text.grammars.lark import ANY_TEXT, NOTHING, Lark, either
from warmturn.text.guard import well_formed
from warmturn.text.messages import copy_data
from warmturn.text.parsing.values import quote
from warmturn.text.types import ReplyFormat, Tool

_MISTRAL_ID = "/[A-Za-z0-9]{9}/"
_BETWEEN_CALLS = {"generic": "\n", "hermes": "\n", "xml": "\n", "mistral-list": ", "}


def reply_grammar(
    answer: Mapping[str, Any] | None, reply: ReplyFormat, marker_ids: Mapping[str, int]
) -> str:
    """`answer` is the grammar of the caller's constraint, which a required call overrides."""
    lark = Lark(marker_ids)
    options = [_calls(lark, reply)] if reply.tools else []
    if not reply.must_call:
        header = "<|channel|>final<|message|>" * (
            reply.reasoning == "harmony" and not reply.continued
        )
        body = lark.include(answer) if answer else _text_without_calls(lark, reply)
        options.append(f"{lark.literal(header)} {body}")
    return lark.definition(f"{_reasoning(lark, reply)} {either(options)}")


def _reasoning(lark: Lark, reply: ReplyFormat) -> str:
    if reply.reasoning is None or reply.phase == "answer":
        return NOTHING
    markers = REASONING[reply.reasoning]
    gap = "<|start|>assistant" if reply.reasoning == "harmony" else markers.gap
    rest = f"{lark.text_until(markers.close)} {lark.literal(gap)}"
    if reply.phase == "reasoning":
        return rest
    if not reply.may_reason:
        return NOTHING
    return f"({lark.literal(markers.open)} {rest})?"


def _text_without_calls(lark: Lark, reply: ReplyFormat) -> str:
    assert reply.calls
    limits = [rf'~(/\s*\{{\s*"(name|type)"/ {ANY_TEXT})'] if reply.calls == "llama" else []
    return lark.text_without(CALLS[reply.calls].openers, limits)


def _calls(lark: Lark, reply: ReplyFormat) -> str:
    tools = copy_data(reply.tools, well_formed, "tools")
    check_schema([tool.get("parameters") for tool in tools], "tools")
    bound_numbers(tools, "tools")
    try:
        call = lark.rule(either(_call(lark, reply, tool) for tool in tools))
    except RecursionError:
        raise InputError(
            "A tool's schema has too long a chain of references. Flatten it.", param="tools"
        ) from None
    if reply.parallel_calls and reply.calls not in ("llama", "harmony"):
        call += f" ({lark.literal(_BETWEEN_CALLS.get(reply.calls or '', ''))} {call})*"
    if reply.calls == "mistral-list":
        return f'{lark.literal("[TOOL_CALLS][")} {call} "]"'
    return call


def _call(lark: Lark, reply: ReplyFormat, tool: Tool) -> str:
    """One call, spelled as the family's template spells it."""
    name, arguments, literal = tool["name"], ArgumentGrammar(lark, tool), lark.literal
    match reply.calls:
        case "xml":
            opening, closing = f"<tool_call>\n<function={name}>\n", "</function>\n</tool_call>"
            parts = [literal(opening), arguments.xml(), literal(closing)]
        case "gemma":
            parts = [
                literal(f"<|tool_call>call:{name}"),
                arguments.gemma(),
                literal("<tool_call|>"),
            ]
        case "llama":
            parts = [quote(f'{{"name": {quote(name)}, "parameters": '), arguments.json(), '"}"']
        case "mistral":
            parts = [literal(f"[TOOL_CALLS]{name}[ARGS]"), arguments.json()]
        case "mistral-id":
            opening = literal(f"[TOOL_CALLS]{name}[CALL_ID]")
            parts = [opening, _MISTRAL_ID, literal("[ARGS]"), arguments.json()]
        case "mistral-list":
            opening = quote(f'{{"name": {quote(name)}, "arguments": ')
            call_id = " ".join([quote(', "id": "'), _MISTRAL_ID, quote('"')])
            parts = [opening, arguments.json(), f'({call_id})? "}}"']
        case "harmony":
            headers = (
                f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
                f" to=functions.{name}<|channel|>commentary json<|message|>",
            )
            parts = [either(map(literal, headers)), arguments.json()]
        case _:
            opening = f'<tool_call>\n{{"name": {quote(name)}, "arguments": '
            parts = [literal(opening), arguments.json(), literal("}\n</tool_call>")]
    return " ".join(parts)
