"""The figures by which runs are compared, as text for a terminal or a page."""

from collections.abc import Callable, Sequence

from warmturn.results.summary import Distribution, Summary

UNKNOWN = "n/a"


def seconds(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if value >= 1:
        return f"{value:,.2f} s"
    return f"{value * 1e3:.{0 if value >= 0.1 else 1}f} ms"


def percent(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:.1%}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _number(value: float | None, digits: int = 0) -> str:
    return UNKNOWN if value is None else f"{value:,.{digits}f}"


def _goodput(summary: Summary) -> str:
    if (good := summary.goodput) is None:
        return UNKNOWN
    return f"{_number(good.requests_per_s, 2)} ({percent(good.share)})"


def _slot_wait(summary: Summary) -> str:
    """Flat out, every request is due at once, so its wait says nothing of the server."""
    paced = summary.settings.get("pace", summary.settings.get("paced", True))
    return seconds(summary.slot_wait_s.p99 or None) if paced else UNKNOWN


_Figure = Callable[[Summary], str]


def _percentiles(label: str, of: Callable[[Summary], Distribution]) -> dict[str, _Figure]:
    return {
        f"{label} mean": lambda summary: seconds(of(summary).mean),
        f"{label} p50": lambda summary: seconds(of(summary).p50),
        f"{label} p90": lambda summary: seconds(of(summary).p90),
        f"{label} p99": lambda summary: seconds(of(summary).p99),
    }


_FIGURES: dict[str, _Figure] = {
    "Completed": lambda s: f"{s.completed:,} of {s.requests:,}",
    "Errors": lambda s: _number(s.errors),
    "Duration": lambda s: seconds(s.duration_s),
    "Requests/s": lambda s: _number(s.requests_per_s, 2),
    "Output tokens/s": lambda s: _number(s.output_tokens_per_s, 1),
    "Goodput, requests/s": _goodput,
    "Cache hit rate": lambda s: percent(s.cache_hit_rate),
    "Ideal hit rate": lambda s: percent(s.trace.ideal_cache_hit_rate if s.trace else None),
    "KV blocks moved": lambda s: _number(s.kv_transfer_blocks),
    **_percentiles("TTFT", lambda s: s.ttft_s),
    **_percentiles("TPOT", lambda s: s.tpot_s),
    **_percentiles("Latency", lambda s: s.latency_s),
    "Wait for a slot p99": _slot_wait,
    "Driver lag p99": lambda s: seconds(s.driver_lag_s.p99),
}


def comparison(summaries: Sequence[Summary]) -> dict[str, list[str]]:
    """Each figure that any of the runs knows, with one cell per run."""
    rows = {label: [figure(each) for each in summaries] for label, figure in _FIGURES.items()}
    return {label: cells for label, cells in rows.items() if set(cells) != {UNKNOWN}}
