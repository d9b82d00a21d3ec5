"""`warmturn replay` against servers that run a model."""

from pathlib import Path

import pytest

from warmturn import AsyncLLM
from warmturn.cli import main
from warmturn.server.options import ServerOptions
from warmturn.server.server import Server

AGENTS = Path(__file__).parents[2] / "benchmarks" / "data" / "agents.jsonl.gz"


@pytest.fixture
def url(start):
    with Server(ServerOptions(port=0)) as server:
        server.serve(start(kind=AsyncLLM, kv_cache_tokens=65536))
        yield server.url


@pytest.mark.parametrize("api", ["generate", "generate --sessions", "completions"])
def test_the_hit_rate_on_real_sessions_is_within_a_point_of_the_ideal(
    url, replay_at, tmp_path, api
):
    trace = str(tmp_path / "scaled.jsonl")
    cut = ["--sessions", "3", "--max-turns", "8", "--max-model-len", "2000"]
    assert main(["trace", "convert", str(AGENTS), *cut, "--output", trace]) == 0
    run = replay_at(url, trace, f"--no-pace --salt fixed --api {api}")
    ideal = run.summary["trace"]["ideal_cache_hit_rate"]
    assert run.summary["completed"] == len(run.rows) >= 24
    assert 0.7 < ideal == pytest.approx(run.summary["cache_hit_rate"], abs=0.01)
    assert all(row["prompt_tokens"] == row["input_length"] for row in run.rows)
