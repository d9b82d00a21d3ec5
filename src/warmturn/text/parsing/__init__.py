"""Parsers for reasoning and tool calls. Text goes in, events come out, and there is no I/O."""
