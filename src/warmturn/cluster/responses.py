"""Stored responses. The router keeps them, so that a conversation can change workers."""

from collections.abc import Callable
from contextlib import nullcontext, suppress

import msgspec
from aiohttp import web

from warmturn.cluster.adapters.link import BROKEN
from warmturn.cluster.adapters.readers import event_data
from warmturn.cluster.call import Call
from warmturn.cluster.fleet import Fleet
from warmturn.cluster.forward import broadcast
from warmturn.cluster.loose_json import Json, loads, part
from warmturn.cluster.member import Member
from warmturn.server.errors import ApiError
from warmturn.server.protocols.responses import Store

_UNSET = b'"previous_response_id":null'


class StoredResponses:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._store = Store(fleet.options.max_stored_responses)

    def expand(self, call: Call) -> Callable[[bytes], bytes] | None:
        """Puts the stored conversation into the request.

        Returns what gives the reply its previous_response_id back, or None if that is unknown.
        """
        tenant, previous = call.caller.tenant, call.text("previous_response_id")
        if (items := _items(call)) is None:
            return None if previous else bytes
        try:
            earlier = self._store.conversation(tenant, previous)
            whole = earlier + self._store.resolve(tenant, items)
        except ApiError:
            if tenant:  # The workers may not tell one key's responses from another's.
                raise
            return None
        if whole != items:
            call.set("input", whole)
            call.set("previous_response_id", None)
        echo = b'"previous_response_id":' + msgspec.json.encode(previous)
        return (lambda piece: piece.replace(_UNSET, echo)) if previous else bytes

    async def holder(self, call: Call) -> Member | None:
        """The worker that has a previous response which the router lacks, as after a restart."""
        previous = call.text("previous_response_id")
        if not previous.replace("_", "").replace("-", "").isalnum() or not previous.isascii():
            return None
        for member in self._fleet.serving:
            with suppress(*BROKEN):
                target = f"/v1/responses/{previous[:256]}"
                if (await member.link.call(target, headers=call.headers))[0] == 200:
                    return member
        return None

    def keep(self, call: Call, last: bytes) -> None:
        """`last` is the reply, or the end of its stream."""
        if call.get("store") is False or (items := _items(call)) is None:
            return
        final = event_data(last.rstrip().removesuffix(b"data: [DONE]").rstrip().split(b"\n\n")[-1])
        response = part(final, "response") if call.get("stream") else loads(last)
        with suppress(KeyError, TypeError):  # Another server's reply may lack ids.
            self._store.put(call.caller.tenant, items, response)

    async def stored(self, call: Call) -> web.Response:
        """GET and DELETE."""
        id, tenant, own = call.exchange.http.match_info["id"], call.caller.tenant, None
        with nullcontext() if tenant else suppress(ApiError):
            own = self._store.get(tenant, id).response
        if own is not None and call.method == "GET":
            return call.exchange.content(own, "application/json")
        if own is not None:
            self._store.delete(tenant, id)
        replies = [response for _, response in await broadcast(self._fleet, call)]
        if own is not None:
            return call.exchange.json({"id": id, "object": "response", "deleted": True})
        return min(replies, key=lambda response: response.status)


def _items(call: Call) -> list[Json] | None:
    """None for an input that a worker will refuse."""
    given = call.get("input")
    if isinstance(given, str):
        return [{"type": "message", "role": "user", "content": given}]
    given = [] if given is None else given
    return given if isinstance(given, list) and all(isinstance(x, dict) for x in given) else None
