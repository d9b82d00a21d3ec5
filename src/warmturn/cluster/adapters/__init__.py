"""One adapter for each kind of worker. The router knows no engine's own routes."""

from warmturn.cluster.adapters.base import Adapter, model_cards
from warmturn.cluster.adapters.link import Link, NotReady
from warmturn.cluster.adapters.llama import Llama
from warmturn.cluster.adapters.own import Warmturn
from warmturn.cluster.adapters.sglang import Sglang
from warmturn.cluster.adapters.vllm import Vllm

__all__ = ["Adapter", "Link", "identify"]


async def identify(link: Link) -> Adapter:
    """Asks a worker what it is and can do. Any other server of OpenAI's API is a plain one."""
    cards = await model_cards(link)
    info = await link.ask("/server_info") or await link.ask("/get_server_info")
    for kind in (Warmturn, Sglang, Vllm, Llama):
        if adapter := await kind.recognise(link, cards, info):
            return adapter
    if not cards:
        raise NotReady("it lists no model at /v1/models")
    return Adapter(link, cards)
