"""kvcache-centric's estimating rule against its thresholds, in the simulator.

python benchmarks/routing_rule.py CONFIG.json TRACE --concurrency 4 16
"""

import argparse
from dataclasses import replace
from pathlib import Path

from warmturn.cli.trace_flags import DEFAULT_READING, load_trace
from warmturn.cluster.file import Cluster, Pool
from warmturn.results.summary import Slo
from warmturn.routing import RoutingSettings
from warmturn.sim.lengths import Lengths
from warmturn.sim.setup import prepare
from warmturn.sim.simulation import Simulation
from warmturn.workload.driver import Pacing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("trace", type=Path)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--hardware", default="h100_sxm")
    parser.add_argument("--prefill", type=int, default=2)
    parser.add_argument("--decode", type=int, default=2)
    parser.add_argument(
        "--harm-weight", type=float, nargs="+", default=[RoutingSettings.harm_weight]
    )
    arguments = parser.parse_args()
    trace = load_trace(arguments.trace, DEFAULT_READING)
    trace = replace(trace, requests=trace.requests[: arguments.requests])
    pools = tuple(
        Pool(role=role, count=getattr(arguments, role), hardware=arguments.hardware)
        for role in ("prefill", "decode")
    )
    rules = {"thresholds": {}}
    rules |= {
        f"estimate {w}": {"rule": "estimate", "harm_weight": w} for w in arguments.harm_weight
    }
    print(
        "| in flight | rule | TTFT p50, mean, p90 (ms) | TPOT mean, p99 (ms) | tokens/s | errors |"
    )
    for concurrency in arguments.concurrency:
        for name, rule in rules.items():
            routing = RoutingSettings(mechanism="kvcache-centric", **rule)
            cluster = Cluster(model=arguments.model, routing=routing, pools=pools)
            setup = prepare(cluster, Lengths.of(trace.requests))
            run = Simulation(setup, trace, Pacing(False, 1.0, concurrency)).run(
                None, Slo(None, None)
            )
            first = ", ".join(
                f"{1000 * s:,.0f}" for s in (run.ttft_s.p50, run.ttft_s.mean, run.ttft_s.p90)
            )
            later = ", ".join(f"{1000 * s:.1f}" for s in (run.tpot_s.mean, run.tpot_s.p99))
            print(
                f"| {concurrency} | {name} | {first} | {later} "
                f"| {run.output_tokens_per_s:,.0f} | {run.errors} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
