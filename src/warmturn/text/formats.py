"""The markers that each family of models writes around its reasoning and its tool calls."""

from dataclasses import dataclass

from warmturn.text.types import CallStyle, ReasoningStyle


@dataclass(frozen=True)
class ReasoningMarkers:
    open: str
    close: str
    gap: str = ""  # What the template puts between `close` and the answer.


@dataclass(frozen=True)
class CallMarkers:
    signature: str  # A pattern for how a template of this style writes a call to `probe`.
    openers: tuple[str, ...]  # Any of these starts a call.
    inner: tuple[str, ...] = ()  # The other markers that the parser must see.
    end_tokens: tuple[str, ...] = ()  # These end a turn that holds calls.


REASONING: dict[ReasoningStyle, ReasoningMarkers] = {
    "harmony": ReasoningMarkers("<|channel|>analysis<|message|>", "<|end|>"),
    "gemma": ReasoningMarkers("<|channel>thought", "<channel|>"),
    "mistral": ReasoningMarkers("[THINK]", "[/THINK]"),
    "think": ReasoningMarkers("<think>", "</think>", gap="\n\n"),
}

GEMMA_QUOTE = '<|"|>'
HARMONY_ENDS = ("<|end|>", "<|call|>", "<|return|>")
HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", *HARMONY_ENDS)

_TAGGED_JSON = CallMarkers(
    r'<tool_call>\s*\{\s*"name": ?"probe"', ("<tool_call>",), ("</tool_call>",)
)
_MISTRAL_INNER = ("[ARGS]", "[CALL_ID]")

CALLS: dict[CallStyle, CallMarkers] = {
    "harmony": CallMarkers(r"to=functions\.probe", (), HARMONY_MARKERS, ("<|call|>",)),
    "gemma": CallMarkers(
        r"<\|tool_call>call:probe\{",
        ("<|tool_call>",),
        (GEMMA_QUOTE, "<tool_call|>"),
        ("<|tool_response>",),
    ),
    "xml": CallMarkers(
        r"<tool_call>\s*<function=probe>\s*<parameter=",
        ("<tool_call>", "<function="),
        ("</tool_call>", "</function>", "<parameter=", "</parameter>"),
    ),
    "hermes": _TAGGED_JSON,
    "mistral": CallMarkers(r"\[TOOL_CALLS\]probe\[ARGS\]", ("[TOOL_CALLS]",), _MISTRAL_INNER),
    "mistral-id": CallMarkers(r"\[TOOL_CALLS\]probe\[CALL_ID\]", ("[TOOL_CALLS]",), _MISTRAL_INNER),
    "mistral-list": CallMarkers(r"\[TOOL_CALLS\] ?\[", ("[TOOL_CALLS]",), _MISTRAL_INNER),
    "llama": CallMarkers(
        r'\{"name": "probe", "parameters": \{"key"', ("<|python_tag|>",), end_tokens=("<|eom_id|>",)
    ),
    "generic": _TAGGED_JSON,
}


def markers_of(reasoning: ReasoningStyle | None, calls: CallStyle | None) -> tuple[str, ...]:
    """Every marker that a parser of these styles looks for."""
    found: tuple[str, ...] = HARMONY_MARKERS if reasoning == "harmony" else ()
    if reasoning:
        found += (REASONING[reasoning].open, REASONING[reasoning].close)
    if calls:
        found += CALLS[calls].openers + CALLS[calls].inner
    return found
