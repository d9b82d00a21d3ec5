"""How a router process is set up. How it places turns is in `RoutingSettings`."""

import math
from dataclasses import dataclass, field, fields
from pathlib import Path

from warmturn.errors import ConfigError
from warmturn.server.options import ServerOptions


@dataclass(frozen=True, kw_only=True)
class RouterOptions:
    """How the router listens, and how it watches its workers.

    Parameters
    ----------
    host
        The address to listen on.
    port
        The port to listen on; 0 takes a free one. By default $PORT, or else 8000.
    api_key
        A key that clients must send. Repeat it for several, which then share nothing.
        By default $WARMTURN_API_KEY.
    worker_api_key
        The key to send to workers. By default each client's own is passed on, and the router's
        own calls use its first --api-key.
    enable_admin
        Turn on the routes that add, drain and remove workers, flush caches and load adapters.
    allowed_origin
        A web origin, such as https://app.example, whose pages may call the router.
    allowed_host
        A Host header to accept besides the loopback names, as behind a proxy.
    max_body_mb
        The largest request body, in MiB.
    max_worker_requests
        The most requests in flight on one worker. With every worker full, further ones get 429.
    max_attempts
        The most workers that may fail on one request.
    max_sessions
        The most sessions opened with /open_session.
    session_timeout
        Idle seconds after which such a session closes, unless it has its own timeout.
    max_stored_responses
        The most responses kept for previous_response_id. The least recently used goes first.
    health_interval
        Seconds between health checks and load reports of each worker.
    health_timeout
        Seconds without an answer after which a worker's requests move to others.
    sync_interval
        Seconds between asking each worker what it holds, and between DNS look-ups.
    startup_wait
        Seconds that /health waits for every worker. After them it needs only enough to serve.
    drain_timeout
        Seconds that open requests get to finish after SIGTERM.
    record_trace
        Write the traffic to this file as a trace: times, lengths and salted hashes, no text.
    """

    host: str = ServerOptions.host
    port: int | None = None
    api_key: tuple[str, ...] = field(default=(), repr=False)
    worker_api_key: str | None = field(default=None, repr=False)
    enable_admin: bool = False
    allowed_origin: tuple[str, ...] = ()
    allowed_host: tuple[str, ...] = ()
    max_body_mb: int = ServerOptions.max_body_mb
    max_worker_requests: int = 1024
    max_attempts: int = 4
    max_sessions: int = ServerOptions.max_sessions
    session_timeout: float = ServerOptions.session_timeout
    max_stored_responses: int = ServerOptions.max_stored_responses
    health_interval: float = 1.0
    health_timeout: float = 10.0
    sync_interval: float = 5.0
    startup_wait: float = 30.0
    drain_timeout: float = ServerOptions.drain_timeout
    record_trace: Path | None = None

    def __post_init__(self) -> None:
        self.server()
        for name, least in _MINIMUMS.items():
            if not least <= (value := getattr(self, name)) < math.inf:
                raise ConfigError(f"{name} must be {least} or more, but is {value}.", param=name)
        for key in (*self.api_key, *filter(None, [self.worker_api_key])):
            if not (key.isascii() and key.strip().isprintable()):
                raise ConfigError("An API key has characters that a header cannot carry.")

    def server(self) -> ServerOptions:
        """The options that it shares with a single server."""
        own = {field.name for field in fields(self)}
        shared = (field.name for field in fields(ServerOptions) if field.name in own)
        return ServerOptions(**{name: getattr(self, name) for name in shared})


_MINIMUMS = {
    "max_worker_requests": 1,
    "max_attempts": 1,
    "health_interval": 0.01,
    "health_timeout": 0.1,
    "sync_interval": 0.01,
    "startup_wait": 0,
}
