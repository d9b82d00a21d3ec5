"""What the commands that work on traces and runs have in common."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Group, Parameter
from rich.console import Console
from rich.table import Table
from rich.text import Text

from warmturn.cli.shared import stderr
from warmturn.errors import InputError
from warmturn.workload.readers import ReadOptions, read_trace
from warmturn.workload.trace import Trace

ReadFlags = Annotated[ReadOptions, Parameter(name="*", group=Group("Reading the trace"))]
DEFAULT_READING = ReadOptions()
JsonFlag = Annotated[bool, Parameter(name="--json", negative=())]


def load_trace(path: Path, options: ReadOptions) -> Trace:
    with stderr.status(Text(f"Reading {path.name}")):
        trace = read_trace(path, options)
    for note in trace.notes:
        warn(note)
    return trace


def warn(message: str) -> None:
    stderr.print(f"warning: {message}", style="yellow")


def check_output(output: Path, inputs: Iterable[Path]) -> None:
    """Refuses, before any work, a file that cannot be written or that is being read."""
    if output.is_dir() or not output.parent.is_dir():
        problem = "is a folder" if output.is_dir() else "is in a folder that does not exist"
        raise InputError(f"--output {output} {problem}. Name a file in an existing folder.")
    if not os.access(output if output.exists() else output.parent, os.W_OK):
        raise InputError(f"--output {output} is not writable. Name another file.")
    for path in inputs:
        if output.exists() and path.exists():
            holds_it = path.is_dir() and path.samefile(output.parent)
            if holds_it or output.samefile(path):
                raise InputError(f"--output {output} would overwrite the input. Name another file.")


@contextmanager
def replacing(output: Path) -> Iterator[Path]:
    """Yields a path to write, so that `output` is never left half written."""
    if output.exists() and not output.is_file():
        yield output
        return
    real = output.resolve()
    draft = real.with_name(f".{os.getpid()}{output.suffix}")
    try:
        yield draft
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)


def print_json(value: object) -> None:
    print(json.dumps(msgspec.to_builtins(value)))


def print_table(columns: Sequence[str], rows: Mapping[str, Sequence[str]]) -> None:
    """Never cuts a figure to fit the terminal."""
    table = Table(box=None, pad_edge=False, show_header=any(columns))
    table.add_column()
    for column in columns:
        table.add_column(Text(column), justify="right")
    for label, cells in rows.items():
        table.add_row(*map(Text, [label, *cells]))
    Console(highlight=False, width=10_000).print(table)
