"""The published traces, against the totals that come with them."""

from pathlib import Path

import pytest

from warmturn.workload.readers import read_trace
from warmturn.workload.scaling import factor_to_fit, scale
from warmturn.workload.sharing import Sharing
from warmturn.workload.stats import measure
from warmturn.workload.trace import write_trace

TRACES = Path(__file__).parents[3] / "shared" / "traces"

pytestmark = pytest.mark.skipif(not TRACES.is_dir(), reason="the public traces are not here")

TOTALS = {
    "mooncake/conversation_trace.jsonl.gz": (12031, None, 144793823, 4122048, 3536.999, 126195),
    "mooncake/conversation_first500.jsonl": (500, None, 7124855, 180942, 165, 121298),
    "weka/sessions": (4204, 71, 482165216, 1698524, 440383.797, 838246),
    "weka/trace_0002.json": (33, 1, 1508817, 18463, 2074, 69787),
    "ragpulse/0_trace.jsonl.gz": (7106, 3990, 20917099, 2012676, 604603, 7712),
    "ragpulse/trace_first400.jsonl": (400, 227, 1198153, 97367, 16880, 4748),
    "azure/AzureLLMInferenceTrace_conv.csv.gz": (19366, None, 22361870, 4088665, 3501.722, 14050),
    "azure/conv_first2000.csv": (2000, None, 2209565, 529807, 424.259, 7930),
    "made-up/bailian_made_up.jsonl": (12, 5, 2299, 337, 44.205, 447),
    "made-up/burstgpt_made_up.csv": (12, 3, 3228, 1183, 125, 640),
}
SMALL = [name for name in TOTALS if not name.endswith(("gz", "sessions"))]


@pytest.mark.parametrize("name", TOTALS)
def test_totals(name):
    trace = read_trace(TRACES / name)
    s = measure(trace)
    found = (s.requests, s.sessions, s.input_tokens, s.output_tokens, round(s.duration_s, 3))
    assert (*found, s.input_length.max) == TOTALS[name]
    assert s.format in name
    assert not trace.notes
    if s.format == "mooncake":
        hits = {12031: 54_098_411, 500: 1_167_589}[s.requests]
        assert s.ideal_cache_hit_rate == hits / s.input_tokens
    if name == "weka/sessions":
        main = [request for request in trace.requests if request.parent_session_id is None]
        assert (len(main), s.sub_agent_sessions) == (4083, 11)
        assert sum(request.input_length for request in main) == 476_274_134
        assert max(request.timestamp_s for request in main) == 297_115


@pytest.mark.parametrize("name", SMALL)
def test_conversion_loses_nothing(name, tmp_path):
    trace = read_trace(TRACES / name)
    write_trace(trace.requests, tmp_path / "copy.jsonl.gz")
    copy = read_trace(tmp_path / "copy.jsonl.gz")
    assert (copy.format, copy.requests) == ("warmturn", trace.requests)


@pytest.mark.parametrize("context", [700, 2048])
@pytest.mark.parametrize("name", [name for name in SMALL if name.endswith(("json", "jsonl"))])
def test_scaling_to_fit_keeps_the_hit_rate(name, context):
    requests = read_trace(TRACES / name).requests
    scaled = scale(requests, factor_to_fit(requests, context))
    assert max(request.input_length + request.output_length for request in scaled) <= context
    ideal = Sharing.of(requests).ideal_hit_rate
    assert Sharing.of(scaled).ideal_hit_rate == pytest.approx(ideal, abs=0.005)
