"""Where warmturn keeps a user's files."""

import os
from pathlib import Path


def cache_home() -> Path:
    """The folder of warmturn's own that holds only what can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "warmturn")


def state_home() -> Path:
    """Where logs go when stderr is not theirs."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "warmturn")


def beside(output: Path, suffix: str) -> Path | None:
    """Where a file that goes with an output lies. A pipe or a device has no such place."""
    if output.parent == Path("/dev") or (output.exists() and not output.is_file()):
        return None
    return Path(f"{output}{suffix}")
