"""One HTML file that compares runs, and needs no network to open."""

from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.resources import files

import jinja2

from warmturn.errors import WarmturnError
from warmturn.results.charts import Chart, colour, sections
from warmturn.results.files import Run
from warmturn.results.table import comparison

MAX_ERROR_KINDS = 5  # Listed for each run.


def render(runs: Sequence[Run]) -> str:
    names, figures = [run.name for run in runs], comparison([run.summary for run in runs])
    title, charts = ", ".join(names), sections(runs)
    return page(title, names, figures, _notices(runs), charts, _settings(runs), coloured=True)


def page(
    title: str,
    columns: Sequence[str],
    figures: Mapping[str, Sequence[str]],
    notices: Sequence[str],
    charts: Mapping[str, Sequence[Chart]],
    settings: Mapping[str, Sequence[str]] | None = None,
    *,
    coloured: bool = False,
) -> str:
    """`coloured` marks each column with the colour that it has in the charts."""
    try:
        from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]
    except ImportError:
        raise WarmturnError("The report needs plotly: pip install 'warmturn[report]'.") from None
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        title=title,
        columns=columns,
        colour=colour if coloured else None,
        figures=figures,
        settings=settings,
        notices=notices,
        sections=charts,
        plotly=get_plotlyjs(),
    )


def _settings(runs: Sequence[Run]) -> dict[str, list[str]]:
    rows = [
        {
            "trace": run.summary.trace and run.summary.trace.name,
            "trace sha256": run.summary.trace and (run.summary.trace.sha256 or "")[:16],
            **run.summary.settings,
        }
        for run in runs
    ]
    names = dict.fromkeys(name for row in rows for name, value in row.items() if value is not None)
    return {name: ["" if r.get(name) is None else str(r[name]) for r in rows] for name in names}


def _notices(runs: Sequence[Run]) -> list[str]:
    notices = []
    if len({run.summary.trace.sha256 for run in runs if run.summary.trace}) > 1:
        notices.append("These runs replay different traces.")
    for run in runs:
        errors = Counter(record.error for record in run.records if record.error is not None)
        texts = [
            *run.summary.warnings,
            *(["The run was interrupted."] if run.summary.interrupted else []),
            *(f"{count:,} failed: {error}" for error, count in errors.most_common(MAX_ERROR_KINDS)),
        ]
        if len(errors) > MAX_ERROR_KINDS:
            texts.append(f"{len(errors) - MAX_ERROR_KINDS:,} more kinds of error are in its rows.")
        notices += [f"{run.name}: {text}" for text in texts]
    return notices
