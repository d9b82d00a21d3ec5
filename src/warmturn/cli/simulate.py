"""`warmturn simulate`: run a workload on a cluster that does not exist yet."""

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

from rich.progress import MofNCompleteColumn

from warmturn.cli.runs import (
    DEFAULT_READING,
    JsonFlag,
    ReadFlags,
    check_output,
    load_trace,
    print_json,
    print_table,
    replacing,
    warn,
)
from warmturn.cli.shared import progress_bars, stderr
from warmturn.cluster.file import read_cluster
from warmturn.errors import InputError
from warmturn.results.files import RunWriter, summary_path
from warmturn.results.summary import Slo
from warmturn.results.table import comparison, percent, seconds
from warmturn.sim.loads import ROUNDS, ClosedLoop
from warmturn.sim.metrics import SimulatedRecord, SimulatedSummary
from warmturn.sim.perfetto import write_perfetto
from warmturn.sim.setup import Lengths, prepare
from warmturn.sim.simulation import Simulation, Stalled
from warmturn.workload.driver import Pacing
from warmturn.workload.trace import Trace

MAX_LISTED = 10


def simulate(
    cluster: Path,
    *,
    trace: Path | None = None,
    input_len: int | None = None,
    output_len: int | None = None,
    concurrency: int | None = None,
    requests: int | None = None,
    length_ratio: float | None = None,
    time_scale: float = 1.0,
    output: Path = Path("run.jsonl"),
    time_limit: float | None = None,
    slo_ttft: float | None = None,
    slo_tpot: float | None = None,
    perfetto: Path | None = None,
    skip_steps: bool = True,
    seed: int = 0,
    json: JsonFlag = False,
    reading: ReadFlags = DEFAULT_READING,
) -> int:
    """Run a trace or a benchmark on a simulated cluster. It needs no GPU and no weights.

    Parameters
    ----------
    cluster
        A cluster file. Each pool names its hardware, or a profile.
    trace
        A trace, a folder of WEKA sessions, or `example`. It runs at its own pace.
    input_len
        Without a trace: the tokens of each prompt.
    output_len
        Without a trace: the tokens of each reply.
    concurrency
        Keep this many requests in flight. A trace then runs flat out.
    requests
        How many to send. By default all of a trace, or ten times the concurrency.
    length_ratio
        Draw each length uniformly between this and 1 times the nominal one.
    time_scale
        Speed of the trace's clock: 2 runs twice as fast.
    output
        Gets one line per request. The summary goes beside it.
    time_limit
        Stop after this many simulated seconds, and list the unfinished requests.
    slo_ttft
        Goodput counts requests whose first token came within this many seconds.
    slo_tpot
        Goodput counts requests that took at most this many seconds per output token.
    perfetto
        Also write every step and request to this file, for ui.perfetto.dev.
    skip_steps
        Cross runs of unchanged decode steps at once. The results are the same.
    seed
        Seeds the lengths, and which guesses are accepted.
    json
        Print the summary as one JSON object.
    """
    _check_positive(
        concurrency=concurrency, requests=requests, time_scale=time_scale, time_limit=time_limit
    )
    _check_positive(slo_ttft=slo_ttft, slo_tpot=slo_tpot)
    if time_scale != 1 and (concurrency or not trace):
        raise InputError("--time-scale has no effect on a run that is flat out. Leave it out.")
    described = read_cluster(cluster)
    inputs = [cluster, Path(described.model), *([trace] if trace else [])]
    inputs += [Path(pool.profile) for pool in described.pools if pool.profile]
    for path in (output, summary_path(output), *([perfetto] if perfetto else [])):
        check_output(path, [each for each in inputs if each.is_file() or each is trace])
    if perfetto and perfetto.resolve() in (output.resolve(), summary_path(output).resolve()):
        raise InputError("--perfetto and --output name the same file. Change one.")
    if trace is not None:
        if (input_len, output_len, length_ratio) != (None, None, None):
            raise InputError("A trace has its own lengths. Leave out --trace, or the length flags.")
        whole = load_trace(trace, reading)
        load = replace(whole, requests=whole.requests[:requests])
        pacing = Pacing(concurrency is None, time_scale, concurrency)
    elif input_len is None or output_len is None or concurrency is None:
        raise InputError("Give --trace FILE, or --input-len, --output-len and --concurrency.")
    else:
        ratio = 1.0 if length_ratio is None else length_ratio
        count = requests or ROUNDS * concurrency
        loop = ClosedLoop(input_len, output_len, concurrency, count, ratio, seed)
        load, pacing = loop.trace(), loop.pacing
    setup = prepare(described, Lengths.of(load.requests), seed=seed)
    for warning in setup.warnings:
        warn(warning)
    with RunWriter(output) as writer, progress_bars(MofNCompleteColumn()) as bars:
        task = bars.add_task("Simulating", total=len(load.requests))

        def add(record: SimulatedRecord) -> None:
            writer.add(record)
            bars.advance(task)

        log = perfetto is not None
        simulation = Simulation(setup, load, pacing, skip=skip_steps, log=log, on_record=add)
        try:
            summary = simulation.run(time_limit, Slo(slo_ttft, slo_tpot))
        except Stalled as stalled:
            print_json(stalled.report)
            raise
        summary.settings |= {"cluster": str(cluster), "model": described.model}
        writer.finish(summary)
    if perfetto is not None:
        with replacing(perfetto) as draft:
            write_perfetto(simulation, draft)
    _tell(simulation, summary, load)
    stderr.print(f"Wrote {output} and {summary_path(output)}.")
    if json:
        print_json(summary)
    else:
        print_table([output.name], comparison([summary]) | _more_rows(summary))
    return 0 if summary.completed or summary.simulation.unfinished else 1


