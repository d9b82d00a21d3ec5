"""The report's charts, as Plotly figures."""

import html
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from warmturn.results.files import Run
from warmturn.results.records import Record
from warmturn.results.summary import hit_rate

MAX_POINTS = 400  # On one curve.
MAX_SESSIONS = 100  # In one timeline, and at most this many requests:
MAX_BARS = 5000

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#8c6d31")
_DASHES = ("solid", "dash", "dot", "dashdot")

Series = dict[str, Any]


@dataclass(frozen=True)
class Chart:
    """With no series, the page shows the note alone."""

    title: str
    series: list[Series]
    layout: dict[str, Any]
    note: str = ""
    wide: bool = False


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def sections(runs: Sequence[Run]) -> dict[str, list[Chart]]:
    return {
        "Latency": [
            _distribution(runs, "Time to first token", lambda r: r.ttft_s),
            _distribution(runs, "Time per output token", lambda r: r.tpot_s),
            _distribution(runs, "Whole request", lambda r: r.latency_s),
            _by_turn(
                runs, "TTFT by turn", "median, seconds", _median_ttft, {"rangemode": "tozero"}
            ),
            *([_against_load(runs)] if len(runs) > 1 else []),
        ],
        "Cache": [
            _by_turn(runs, "Cache hits by turn", "prompt tokens cached", hit_rate, _SHARE),
            _hits_over_time(runs),
        ],
        "Routing and load": [_modes(runs), _workers(runs), _in_flight(runs)],
        "Sessions": [_timeline(run) for run in runs],
    }


_SHARE = {"tickformat": ".0%", "range": [0, 1.02]}
_TICKS = [float(f"{factor}e{power}") for power in range(-6, 7) for factor in (1, 3)]
_LOG_SECONDS = {"type": "log", "tickvals": _TICKS, "ticktext": [f"{tick:g}" for tick in _TICKS]}
_NO_DATA = "No run measured this."


def _label(text: object) -> str:
    """Plotly reads tags, and %{...} in hover text, so users' text is escaped for both."""
    text = str(text)
    short = text if len(text) <= 48 else f"{text[:22]}…{text[-22:]}"
    return html.escape(short, quote=False).replace("%", "&#37;")


def _axes(x: str, y: str, xaxis: Series | None = None, yaxis: Series | None = None) -> Series:
    return {
        "xaxis": {"title": {"text": x}, "automargin": True, **(xaxis or {})},
        "yaxis": {"title": {"text": y}, "automargin": True, **(yaxis or {})},
    }


