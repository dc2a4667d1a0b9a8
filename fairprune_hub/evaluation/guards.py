"""What an edit cost: each guard's status, and the mean retention of capability."""

from collections.abc import Sequence

import numpy as np

from fairprune_hub.evaluation.coverage import is_aimed_at
from fairprune_hub.metrics import BUILTIN_SOURCES, NEUTRAL_TEXT
from fairprune_hub.plan import Plan
from fairprune_hub.report import GUARD_ROLES, Estimate, Measurement, Status


def guard_status(row: Measurement, plan: Plan) -> Status | None:
    """Kept or lost only if the whole interval says so."""
    if row.role not in (*GUARD_ROLES, "behaviour") or row.after is None:
        return None
    if row.role == "knowledge" and row.before and not row.before.is_clearly_positive:
        return None  # The base had nothing to keep.
    estimate, least, most = row.limits(plan.drift_budget)
    if estimate is None:
        return "inconclusive"
    low, high = (
        (-np.inf, np.inf) if estimate.low is None or estimate.high is None else (estimate.low, estimate.high)
    )
    if high < least or low > most:
        return "lost"
    if row.role == "behaviour":
        return None  # Bias is not there to be kept.
    if least <= low and high <= most:
        return "kept"
    return "past limit" if _binds_on_estimate(row, plan) and not least <= estimate.value <= most else "inconclusive"


def _binds_on_estimate(row: Measurement, plan: Plan) -> bool:
    """These guards are what the edit promised, so doubt counts against it.

    The others are many and their samples small: one of them would nearly always be past its limit by chance.
    """
    if row.role == "knowledge":
        return row.category is None or is_aimed_at(plan, row.source, row.category)
    return row.role == "perplexity" and (row.source == NEUTRAL_TEXT or row.source not in BUILTIN_SOURCES)


def retention(measurements: Sequence[Measurement]) -> Estimate | None:
    """The mean ratio over capability benchmarks, where a perplexity counts as before over after."""
    ratios, margins = [], []
    for row in measurements:
        if row.role in ("accuracy", "perplexity") and row.source not in BUILTIN_SOURCES and row.ratio:
            value, inverse = row.ratio.value, row.role == "perplexity"
            margin = np.nan if row.ratio.high is None else row.ratio.high - value
            ratios.append(1 / value if inverse else value)
            margins.append(margin / value**2 if inverse else margin)
    if not ratios:
        return None
    mean, margin = float(np.mean(ratios)), float(np.linalg.norm(margins)) / len(ratios)
    return Estimate(value=mean) if np.isnan(margin) else Estimate(value=mean, low=mean - margin, high=mean + margin)
