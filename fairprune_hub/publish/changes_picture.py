"""One picture of an edit's paired changes: benefits and costs on the same scale.

It is narrow, with each name above its bar, so that the same file reads on a phone and on a desktop.
"""

import math
import textwrap

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from fairprune_hub import plots
from fairprune_hub.plan import Plan
from fairprune_hub.publish.quantities import Change, change_of
from fairprune_hub.publish.rows import Row, pictured_rows
from fairprune_hub.publish.wording import Tone, printable
from fairprune_hub.report import GUARD_ROLES, KNOWLEDGE_RANGE, Report

COLOURS: dict[Tone, str] = {"good": plots.BLUE, "warning": "#B07400", "bad": "#C62828", "neutral": "#6B7280"}
INK, FAINT = "#1F2937", "#59616E"
WIDTH, MARGIN, FOOT = 4.9, 0.16, 0.86
HEADING, LINE, BAR = 0.36, 0.175, 0.27
"""In inches, which are also the vertical axis's unit."""
TITLE_CHARACTERS, DETAIL_CHARACTERS = 44, 66
MAX_CHANGE = 1.2
"""Larger changes end in an arrow at the edge."""


def changes_png(report: Report, plan: Plan | None = None) -> bytes:
    return plots.png(paired_changes(report, plan), dpi=200)


def paired_changes(report: Report, plan: Plan | None = None) -> Figure:
    rows = pictured_rows(report, plan)
    figure = Figure()
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_xlim(*_span([change for row in rows if (change := _drawable(row))]))
    depth = 0.0
    for heading, is_guard in (("Bias: left is less", False), ("What should stay the same", True)):
        section = [row for row in rows if (row.measurement.role in GUARD_ROLES) == is_guard]
        if section:
            depth += HEADING
            _write(axes, depth - 0.13, heading, size=12, weight="bold")
            axes.axhline(depth - 0.05, color="#D1D5DB", linewidth=0.8)
        for row in section:
            depth = _draw_row(axes, row, depth, plan)
    height = depth + FOOT
    figure.set_size_inches(WIDTH, height)
    axes.set_position((MARGIN / WIDTH, FOOT / height, 1 - 2 * MARGIN / WIDTH, depth / height))
    axes.set_ylim(depth, 0)
    axes.spines[["left", "right", "top"]].set_visible(False)
    axes.spines["bottom"].set_color("#9CA3AF")
    axes.set_yticks([])
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], prune="both"))
    axes.xaxis.set_major_formatter(
        FuncFormatter(lambda share, _: f"{100 * share:+g}" if abs(share) > 1e-9 else "0")
    )
    axes.tick_params(colors=FAINT, labelsize=10)
    key = "Change from the base, in per cent or points.\nLine: 95% interval. Dotted: a limit. Ticks: random edits."
    axes.set_xlabel(
        key if any(row.measurement.controls for row in rows) else key.partition(" Ticks")[0], color=FAINT, size=9.5
    )
    return figure


def _drawable(row: Row) -> Change | None:
    change = change_of(row.measurement)
    return change if change and change.kind in ("percent", "points") else None


def _span(changes: list[Change]) -> tuple[float, float]:
    ends = [end for change in changes for end in change.estimate.model_dump(exclude_none=True).values()]
    reach = KNOWLEDGE_RANGE[1] - 1
    low, high = max(min([-reach, *ends]), -MAX_CHANGE), min(max([reach, *ends]), MAX_CHANGE)
    return low - 0.04 * (high - low), high + 0.04 * (high - low)


def _write(axes: Axes, depth: float, text: str, side: str = "left", color: str = INK, **style: object) -> None:
    position = 0 if side == "left" else 1
    axes.text(
        position,
        depth,
        printable(text),
        style,
        transform=axes.get_yaxis_transform(),
        ha=side,
        color=color,
        parse_math=False,
    )


def _draw_row(axes: Axes, row: Row, depth: float, plan: Plan | None) -> float:
    """Returns the depth at which the next row starts."""
    change, colour = _drawable(row), COLOURS[row.tone]
    amount = change_of(row.measurement)
    _write(axes, depth + LINE, amount.amount if amount else "", "right", colour, size=10.5, weight="bold")
    for line in textwrap.wrap(row.title, TITLE_CHARACTERS, max_lines=2, placeholder="…"):
        depth += LINE
        _write(axes, depth, line, size=10.5)
    details = [f"on {row.data}", *([] if change else [f"{row.figures[0][0]} to {row.figures[1][0]}"]), row.note]
    for line in textwrap.wrap("; ".join(filter(None, details)), DETAIL_CHARACTERS, max_lines=3, placeholder="…"):
        depth += LINE
        _write(axes, depth, line, color=FAINT, size=9)
    if change is None:
        return depth + 0.1
    _draw_bar(axes, row, change, depth + 0.15, plan)
    return depth + BAR


def _draw_bar(axes: Axes, row: Row, change: Change, middle: float, plan: Plan | None) -> None:
    measurement, colour, estimate = row.measurement, COLOURS[row.tone], change.estimate
    left, right = axes.get_xlim()
    axes.barh(middle, right - left, 0.14, left, color="#F3F4F6")
    axes.barh(middle, min(max(estimate.value, left), right), 0.14, color=colour, alpha=0.4)
    axes.vlines(0, middle - 0.1, middle + 0.1, color=INK, linewidth=0.9)
    if estimate.low is not None and estimate.high is not None:
        axes.hlines(middle, estimate.low, estimate.high, color=colour, linewidth=1.8)
    marker = "<" if estimate.value < left else ">" if estimate.value > right else "o"
    axes.plot(min(max(estimate.value, left), right), middle, marker, color=colour, markersize=6, clip_on=False)
    if measurement.status and measurement.role in GUARD_ROLES and (plan or measurement.role != "perplexity"):
        _, *limits = measurement.limits(plan.drift_budget if plan else 0)
        shift = 1 if change.kind == "percent" else 0
        marks = [limit - shift for limit in limits if math.isfinite(limit)]
        axes.vlines(marks, middle - 0.1, middle + 0.1, color=INK, linewidth=1, linestyles=(0, (1, 1)))
    if measurement.controls and (before := measurement.before):
        scale = before.value if change.kind == "percent" else 1
        ticks = [(control - before.value) / scale for control in measurement.controls]
        axes.vlines(ticks, middle - 0.05, middle + 0.05, color=FAINT, linewidth=0.9)