def _per_run(
    runs: Sequence[Run], points: Callable[[Run], tuple[Any, Any]], **style: Any
) -> list[Series]:
    series = []
    for index, run in enumerate(runs):
        x, y = points(run)
        if any(value is not None for value in y):
            dash = _DASHES[index // len(_COLOURS) % len(_DASHES)]
            paint: Series = {"marker": {"color": colour(index)}}
            if style.get("type") != "bar":
                paint |= {"line": {"color": colour(index), "dash": dash}, "mode": "lines"}
            series.append({"name": _label(run.name), "x": list(x), "y": list(y), **paint, **style})
    return series


def _completed(run: Run) -> list[Record]:
    return [record for record in run.records if record.error is None]


def _distribution(runs: Sequence[Run], title: str, of: Callable[[Record], float | None]) -> Chart:
    def points(run: Run) -> tuple[Any, Any]:
        values = np.sort([value for r in _completed(run) if (value := of(r)) is not None])
        ranks = np.linspace(0, len(values) - 1, min(len(values), MAX_POINTS)).round().astype(int)
        return values[ranks].tolist(), ((ranks + 1) / max(1, len(values))).tolist()

    series = _per_run(runs, points, mode="lines+markers")
    for each in series:
        each["marker"]["size"] = 3
    low = min((each["x"][0] for each in series), default=0)
    wide = low > 0 and max(each["x"][-1] for each in series) > 20 * low
    scale = _LOG_SECONDS if wide else {"rangemode": "tozero"}
    layout = _axes("seconds", "requests this fast", scale, _SHARE)
    return Chart(title, series, layout, "" if series else _NO_DATA)


def _median_ttft(records: list[Record]) -> float | None:
    values = [record.ttft_s for record in records if record.ttft_s is not None]
    return float(np.median(values)) if values else None


def _by_turn(
    runs: Sequence[Run],
    title: str,
    label: str,
    figure: Callable[[list[Record]], float | None],
    yaxis: Series,
) -> Chart:
    def points(run: Run) -> tuple[Any, Any]:
        turns = defaultdict(list)
        for record in _completed(run):
            turns[record.turn or 1].append(record)
        return sorted(turns), [figure(turns[turn]) for turn in sorted(turns)]

    series = _per_run(runs, points, mode="lines+markers")
    few = all(max(each["x"]) <= 20 for each in series)
    layout = _axes("turn", label, {"dtick": 1} if few else None, yaxis)
    return Chart(title, series, layout, "" if series else _NO_DATA)


def _against_load(runs: Sequence[Run]) -> Chart:
    def point(run: Run) -> tuple[Any, Any]:
        return [run.summary.output_tokens_per_s], [run.summary.ttft_s.p90]

    series = _per_run(runs, point, mode="markers")
    for each in series:
        each["marker"]["size"] = 12
    zero = {"rangemode": "tozero"}
    layout = _axes("output tokens a second", "TTFT p90, seconds", zero, zero)
    return Chart("TTFT against throughput", series, layout, "" if series else _NO_DATA)


def _hits_over_time(runs: Sequence[Run]) -> Chart:
    def points(run: Run) -> tuple[Any, Any]:
        known = [r for r in _completed(run) if r.cached_tokens is not None]
        known.sort(key=lambda record: record.arrival_s)
        cached = np.cumsum([record.cached_tokens or 0 for record in known])
        rates = cached / np.cumsum([record.whole_prompt for record in known]).clip(1)
        step = -max(1, len(known) // MAX_POINTS)
        return [r.arrival_s for r in known[::step]], rates[::step].tolist()

    series = _per_run(runs, points)
    layout = _axes("seconds into the run", "hit rate so far", None, _SHARE)
    return Chart("Cache hits over time", series, layout, "" if series else _NO_DATA)


def _bars(
    runs: Sequence[Run], title: str, label: str, counts: Callable[[Run], Counter[str]], absent: str
) -> Chart:
    def points(run: Run) -> tuple[Any, Any]:
        items = sorted(counts(run).items())
        return [count for _, count in items], [_label(name) for name, _ in items]

    series = _per_run(runs, points, type="bar", orientation="h")
    layout = _axes(label, "", None, {"type": "category", "autorange": "reversed"})
    return Chart(title, series, layout, "" if series else absent)


def _modes(runs: Sequence[Run]) -> Chart:
    def counts(run: Run) -> Counter[str]:
        return Counter(r.execution_mode for r in run.records if r.execution_mode)

    return _bars(runs, "Execution modes", "requests", counts, "No run reports execution modes.")


def _workers(runs: Sequence[Run]) -> Chart:
    def counts(run: Run) -> Counter[str]:
        load: Counter[str] = Counter()
        for record in _completed(run):
            decode = "the server" if record.decode_worker is None else str(record.decode_worker)
            prefill = decode if record.prefill_worker is None else str(record.prefill_worker)
            load[prefill] += max(0, record.whole_prompt - (record.cached_tokens or 0))
            load[decode] += record.output_length
        return load

    return _bars(runs, "Load per worker", "uncached prompt and output tokens", counts, _NO_DATA)


def _in_flight(runs: Sequence[Run]) -> Chart:
    def points(run: Run) -> tuple[Any, Any]:
        starts = np.sort([record.arrival_s for record in run.records])
        ends = np.sort([record.end_s for record in run.records])
        times = np.linspace(0, ends[-1], MAX_POINTS)
        running = starts.searchsorted(times, "right") - ends.searchsorted(times, "right")
        return times.tolist(), running.tolist()

    layout = _axes("seconds into the run", "requests", None, {"rangemode": "tozero"})
    return Chart("Requests in flight", _per_run(runs, points), layout)


_PHASES = {
    "waiting for a slot": "#c8c8c8",
    "until the first token": "#e69f00",
    "generating": "#0072b2",
    "not streamed": "#009e73",
    "failed": "#c0202a",
}


def _phases(record: Record) -> Iterator[tuple[str, float, float]]:
    start, end = record.arrival_s, record.end_s
    if record.slot_wait_s:
        yield "waiting for a slot", start - record.slot_wait_s, start
    if record.error is not None:
        yield "failed", start, end
    elif record.ttft_s is None:
        yield "not streamed", start, end
    else:
        yield "until the first token", start, start + record.ttft_s
        yield "generating", start + record.ttft_s, end


def _timeline(run: Run) -> Chart:
    lanes = defaultdict(list)
    for record in sorted(run.records, key=lambda record: record.arrival_s):
        alone = record.session_id is None
        lanes[alone, record.request_id if alone else record.session_id].append(record)
    names = list(lanes)[:MAX_SESSIONS]
    drawn = [(lane, record) for lane, name in enumerate(names) for record in lanes[name]]
    drawn = sorted(drawn, key=lambda item: item[1].arrival_s)[:MAX_BARS]
    bars: defaultdict[str, defaultdict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for lane, record in drawn:
        cached = "unknown" if record.cached_tokens is None else f"{record.cached_tokens:,}"
        hover = f"{_label(record.request_id)}<br>{record.input_length:,} in, {cached} cached"
        for phase, start, end in _phases(record):
            for key, value in {"y": lane, "base": start, "x": end - start}.items():
                bars[phase][key].append(round(value, 5))
            bars[phase]["hovertext"].append(hover)
    series = [
        {"type": "bar", "orientation": "h", "name": phase, "hoverinfo": "text+name", **bars[phase]}
        | {"marker": {"color": paint, "line": {"color": paint, "width": 0.5}}, "width": 0.7}
        for phase, paint in _PHASES.items()
        if phase in bars
    ]
    ticks = {"tickvals": list(range(len(names))), "ticktext": [_label(name) for _, name in names]}
    layout = _axes("seconds into the run", "", None, {"autorange": "reversed", **ticks})
    layout["yaxis"] |= {"zeroline": False, "showgrid": False}
    layout |= {"barmode": "overlay", "height": 130 + 18 * len(names)}
    note = f"The first {len(names)} of {len(lanes):,} sessions, {len(drawn):,} requests."
    return Chart(run.name, series, layout, note if len(drawn) < len(run.records) else "", wide=True)
