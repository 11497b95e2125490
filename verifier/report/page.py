"""report.html: one file that needs no network."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

from verifier.report import charts, summary
from verifier.results.records import ISOLATED, Result, worst_rows

if TYPE_CHECKING:
    import jinja2

_MOST_HISTOGRAMS = 6
_MOST_CHANGES = 500


@cache
def _templates() -> jinja2.Environment:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = summary.number
    return environment


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


def report_html(result: Result) -> str:
    rows = worst_rows(result.rows)
    failures = [row for row in rows if row.metrics.histogram and row.mode != ISOLATED]
    # The first failures show the fault as it enters, and the outputs show what comes of it.
    failures = failures[:3] + sorted(failures[3:], key=lambda row: row.role != "output")
    return render(
        "report.html",
        result=result,
        rows=sorted(rows, key=lambda row: -row.badness[0]),
        has_noise=any(row.noise_floor is not None for row in rows),
        devices=list(dict.fromkeys(part.device for part in result.parts)),
        slowest=max((part.seconds or 0 for part in result.parts), default=0),
        histograms=failures[:_MOST_HISTOGRAMS],
        changes=summary.relevant_changes(result)[:_MOST_CHANGES],
        errors=charts.error_chart(result.parts),
        charts=charts,
        summary=summary,
    )
