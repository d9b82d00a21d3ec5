"""What `generate` returns."""

from dataclasses import dataclass, field

from warmturn.engine.messages import Delta, FinishReason
from warmturn.text import ReasoningDelta, TextDelta, ToolCall


@dataclass(slots=True)
class Choice:
    """One reply. `token_ids` includes the token that ended it, and `text` does not."""

    index: int
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # The stop string or token that ended it.
    score: float | None = None  # Of a beam.


@dataclass(slots=True)
class Output:
    """The replies to one prompt. The properties are those of `choices[0]`."""

    choices: list[Choice]
    prompt_tokens: int
    cached_tokens: int = 0
    preemptions: int = 0
    adapter: str | None = None
    probabilities: dict[str, float] | None = None  # Of each of the config's `choices`.
    prompt_logprobs: list[float | None] | None = None  # The first token has none.
    prompt_top_logprobs: list[dict[int, float] | None] | None = None

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def logprobs(self) -> list[float] | None:
        return self.choices[0].logprobs

    @property
    def top_logprobs(self) -> list[dict[int, float]] | None:
        return self.choices[0].top_logprobs

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.choices[0].finish_reason


def absorb(output: Output, delta: Delta) -> None:
    choice = output.choices[delta.choice]
    choice.token_ids += delta.token_ids
    output.cached_tokens = delta.cached_tokens
    if delta.logprobs is not None and delta.top_logprobs is not None:
        if choice.logprobs is None or choice.top_logprobs is None:
            choice.logprobs, choice.top_logprobs = [], []
        choice.logprobs += delta.logprobs
        choice.top_logprobs += delta.top_logprobs
    if delta.prompt_logprobs is not None:
        output.prompt_logprobs = delta.prompt_logprobs
        output.prompt_top_logprobs = delta.prompt_top_logprobs
    if finish := delta.finish:
        reply = finish.reply
        choice.text, choice.reasoning = reply.text, reply.reasoning
        choice.tool_calls, choice.score = reply.tool_calls, finish.score
        choice.finish_reason, choice.stop_reason = finish.reason, finish.matched
        output.preemptions, output.probabilities = finish.preemptions, finish.probabilities
        return
    for event in delta.events:
        if isinstance(event, TextDelta):
            choice.text += event.text
        elif isinstance(event, ReasoningDelta):
            choice.reasoning += event.text