def _check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not (1e-9 <= value <= 1e9 and math.isfinite(value)):
            raise InputError(f"--{name.replace('_', '-')} is {value}. Use over 0, up to 1e9.")


def _tell(simulation: Simulation, summary: SimulatedSummary, load: Trace) -> None:
    errors = Counter(record.error for record in simulation.records if record.error)
    if errors:
        warn(f"{errors.total():,} requests failed, such as: {errors.most_common(1)[0][0]}")
    if unfinished := summary.simulation.unfinished:
        more = ", and the rest in the summary" if len(unfinished) > MAX_LISTED else ""
        stderr.print(
            f"The time limit left {len(unfinished):,} of {len(load.requests):,} requests "
            f"unfinished: {', '.join(unfinished[:MAX_LISTED])}{more}."
        )


def _more_rows(summary: SimulatedSummary) -> dict[str, list[str]]:
    simulated, replicas = summary.simulation, summary.simulation.replicas.values()
    parts = {"queue_s": "TTFT in queue", "prefill_s": "TTFT in prefill"}
    parts |= {"transfer_s": "TTFT in transfer", "tpot_transfer_s": "TPOT between attention and FFN"}
    rows = {
        f"{label}, mean": seconds(mean)
        for name, label in parts.items()
        if (mean := simulated.times[name].mean)
    }
    rows["Preemptions"] = f"{simulated.preemptions:,}"
    rows["Tokens recomputed"] = f"{simulated.recomputed_tokens:,}"
    rows["Utilisation"] = percent(sum(each.utilisation for each in replicas) / len(replicas))
    rows["Peak KV use"] = percent(max(each.peak_kv_usage for each in replicas))
    labels = {
        "ttft_s": "TTFT mean",
        "tpot_s": "TPOT mean",
        "output_tokens_per_s": "Output tokens/s",
    }
    for name, span in simulated.ranges.items():
        ends = map(seconds if name in ("ttft_s", "tpot_s") else "{:,.1f}".format, span)
        rows[f"{labels[name]}, likely range"] = " to ".join(ends)
    return {label: [cell] for label, cell in rows.items()}
