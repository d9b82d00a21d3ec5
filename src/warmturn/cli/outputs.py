"""The files that commands write."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from warmturn.cli.console import stderr
from warmturn.errors import InputError


def check_output(output: Path, inputs: Iterable[Path], flag: str = "--output") -> None:
    """Refuses, before any work, a file that cannot be written or that is being read."""
    if output.is_dir() or not output.parent.is_dir():
        problem = "is a folder" if output.is_dir() else "is in a folder that does not exist"
        raise InputError(f"{flag} {output} {problem}. Name a file in an existing folder.")
    if not os.access(output if output.exists() else output.parent, os.W_OK):
        raise InputError(f"{flag} {output} is not writable. Name another file.")
    for path in inputs:
        if output.exists() and path.exists():
            holds_it = path.is_dir() and path.samefile(output.parent)
            if holds_it or output.samefile(path):
                raise InputError(f"{flag} {output} would overwrite the input. Name another file.")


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


def report_written(*paths: Path) -> None:
    stderr.print(f"Wrote {' and '.join(map(str, paths))}.")
