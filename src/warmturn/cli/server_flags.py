"""What the commands that start a server have in common. It is quick to import."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Group, Parameter

from warmturn.errors import ConfigError
from warmturn.server.listener import DEFAULT_PORT
from warmturn.server.options import KEY_VARIABLE, ServerOptions

LogLevel = Literal["info", "warning", "error"]
ServerFlags = Annotated[ServerOptions, Parameter(name="*", group=Group("Server options"))]
DEFAULT_SERVER = ServerOptions()


def with_environment(options: ServerOptions) -> ServerOptions:
    port = environment_port() if options.port is None else options.port
    return replace(options, port=port, api_key=options.api_key or environment_keys())


def environment_port() -> int:
    port = os.environ.get("PORT") or str(DEFAULT_PORT)
    if not (port.isascii() and port.isdigit() and len(port) <= 5):
        raise ConfigError(f"$PORT must be a port number, but is {port!r}. Fix it, or use --port.")
    return int(port)


def environment_keys() -> tuple[str, ...]:
    if KEY_VARIABLE in os.environ and not os.environ[KEY_VARIABLE].strip():
        raise ConfigError(f"${KEY_VARIABLE} is empty. Give it a key, or unset it to need none.")
    return (os.environ[KEY_VARIABLE],) if KEY_VARIABLE in os.environ else ()


def state_folder() -> Path:
    """Where logs go when stderr is not theirs."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "warmturn")


def raise_file_limit() -> None:
    """Each connection is a file, and the usual limit of 1,024 is below a full queue."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(65_536, hard)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
