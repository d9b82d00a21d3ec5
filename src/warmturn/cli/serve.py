"""`warmturn serve`: a model behind OpenAI's, Anthropic's and SGLang's APIs."""

import json
import os
import shlex
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Literal

from cyclopts import Group, Parameter

from warmturn.api.async_llm import AsyncLLM
from warmturn.cli.shared import DEFAULT_ENGINE, DEFAULT_MODEL, EngineFlags, loading, stderr
from warmturn.errors import ConfigError
from warmturn.kv.secret import cluster_secret
from warmturn.server.logs import log_to
from warmturn.server.options import KEY_VARIABLE, ServerOptions
from warmturn.server.server import DEFAULT_PORT, Server
from warmturn.server.service import Service

ServerFlags = Annotated[ServerOptions, Parameter(name="*", group=Group("Server options"))]
DEFAULT_SERVER = ServerOptions()


class _Terminated(BaseException):
    """SIGTERM, raised in the main thread as Ctrl-C is."""


def serve(
    model: str = DEFAULT_MODEL,
    *,
    chat_template: str | None = None,
    log_level: Literal["info", "warning", "error"] = "info",
    options: ServerFlags = DEFAULT_SERVER,
    engine: EngineFlags = DEFAULT_ENGINE,
) -> None:
    """Serve a model over HTTP. It is ready when GET /health answers 200.

    Parameters
    ----------
    model
        A hub name, a folder or a GGUF file.
    chat_template
        Replaces the model's: a Jinja file, or the name of another of its own.
    log_level
        info logs each request; warning only those that are refused.
    """
    if options.role != "both":
        cluster_secret()
        if not engine.enable_prefix_caching:
            raise ConfigError(f"--role {options.role} needs the prefix cache. Leave it on.")
    options = replace(
        options,
        port=environment_port() if options.port is None else options.port,
        api_key=options.api_key or environment_keys(),
    )
    log_to(sys.stderr, log_level)
    raise_file_limit()
    with Server(options) as server:
        signal.signal(signal.SIGTERM, _terminate)
        try:
            with loading(engine) as keywords:
                llm = AsyncLLM(model, chat_template=chat_template, **keywords)
            _announce(server, server.serve(llm), brief=log_level != "info")
            while True:
                time.sleep(0.5)  # A signal that another thread takes would not end a pause.
        except _Terminated:
            if server.service is None:
                server.close()
                os._exit(0)  # An orderly exit would wait for the download.
            server.drain()
    llm.close()


def environment_port() -> int:
    port = os.environ.get("PORT") or str(DEFAULT_PORT)
    if not (port.isascii() and port.isdigit() and len(port) <= 5):
        raise ConfigError(f"$PORT must be a port number, but is {port!r}. Fix it, or use --port.")
    return int(port)


def environment_keys() -> tuple[str, ...]:
    if KEY_VARIABLE in os.environ and not os.environ[KEY_VARIABLE].strip():
        raise ConfigError(f"${KEY_VARIABLE} is empty. Give it a key, or unset it to need none.")
    return (os.environ[KEY_VARIABLE],) if KEY_VARIABLE in os.environ else ()


def _terminate(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A second one does not wait.
    raise _Terminated


def raise_file_limit() -> None:
    """Each connection is a file, and the usual limit of 1,024 is below a full queue."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(65_536, hard)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _announce(server: Server, service: Service, brief: bool) -> None:
    body: dict[str, object] = {"max_tokens": 64}
    if service.text.has_template:
        route, body = "chat/completions", {"messages": [{"role": "user", "content": "Hi!"}], **body}
    else:
        route, body = "completions", {"prompt": "Once upon a time", **body}
    key = f' -H "Authorization: Bearer ${KEY_VARIABLE}"' if server.options.api_key else ""
    example = (
        " Open that address to chat, or try:\n\n"
        f"  curl {server.url}/v1/{route} -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(json.dumps(body))}\n"
    )
    stderr.print(
        f"Serving {service.names[0]} at {server.url}, with a context of "
        f"{service.llm.max_model_len:,} tokens.{'' if brief else example}"
    )
    if not server.on_loopback and not server.options.api_key:
        stderr.print("Anyone who can reach this port can use the server. Set --api-key.")
