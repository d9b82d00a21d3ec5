"""How long each way to run a turn takes to its first token, and what it does to running replies."""

from typing import NamedTuple

from warmturn.routing.state import Case
from warmturn.routing.workers import Worker

_PEERS = 4


class Start(NamedTuple):
    """How a worker comes by a prompt's KV."""

    cached: int
    pull_from: Worker | None
    pull_s: float
    compute_s: float


def start(case: Case, worker: Worker) -> Start:
    """From its own cache, or from the peer that holds most if fetching beats computing."""
    speed, length, held = worker.speed, case.turn.input_tokens, case.held(worker)
    own = Start(held, None, 0.0, speed.work(held, length) / speed.prefill_tokens_per_s)
    settings = case.state.settings
    if not settings.pulls or worker.pull_group is None or length - held < settings.pull_min_tokens:
        return own
    peers = [
        peer
        for peer in case.holders(_PEERS)
        if peer.up and peer.pull_group == worker.pull_group and peer not in case.turn.avoid
    ]
    peer = max(peers, key=case.held, default=worker)
    if (gain := case.held(peer) - held) < max(1, settings.pull_min_tokens):
        return own
    pull_s = speed.transfer_s(gain)
    compute_s = speed.work(held + gain, length) / speed.prefill_tokens_per_s
    worthwhile = settings.pull or pull_s + compute_s < own.compute_s
    return Start(held + gain, peer, pull_s, compute_s) if worthwhile else own


def delay(case: Case, decode: Worker, prefill: Worker | None) -> float:
    """Queue + transfer + compute, plus the weighted seconds that others lose to this prompt."""
    worker = prefill or decode
    way = start(case, worker)
    queue_s = worker.backlog(case.now) / worker.speed.prefill_tokens_per_s
    harm_s = case.state.settings.harm_weight * worker.decodes * way.compute_s
    seconds = queue_s + way.pull_s + way.compute_s
    if prefill is not None:
        speed = decode.speed
        moving_s = speed.transfer_s(case.turn.input_tokens - case.held(decode))
        # Blocks move while later ones are computed. Both ends then run one more step.
        seconds += max(moving_s - way.compute_s, 0) + 2 * speed.transfer_latency_s
    return seconds + harm_s
