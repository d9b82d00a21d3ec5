"""One line of a run's file. What is unknown is null, never 0."""

from typing import Annotated

import msgspec

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**40)]


class Record(msgspec.Struct, kw_only=True):
    request_id: str | int
    session_id: str | int | None = None
    turn: _Count | None = None
    arrival_s: _Seconds  # When it was sent, from the start of the run.
    input_length: _Count
    output_length: _Count  # Tokens received. In an error row, those asked for.
    effective_input_length: _Count | None = None  # Tokens really sent.
    cached_tokens: _Count | None = None
    mechanism: str | None = None
    execution_mode: str | None = None
    prefill_worker: str | int | None = None
    decode_worker: str | int | None = None
    kv_transfer_blocks: _Count | None = None
    session_reused: bool | None = None
    session_reset: bool | None = None
    preemptions: _Count | None = None
    ttft_s: _Seconds | None = None
    tpot_s: _Seconds | None = None
    latency_s: _Seconds | None = None
    error: str | None = None
    prompt_tokens: _Count | None = None  # The whole prompt, as the server counted it.
    slot_wait_s: _Seconds | None = None  # Held by the concurrency limit, before `arrival_s`.
    driver_lag_s: _Seconds | None = None  # Any other delay between being due and `arrival_s`.

    @property
    def end_s(self) -> float:
        return self.arrival_s + (self.latency_s or 0)

    @property
    def whole_prompt(self) -> int:
        return self.prompt_tokens or self.input_length


def time_per_output_token(first_token_s: float, last_token_s: float, tokens: int) -> float | None:
    return (last_token_s - first_token_s) / (tokens - 1) if tokens > 1 else None
