"""Text in and out: tokenizer, chat templates, reply parsers and grammars."""

from warmturn.text.types import (
    Chat,
    Constraint,
    Prompt,
    ReasoningDelta,
    Reply,
    ReplyEvent,
    ReplyFormat,
    TextDelta,
    ToolCall,
    ToolCallDelta,
    ToolCallStart,
)

__all__ = [
    "Chat",
    "Constraint",
    "Prompt",
    "ReasoningDelta",
    "Reply",
    "ReplyEvent",
    "ReplyFormat",
    "TextDelta",
    "ToolCall",
    "ToolCallDelta",
    "ToolCallStart",
]
