"""The flags and variables of the commands that listen. It is quick to import."""

import os
from dataclasses import replace
from typing import Annotated, TypeVar

from cyclopts import Group, Parameter

from warmturn.errors import ConfigError
from warmturn.server.listener import DEFAULT_PORT
from warmturn.server.options import KEY_VARIABLE, HttpOptions, ServerOptions

ServerFlags = Annotated[ServerOptions, Parameter(name="*", group=Group("Server options"))]
DEFAULT_SERVER = ServerOptions()

_Options = TypeVar("_Options", bound=HttpOptions)


def with_environment(options: _Options) -> _Options:
    port = environment_port() if options.port is None else options.port
    return replace(options, port=port, api_key=options.api_key or _environment_keys())


def environment_port() -> int:
    port = os.environ.get("PORT") or str(DEFAULT_PORT)
    if not (port.isascii() and port.isdigit() and len(port) <= 5):
        raise ConfigError(f"$PORT must be a port number, but is {port!r}. Fix it, or use --port.")
    return int(port)


def _environment_keys() -> tuple[str, ...]:
    if KEY_VARIABLE in os.environ and not os.environ[KEY_VARIABLE].strip():
        raise ConfigError(f"${KEY_VARIABLE} is empty. Give it a key, or unset it to need none.")
    return (os.environ[KEY_VARIABLE],) if KEY_VARIABLE in os.environ else ()
