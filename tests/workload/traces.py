"""Small traces for tests."""

from hypothesis import strategies as st

from tests.support import write_rows
from warmturn.workload.readers import ReadOptions, read_trace
from warmturn.workload.trace import TraceRequest


def read_rows(tmp_path, rows, **options):
    return read_trace(write_rows(tmp_path / "trace.jsonl", rows), ReadOptions(**options))


def chain(lengths, output=10, session="s", gap=0.0):
    """Rows of one session, with no hash ids."""
    return [
        {
            "timestamp_s": gap * index,
            "input_length": length,
            "output_length": output,
            "session_id": session,
        }
        for index, length in enumerate(lengths)
    ]


@st.composite
def hashed_traces(draw, block_size=4, sessions=("a", "b", "c", None), partial_ids=None):
    """Requests that grow, cut and fork one another's prefixes, with few distinct ids."""
    partial = draw(st.booleans()) if partial_ids is None else partial_ids
    requests = []
    for index in range(draw(st.integers(1, 14))):
        ids = list(draw(st.sampled_from(requests)).hash_ids) if requests else []
        ids = ids[: len(ids) - draw(st.sampled_from([0, 0, 0, 1, 2]))]
        ids += draw(st.lists(st.integers(0, 2), min_size=not ids, max_size=3))
        odd = draw(st.integers(0, block_size - 1))
        length = len(ids) * block_size + (-odd if partial else odd)
        request = TraceRequest(float(index), length, draw(st.integers(1, 6)))
        request.session_id, request.request_id = draw(st.sampled_from(sessions)), f"r{index}"
        request.hash_ids, request.block_size = ids, block_size
        requests.append(request)
    return requests


def common_prefix(first, second):
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
