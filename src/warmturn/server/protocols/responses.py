"""OpenAI Responses: the routes, and the responses that later ones may continue."""

from collections import OrderedDict
from dataclasses import dataclass

from aiohttp import web
from msgspec.json import decode, encode

from warmturn.errors import ContextLengthError, InputError
from warmturn.server.errors import ApiError
from warmturn.server.exchange import Dialect, Exchange, Json, Route
from warmturn.server.options import MAX_STORED_BYTES, ServerOptions
from warmturn.server.protocols import openai
from warmturn.server.protocols.responses_input import ResponsesFields
from warmturn.server.protocols.responses_output import Envelope, ResponseWriter

DIALECT = Dialect(openai.error_body, {"max_new_tokens": "max_output_tokens", "prompt": "input"})


@dataclass(frozen=True)
class _Stored:
    """Kept as JSON, so that its size is known and no later request can change it."""

    history: bytes  # Every item that came before its output.
    response: bytes
    item_ids: frozenset[str]

    @property
    def size(self) -> int:
        return len(self.history) + len(self.response)


class Store:
    """In memory, and bounded by count and by size. The least recently used goes first."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._stored: OrderedDict[tuple[str, str], _Stored] = OrderedDict()
        self._size = 0

    def put(self, tenant: str, history: list[Json], response: Json) -> None:
        item_ids = frozenset(item["id"] for item in response["output"])
        stored = _Stored(encode(history), encode(response), item_ids)
        self._stored[tenant, response["id"]] = stored
        self._size += stored.size
        while len(self._stored) > self._limit or self._size > MAX_STORED_BYTES:
            self._size -= self._stored.popitem(last=False)[1].size

    def get(self, tenant: str, response_id: str, param: str | None = None) -> _Stored:
        if (tenant, response_id) not in self._stored:
            raise _gone(f"The response {response_id!r:.80}", param)
        self._stored.move_to_end((tenant, response_id))
        return self._stored[tenant, response_id]

    def delete(self, tenant: str, response_id: str) -> None:
        self._size -= self.get(tenant, response_id).size
        del self._stored[tenant, response_id]

    def conversation(self, tenant: str, response_id: str | None) -> list[Json]:
        if not response_id:
            return []
        stored = self.get(tenant, response_id, "previous_response_id")
        return [*decode(stored.history), *decode(stored.response)["output"]]

    def resolve(self, tenant: str, items: list[Json]) -> list[Json]:
        """The items, with each reference replaced by the earlier output that it names."""
        named = [str(item.get("id")) for item in items if _is_reference(item)]
        if not (wanted := set(named)):
            return items
        if len(wanted) < len(named):  # Or a small request could spell one of any size.
            raise InputError("input refers to one item twice. Remove one.", param="input")
        found: dict[str, Json] = {}
        for (owner, response_id), stored in list(self._stored.items()):
            if owner == tenant and wanted & stored.item_ids:
                output = decode(self.get(tenant, response_id).response)["output"]
                found |= {earlier["id"]: earlier for earlier in output}
        if missing := wanted - found.keys():
            raise _gone(f"The item {min(missing)!r:.80}", "input")
        return [found[str(item.get("id"))] if _is_reference(item) else item for item in items]


def _is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference"


def _gone(what: str, param: str | None) -> ApiError:
    message = (
        f"{what} was not found: it was not stored, has made way for newer ones, "
        "or is from before a restart. Send the whole conversation as input."
    )
    code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
    return ApiError(404, message, code, param)


class Responses:
    def __init__(self, options: ServerOptions) -> None:
        self._store = Store(options.max_stored_responses)

    async def create(self, exchange: Exchange) -> web.StreamResponse:
        fields, service = await exchange.read(ResponsesFields), exchange.service
        earlier, items = self._items(exchange, fields)
        try:
            request = fields.request(exchange, fields.chat(earlier, items, exchange.images))
            generations = await service.open([request])
        except ContextLengthError as error:
            if not fields.stream:
                raise
            # Codex compacts its history only when it is told in this way.
            envelope = Envelope(fields, fields.model or service.names[0], exchange.caller.stamps)
            events = envelope.start() + envelope.fail(ApiError.of(error))
            return exchange.content(events, "text/event-stream")

        def keep(response: Json) -> None:
            if fields.store is not False:
                self._store.put(exchange.caller.tenant, earlier + items, response)

        return await exchange.answer(ResponseWriter(generations, fields, service.text, keep))

    async def count_tokens(self, exchange: Exchange) -> web.Response:
        fields = await exchange.read(ResponsesFields)
        chat = fields.chat(*self._items(exchange, fields), exchange.images)
        count = len(await exchange.service.tokenize(chat, fields.model))
        return exchange.json({"object": "response.input_tokens", "input_tokens": count})

    async def retrieve(self, exchange: Exchange) -> web.Response:
        stored = self._store.get(exchange.caller.tenant, exchange.http.match_info["id"])
        return exchange.content(stored.response, "application/json")

    async def delete(self, exchange: Exchange) -> web.Response:
        response_id = exchange.http.match_info["id"]
        self._store.delete(exchange.caller.tenant, response_id)
        return exchange.json({"id": response_id, "object": "response", "deleted": True})

    def _items(self, exchange: Exchange, fields: ResponsesFields) -> tuple[list[Json], list[Json]]:
        tenant = exchange.caller.tenant
        earlier = self._store.conversation(tenant, fields.previous_response_id)
        return earlier, self._store.resolve(tenant, fields.items())


def routes(options: ServerOptions) -> list[Route]:
    responses = Responses(options)
    return [
        Route("POST", "/v1/responses", responses.create, DIALECT),
        Route("POST", "/v1/responses/input_tokens", responses.count_tokens, DIALECT),
        Route("GET", "/v1/responses/{id}", responses.retrieve, DIALECT),
        Route("DELETE", "/v1/responses/{id}", responses.delete, DIALECT),
    ]
