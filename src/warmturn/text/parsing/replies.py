"""Splits a reply into reasoning, text and tool calls."""

import re

from warmturn.text.formats import CALLS, HARMONY_ENDS, REASONING
from warmturn.text.parsing.calls import CallReader, Finished
from warmturn.text.parsing.stream import Malformed, Reading, Sink, Stream, Trimmer
from warmturn.text.types import ReplyEvent, ReplyFormat

_LINE_BREAKS = re.compile(r"\n*")
_HARMONY_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
_HARMONY_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")


class ReplyParser:
    """Feed it a reply in any pieces: the events, joined, are always the same.

    Whatever begins as a call and is none comes out as text. With `constrained`, an answer that has
    begun is text to its end, whatever markers its grammar let it spell.
    """

    def __init__(self, reply: ReplyFormat, constrained: bool = False) -> None:
        self._reply = reply
        self._constrained = constrained
        self._stream = Stream()
        self._calls = CallReader(self._stream, reply)
        self._reading = self._read()
        self.finished = False  # The model went on to a call that it may not make.

    @property
    def in_reasoning(self) -> bool:
        return self._stream.in_reasoning

    def feed(self, text: str) -> list[ReplyEvent]:
        self._stream.add(text)
        try:
            next(self._reading, None)
        except Finished:
            self.finished = True
        events, self._stream.events = self._stream.events, []
        return events

    def finish(self) -> list[ReplyEvent]:
        self._stream.ended = True
        return self.feed("")

    def _read(self) -> Reading[None]:
        if self._reply.reasoning == "harmony":
            yield from self._harmony()
            return
        if self._reply.reasoning and self._reply.phase != "answer":
            yield from self._reasoning()
        yield from self._answer(())

    def _reasoning(self) -> Reading[None]:
        assert self._reply.reasoning
        stream, markers = self._stream, REASONING[self._reply.reasoning]
        if self._reply.phase == "start":
            yield from stream.space()
            if not (yield from stream.accept(markers.open)):
                stream.unread()
                return
        yield from self._think([markers.close], trim_start=not self._reply.continued)
        yield from stream.run(_LINE_BREAKS)
        stream.forget()

    def _think(self, ends: list[str], trim_start: bool = True) -> Reading[None]:
        self._stream.in_reasoning = True
        yield from self._stream.until(ends, Trimmer(self._stream.reasoning, trim_start))
        self._stream.in_reasoning = False

    def _answer(self, ends: tuple[str, ...]) -> Reading[None]:
        """Read text and calls up to one of `ends`."""
        stream, style = self._stream, self._reply.calls
        stream.forget()
        if style in (None, "harmony") or not self._reply.tools:
            yield from stream.until(ends, stream.text)
            return
        assert style
        openers = CALLS[style].openers
        text = Trimmer(stream.text, trim_start=False)
        text((yield from stream.space()))
        stream.forget()
        opener = yield from stream.accept(*openers)
        if opener or (style == "llama" and (yield from stream.peek()) == "{"):
            text = yield from self._call(opener, text)
        if self._constrained and not stream.calls:
            openers = ()
        while (opener := (yield from stream.until(openers + ends, text))) in openers:
            if style == "generic" and text.has_text:
                text.flush()  # Its history has no separator of its own to put back.
            stream.forget()
            text = yield from self._call(opener, text, already_read=opener)
        if text.has_text or not stream.calls:
            text.flush()

    def _call(self, opener: str, text: Trimmer, already_read: str = "") -> Reading[Trimmer]:
        """Read a call, and return the sink for the text after it."""
        stream = self._stream
        calls_before = stream.calls
        try:
            yield from self._calls.read(opener)
        except Malformed:
            if stream.calls > calls_before:
                text, already_read = Trimmer(stream.text, trim_start=False), ""
            text(already_read + stream.unreported())
            return text
        return Trimmer(self._after_call(text.has_text), trim_start=True)

    def _after_call(self, follows_text: bool) -> Sink:
        """Keeps text after a call from running into the text before it."""
        gap = ["\n"] if follows_text else []
        return lambda text: self._stream.text((gap.pop() if gap else "") + text)

    def _harmony(self) -> Reading[None]:
        """gpt-oss writes several messages, each with a header that says what it is."""
        stream = self._stream
        if self._reply.continued:
            yield from self._answer(HARMONY_ENDS)
        while (yield from stream.peek()):
            stream.forget()
            yield from stream.accept("<|start|>assistant")
            if not (yield from stream.accept("<|channel|>", " to=", "to=", "<|message|>")):
                stream.unread()
                yield from self._answer(HARMONY_ENDS)
                continue
            stream.unread()
            header: list[str] = []
            if (yield from stream.until(["<|message|>"], header.append)):
                yield from self._harmony_body("".join(header))
            elif _HARMONY_RECIPIENT.search("".join(header)):
                stream.text(stream.unreported())

    def _harmony_body(self, header: str) -> Reading[None]:
        stream = self._stream
        recipient, channel = _HARMONY_RECIPIENT.search(header), _HARMONY_CHANNEL.search(header)
        if recipient:
            try:
                if not self._reply.tools:
                    raise Malformed
                yield from self._calls.arguments(recipient[1])
                yield from stream.space()
            except Malformed:
                if unreported := stream.unreported():
                    stream.text(unreported)
        elif channel and channel[1] == "analysis":
            yield from self._think(list(HARMONY_ENDS))
            return
        yield from self._answer(HARMONY_ENDS)
