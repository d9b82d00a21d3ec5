"""Where warmturn keeps a user's files."""

import os
from pathlib import Path


def cache_home() -> Path:
    """The folder of warmturn's own that holds only what can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "warmturn")


def state_home() -> Path:
    """Where logs go when stderr is not theirs."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "warmturn")
