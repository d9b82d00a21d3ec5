"""How a server is set up, and the limits that are the same on every server."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from warmturn.errors import ConfigError
from warmturn.kv.orders import Role
from warmturn.kv.secret import cluster_secret

KEY_VARIABLE = "WARMTURN_API_KEY"
TICKET_HEADER = "x-warmturn-ticket"

MAX_NESTING = 64
MAX_PROMPTS = 256  # In one batch request.
MAX_TEXT_PER_TOKEN = 64  # Characters of prompt for each token of context,
MIN_TEXT_LIMIT = 2_000_000  # or this many if that is more.
MAX_TOP_LOGPROBS = 20
MAX_SCHEMA_BYTES = 256 * 1024
MAX_LABEL_LENGTH = 256  # Of a request id, session id, cache salt or adapter name.
MAX_STORED_BYTES = 256 * 1024**2
MAX_SESSION_TOKENS = 32_000_000  # In all sessions together.
MAX_SESSION_TURNS = 4096
KEEP_ALIVE_S = 10.0
STREAM_WRITES_PER_S = 125  # Of all streams together, before their tokens are sent in groups.
STALL_TIMEOUT_S = 120.0  # A client may take this long to send its body, or to read a piece.

Images = Literal["refuse", "placeholder"]


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """How a model is served.

    Parameters
    ----------
    host
        The address to listen on.
    port
        The port to listen on; 0 takes a free one. By default $PORT, or else 8000.
    role
        What a router should use this worker for. It can still do either part when told to.
    api_key
        A key that clients must send. Repeat it for several, which then share nothing.
        By default $WARMTURN_API_KEY.
    served_model_name
        The name clients call the model by. Repeat it for aliases.
    images
        What to do with an image, or another attachment that a text model cannot read.
    enable_admin
        Turn on the routes that flush the cache and load adapters from this machine's files.
    enable_sleep_mode
        Turn on /sleep and /wake_up, which give the model's memory back and take it again.
    explain_misses
        Keep recent prompts in memory, and say where a turn parted from the closest one.
    idle_warming
        While the engine is idle, compute each reply as the next turn will render it.
    allowed_origin
        A web origin, such as https://app.example, whose pages may call the server.
    allowed_host
        A Host header to accept besides the loopback names, as behind a proxy.
    max_body_mb
        The largest request body, in MiB.
    max_queue
        The most requests that wait beyond max_num_seqs. Further ones get 429.
    max_sessions
        The most open sessions.
    session_timeout
        Idle seconds after which a session closes, unless it was opened with its own timeout.
    max_stored_responses
        The most responses kept for previous_response_id. The least recently used goes first.
    drain_timeout
        Seconds that open requests get to finish after SIGTERM.
    kv_transfer_timeout
        Seconds of silence after which a peer's blocks are computed here instead.
    stream_interval
        The most seconds that a busy server holds a stream's tokens, to send several at once.
    incremental_streaming_output
        Stream only what is new from /generate, not the whole reply so far.
    record_trace
        Write the traffic to this file as a trace: times, lengths and salted hashes, no text.
    """

    host: str = "127.0.0.1"
    port: int | None = None
    role: Role = "both"
    api_key: tuple[str, ...] = field(default=(), repr=False)
    served_model_name: tuple[str, ...] = ()
    images: Images = "refuse"
    enable_admin: bool = False
    enable_sleep_mode: bool = False
    explain_misses: bool = False
    idle_warming: bool = True
    allowed_origin: tuple[str, ...] = ()
    allowed_host: tuple[str, ...] = ()
    max_body_mb: int = 32
    max_queue: int = 1024
    max_sessions: int = 4096
    session_timeout: float = 3600
    max_stored_responses: int = 1024
    drain_timeout: float = 30
    kv_transfer_timeout: float = 10
    stream_interval: float = 0.25
    incremental_streaming_output: bool = False
    record_trace: Path | None = None

    def __post_init__(self) -> None:
        for name, least in _MINIMUMS.items():
            if not getattr(self, name) >= least:
                raise ConfigError(
                    f"{_flag(name)} must be {least} or more, but is {getattr(self, name)}."
                )
        if self.port is not None and not 0 <= self.port <= 65535:
            raise ConfigError(f"The port must be from 0 to 65535, but is {self.port}.")
        for name in ("api_key", "served_model_name", "allowed_origin", "allowed_host"):
            if not all(value.strip() for value in getattr(self, name)):
                raise ConfigError(f"{_flag(name)} is empty. Give it a value or leave it out.")
        if not self.host:
            raise ConfigError("--host is empty. Use 0.0.0.0 to listen on every address.")

    def check_role(self, prefix_caching: bool) -> None:
        if self.role != "both":
            cluster_secret()
            if not prefix_caching:
                raise ConfigError(f"--role {self.role} needs the prefix cache. Leave it on.")


_MINIMUMS = {
    "max_body_mb": 1,
    "max_queue": 0,
    "max_sessions": 0,
    "session_timeout": 1,
    "max_stored_responses": 0,
    "drain_timeout": 0,
    "kv_transfer_timeout": 1,
    "stream_interval": 0,
}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
