"""One timed request."""

import asyncio
import json
import time
from dataclasses import dataclass, field
from types import SimpleNamespace

import aiohttp

from warmturn.cluster.report import ROUTE_COMMENT, ROUTE_HEADER, Routed, read_routed
from warmturn.replay.apis import Answer, Api, RequestFailed, error_text
from warmturn.replay.options import ReplayOptions
from warmturn.replay.sse import MAX_EVENT_BYTES, EventSplitter, EventTooLong

clock = time.monotonic


@dataclass(slots=True)
class Exchange:
    """Filled in as the reply arrives, so that a failed request still has its times."""

    sent: float = field(default_factory=clock)
    connected: bool = False
    heard: float = 0.0
    first_token: float | None = None
    last_token: float | None = None
    ended: float | None = None
    answer: Answer = field(default_factory=Answer)
    routed: Routed | None = None  # What warmturn's router says of it.


def connect(api_key: str | None) -> aiohttp.ClientSession:
    """Each request gets a new connection, as a server may close an idle one just as it is reused.

    The clock starts once the connection is open.
    """

    async def on_send(_: object, context: SimpleNamespace, __: object) -> None:
        if (exchange := context.trace_request_ctx) and not exchange.connected:
            exchange.sent, exchange.connected = clock(), True

    tracing = aiohttp.TraceConfig()
    tracing.on_request_chunk_sent.append(on_send)
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(),
        headers=headers | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
        cookie_jar=aiohttp.DummyCookieJar(),
        trace_configs=[tracing],
    )


async def perform(
    http: aiohttp.ClientSession,
    url: str,
    api: Api,
    body: bytes,
    headers: dict[str, str],
    length: int,
    options: ReplayOptions,
    exchange: Exchange,
) -> None:
    """Raises RequestFailed unless a whole answer came."""
    # A server may hold its headers back until the first token: that silence is idleness too.
    silent = options.stream and options.stream_idle_timeout < options.request_timeout
    deadline = asyncio.get_running_loop().time() + options.request_timeout
    first_limit = options.stream_idle_timeout if silent else options.request_timeout
    try:
        async with (
            asyncio.timeout(first_limit) as timeout,
            http.post(
                url + api.path,
                data=aiohttp.BytesPayload(body, content_type="application/json"),
                headers=headers,
                allow_redirects=False,
                trace_request_ctx=exchange,
            ) as response,
        ):
            silent = False
            timeout.reschedule(deadline)
            exchange.routed = read_routed(response.headers.get(ROUTE_HEADER, ""))
            if response.status != 200:
                raise RequestFailed(await refusal(response))
            if options.stream and response.content_type != "application/json":
                closed = await _read_stream(response, api, exchange, options.stream_idle_timeout)
            else:
                api.read(await read_body(response), exchange.answer)
                closed = True
            exchange.ended = clock()
    except TimeoutError:
        if silent:
            raise RequestFailed(f"the stream was idle for {first_limit:g} s") from None
        raise RequestFailed(f"timed out after {options.request_timeout:g} s") from None
    except aiohttp.ClientPayloadError:
        raise RequestFailed("the stream ended early: the connection broke") from None
    except (aiohttp.ClientError, OSError, EventTooLong) as error:
        raise RequestFailed(f"{type(error).__name__}: {error_text(error)}") from None
    _check_whole(exchange.answer, length, closed, options.stream)


def _check_whole(answer: Answer, length: int, closed: bool, streamed: bool) -> None:
    if answer.finish in ("abort", "error"):
        raise RequestFailed(f"the server ended the request with finish reason {answer.finish}")
    if not answer.chunks and (streamed or not answer.output_tokens):
        raise RequestFailed("the reply held no token")
    if answer.finish is None and not (closed and answer.count(length) >= length):
        raise RequestFailed("the stream ended early, with no finish reason")


async def _read_stream(
    response: aiohttp.ClientResponse, api: Api, exchange: Exchange, idle_timeout: float
) -> bool:
    """Returns whether the stream was closed with [DONE]."""
    loop, content = asyncio.get_running_loop(), response.content
    timer: asyncio.TimerHandle

    def watch() -> None:
        # One timer per timeout, not one per chunk: this path runs 50,000 times a second.
        nonlocal timer
        if (left := exchange.heard + idle_timeout - clock()) > 0:
            timer = loop.call_later(left, watch)
        else:
            content.set_exception(RequestFailed(f"the stream was idle for {idle_timeout:g} s"))

    exchange.heard = clock()
    timer = loop.call_later(idle_timeout, watch)
    splitter, answer, read = EventSplitter(), exchange.answer, api.read
    try:
        while True:
            data = await content.readany()
            exchange.heard = now = clock()
            for event in splitter.feed(data) if data else splitter.end():
                if event == b"[DONE]":
                    return True
                if event and read(event, answer):
                    exchange.last_token = now
                    if exchange.first_token is None:
                        exchange.first_token = now
            if not data:
                return False
    finally:
        timer.cancel()
        exchange.routed = (
            read_routed(splitter.comment.removeprefix(ROUTE_COMMENT)) or exchange.routed
        )


async def read_body(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    async for data in response.content.iter_any():
        body += data
        if len(body) > MAX_EVENT_BYTES:
            raise RequestFailed(f"the reply is over {MAX_EVENT_BYTES >> 20} MiB")
    return bytes(body)


async def refusal(response: aiohttp.ClientResponse) -> str:
    text = (await read_body(response)).decode(errors="replace")
    try:
        message = error_text(json.loads(text))
    except (ValueError, RecursionError):
        message = error_text(text)
    return f"HTTP {response.status}: {message or error_text(response.reason)}"
