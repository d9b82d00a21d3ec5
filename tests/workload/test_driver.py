import heapq
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.workload.traces import chain, hashed_traces, read_rows
from warmturn.workload.driver import Driver, Pacing
from warmturn.workload.trace import previous_turns


def drive(requests, pacing, service=lambda index: 1.0):
    """On a virtual clock. Gives each request's dispatch, start and end."""
    driver, now, ends, log = Driver(requests, pacing), 0.0, [], {}
    while not driver.done:
        for dispatch in driver.poll(now):
            assert dispatch.request not in log
            log[dispatch.request] = dispatch, now, now + service(dispatch.request)
            heapq.heappush(ends, (log[dispatch.request][2], dispatch.request))
        if ends and (driver.next_due is None or ends[0][0] <= driver.next_due):
            now, index = heapq.heappop(ends)
            driver.finish(index, now)
        else:
            now = driver.next_due
    return [log[index] for index in range(len(requests))]


def starts(log):
    return [start for _, start, _ in log]


def test_timestamps_and_think_time_both_hold_a_turn_back(tmp_path):
    rows = chain([10, 30, 50], gap=10)
    rows[2]["think_time_s"] = 20
    requests = read_rows(tmp_path, rows).requests
    assert starts(drive(requests, Pacing())) == [0, 10, 31]
    assert starts(drive(requests, Pacing(time_scale=2))) == [0, 5, 16]
    assert starts(drive(requests, Pacing(paced=False))) == [0, 1, 2]


def test_only_flat_out_runs_are_capped_by_default(tmp_path):
    requests = read_rows(tmp_path, chain([10] * 40, session=None)).requests
    assert starts(drive(requests, Pacing())) == [0] * 40
    log = drive(requests, Pacing(paced=False))
    assert starts(log) == [dispatch.slot_wait for dispatch, *_ in log] == [0] * 32 + [1] * 8


def test_a_late_poll_is_not_a_wait_for_a_slot(tmp_path):
    requests = read_rows(tmp_path, chain([10, 10], session=None)).requests
    driver = Driver(requests, Pacing(concurrency_limit=1))
    assert driver.poll(5)[0].slot_wait == 0
    driver.finish(0, 7)
    assert driver.poll(9)[0].slot_wait == 7


def test_a_parent_waits_for_its_sub_agent_unless_that_was_cut(tmp_path):
    rows = chain([10, 30], session="parent") + chain([10, 30], session="child")
    rows[1]["after"], rows[3]["request_id"] = ["last"], "last"
    requests = read_rows(tmp_path, rows).requests
    assert starts(drive(requests, Pacing())) == [0, 2, 0, 1]
    assert starts(drive(requests[:3], Pacing())) == [0, 1, 0]


@pytest.mark.parametrize(("think", "start"), [(1.5, 3), (5, 6)])
def test_sub_agents_work_during_their_parents_think_time(tmp_path, think, start):
    rows = chain([10, 30], session="parent") + chain([10, 30, 50], session="child")
    rows[1] |= {"after": ["last"], "think_time_s": think}
    rows[4]["request_id"] = "last"
    assert starts(drive(read_rows(tmp_path, rows).requests, Pacing()))[1] == start


@settings(derandomize=True, deadline=None, max_examples=100)
@given(hashed_traces(), st.booleans(), st.integers(1, 3), st.integers(0, 99))
def test_order_and_limit_always_hold(requests, paced, limit, seed):
    rng = random.Random(seed)
    log = drive(requests, Pacing(paced, 1, limit), lambda _: rng.uniform(0.1, 5))
    for (dispatch, start, _), before in zip(log, previous_turns(requests), strict=True):
        assert before < 0 or start >= log[before][2]
        assert start >= requests[dispatch.request].timestamp_s * paced
        assert sum(began <= start < ended for _, began, ended in log) <= limit
        assert abs(start - dispatch.due - dispatch.slot_wait) < 1e-9
