"""The simulator's disk tier evicts as the live one does."""

from tests.sim.support import rows, run, toml, trace_of


def test_the_disk_keeps_a_conversation_that_returns_where_lru_drops_it():
    """One session comes back every ten seconds, ever further behind a crowd of single turns."""
    turns = [(10 * turn, 1000 + 50 * turn, 10, "regular") for turn in range(10)]
    crowd = [(10 * turn + 1 + n, 1000, 10) for turn in range(9) for n in range(2 + turn // 2)]
    trace = trace_of(*sorted(turns + crowd))

    def last_turn(eviction):
        disk = {"disk_cache_gb": 5600 * 131072 / 1e9, "disk_eviction": eviction}
        found = rows(run(toml({"kv_cache_tokens": 1600}, simulate=disk), trace)[0])
        return found[trace.requests[-1].request_id]

    assert last_turn("lru").cached_tokens == 0
    assert last_turn("returns").cached_tokens == last_turn("returns").tier_tokens == 1410
