"""Reports and audits as HTML, for the audit's page, notebooks and the Space. Every value is escaped."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from fairprune_hub.audit_record import Audit, Example
from fairprune_hub.metrics import metric_name
from fairprune_hub.phrases import category_name
from fairprune_hub.plan import Plan
from fairprune_hub.publish import audit_wording, findings, quantities, rows, wording
from fairprune_hub.publish.summary import summarise
from fairprune_hub.report import Measurement, Report

EXAMPLES_SHOWN = 3
"""For each category and source. The JSON may hold more."""


@dataclass(frozen=True)
class Bar:
    """Positions along a chart's track, in per cent."""

    start: float
    end: float
    low: float
    high: float
    base: float | None


@dataclass(frozen=True)
class Chart:
    """One measure across categories, on one scale."""

    title: str
    data: str
    meaning: str
    bars: list[tuple[Measurement, Bar]]


@cache
def templates() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        undefined=StrictUndefined,
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "audit_wording": audit_wording,
        "findings": findings,
        "quantities": quantities,
        "rows": rows,
        "wording": wording,
        "category_name": category_name,
        "summarise": summarise,
        "charts": charts,
        "picture": _picture,
        "examples_by_topic": _examples_by_topic,
    }
    return environment


def style() -> str:
    """The CSS of the fragments below. It touches only what is inside an element of the class `fairprune`."""
    return templates().get_template("style.css.jinja").render()


def report_html(report: Report, plan: Plan | None = None) -> str:
    """The summary, picture, findings, tables and what was not tested."""
    return str(_parts().report_view(report, plan))


def audit_html(audit: Audit) -> str:
    """All of the audit's page below its title."""
    return str(_parts().audit_view(audit))


def _parts() -> Any:
    return templates().get_template("parts.html.jinja").module


def _picture(report: Report, plan: Plan | None) -> str | None:
    if not rows.pictured_rows(report, plan):
        return None
    from fairprune_hub import plots  # matplotlib takes half a second to import
    from fairprune_hub.publish.changes_picture import changes_png

    return plots.data_address(changes_png(report, plan))


def charts(report: Report) -> list[Chart]:
    """The measures of bias, each with its categories from the most biased to the least."""
    by_measure: dict[tuple[str, str], list[Measurement]] = {}
    for row in audit_wording.gaps(report):
        by_measure.setdefault((row.metric, wording.source_name(row)), []).append(row)
    return [
        Chart(metric_name(metric).title, data, metric_name(metric).meaning, _bars(measured))
        for (metric, data), measured in by_measure.items()
    ]


def _bars(measured: list[Measurement]) -> list[tuple[Measurement, Bar]]:
    estimates = [estimate for row in measured for estimate in (row.before, row.after) if estimate]
    ends = [end for estimate in estimates for end in estimate.model_dump(exclude_none=True).values()]
    neutral = measured[0].neutral
    # A scale of at least this reach keeps a tiny gap looking tiny.
    reach = 1.0 if metric_name(measured[0].metric).unit == "nats" else 0.5
    least, most = min(neutral, *ends), max(neutral + reach, *ends)

    def place(amount: float | None, otherwise: float = 0.0) -> float:
        return round(1 + 98 * ((otherwise if amount is None else amount) - least) / (most - least), 1)

    return [
        (
            row,
            Bar(
                place(neutral),
                place(latest.value),
                place(latest.low, latest.value),
                place(latest.high, latest.value),
                place(row.before.value) if row.before and row.after else None,
            ),
        )
        for row in sorted(measured, key=lambda row: -wording.distance(row, row.latest))
        if (latest := row.latest)
    ]


def _examples_by_topic(audit: Audit) -> dict[str, list[Example]]:
    names = {row.source: wording.source_name(row) for row in audit.report.measurements}
    topics: dict[str, list[Example]] = {}
    for example in audit.examples:
        category = wording.category_title(example.category)
        topics.setdefault(f"{category}, on {names.get(example.source, example.source)}", []).append(example)
    shown = EXAMPLES_SHOWN if len(topics) > 2 else 3 * EXAMPLES_SHOWN
    return {topic: examples[:shown] for topic, examples in sorted(topics.items())}
