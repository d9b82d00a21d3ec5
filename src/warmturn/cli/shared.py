"""What the commands that run a model have in common: engine flags and progress on stderr."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter
from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    TaskID,
    TimeRemainingColumn,
)

from warmturn.engine.observer import LoadObserver
from warmturn.engine.options import DEFAULT_MODEL, EngineOptions

if TYPE_CHECKING:
    from warmturn.api.stream import Stream
    from warmturn.engine.messages import Delta

__all__ = [
    "DEFAULT_ENGINE",
    "DEFAULT_MODEL",
    "EngineFlags",
    "first_delta",
    "loading",
    "progress_bars",
    "stderr",
]

EngineFlags = Annotated[
    EngineOptions, Parameter(name="*", group=Group("Engine options"), consume_multiple=True)
]
DEFAULT_ENGINE = EngineOptions()

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _LoadDisplay(LoadObserver):
    """Bars on a terminal; elsewhere, a line as each stage begins."""

    def __init__(self, bars: Progress) -> None:
        self._bars = bars
        self._tasks: dict[str, TaskID] = {}

    def note(self, message: str) -> None:
        stderr.print(message, style="dim")

    def download(self, done_bytes: int, total_bytes: int) -> None:
        self._show("Downloading", done_bytes, total_bytes)

    def hash(self, done_bytes: int, total_bytes: int) -> None:
        self._show("Hashing", done_bytes, total_bytes)

    def load(self, done_bytes: int, total_bytes: int) -> None:
        self._show("Loading", done_bytes, total_bytes)

    def _show(self, stage: str, done: int, total: int) -> None:
        if stage not in self._tasks:
            self._tasks[stage] = self._bars.add_task(stage)
            if not stderr.is_terminal:
                stderr.print(f"{stage} {total / 1e6:,.0f} MB of weights")
        self._bars.update(self._tasks[stage], completed=done, total=total)


@contextmanager
def loading(options: EngineOptions) -> Iterator[dict[str, Any]]:
    """Shows a model's start. Yields the keywords for `LLM` or `AsyncLLM`."""
    with progress_bars(DownloadColumn()) as bars:
        yield {**asdict(options), "observer": _LoadDisplay(bars)}


async def first_delta(stream: "Stream") -> "Delta":
    """Waits for it, showing how far the prompt has come if that takes more than a second."""
    with suppress(TimeoutError):
        return await asyncio.wait_for(anext(stream), 1)
    if not stderr.is_terminal:
        stderr.print(f"Reading a prompt of {stream.prompt_tokens:,} tokens")
    with progress_bars(MofNCompleteColumn()) as bars:
        task = bars.add_task("Reading the prompt", total=stream.prompt_tokens)
        while True:
            bars.update(task, completed=stream.computed_tokens)
            with suppress(TimeoutError):
                return await asyncio.wait_for(anext(stream), 0.2)


def progress_bars(amount: ProgressColumn) -> Progress:
    return Progress(
        *("{task.description}", BarColumn(), amount, TimeRemainingColumn()),
        console=stderr,
        transient=True,
        disable=not stderr.is_terminal,
        redirect_stdout=False,
    )
