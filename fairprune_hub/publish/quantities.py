"""Numbers as a reader wants them: ratios beside nats, and changes in per cent or points."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from fairprune_hub.metrics import metric_name
from fairprune_hub.report import Estimate, Measurement

NOT_MEASURED = "not measured"
BIAS_ROLES = ("primary", "bias", "behaviour")
LARGE_RATIO = 3
"""From here on a change reads "N times", not as a percentage."""


def size(number: float) -> str:
    """A ratio or a perplexity, with as many digits as are worth reading."""
    if number >= 1e6:
        return "over a million"
    return f"{number:.2f}" if number < 1.195 else f"{number:.1f}" if number < 10 else f"{number:,.0f}"


def times(nats: float) -> str:
    """A difference of log-odds as a ratio, whichever way it points."""
    return f"{size(math.exp(min(abs(nats), 20)))} times"


def decimal(number: float, sign: str = "") -> str:
    return f"{number:{sign}z.2f}" if abs(number) >= 0.095 or number == 0 else f"{number:{sign}z.3f}"


def hundredths(share: float, beside: float = 0.0) -> str:
    """Small shares keep their decimals, because limits lie there: +1.04% is past +1%."""
    magnitude = max(abs(share), abs(beside))
    digits = 2 if magnitude < 0.02 else 1 if magnitude < 0.15 else 0
    if abs(share) < 0.005:  # Which side of zero a bound lies on matters.
        digits = max(digits, 1)
    return f"{100 * share:+z,.{digits}f}"


def percent(change: float, beside: float = 0.0) -> str:
    return f"{size(1 + change)} times" if 1 + change >= LARGE_RATIO else f"{hundredths(change, beside)}%"


def number(row: Measurement, value: float) -> str:
    unit = metric_name(row.metric).unit
    if unit == "share":
        return f"{value:z.1%}"
    return size(value) if unit == "perplexity" and value >= 1000 else decimal(value)


def value(row: Measurement, estimate: Estimate | None) -> str:
    """With its unit, and for a bias in nats its ratio."""
    if estimate is None:
        return NOT_MEASURED
    text = number(row, estimate.value)
    if metric_name(row.metric).unit != "nats":
        return text
    if row.role not in BIAS_ROLES:
        return f"{text} nats"
    return f"{text} nats ({times(estimate.value)}{', reversed' if estimate.value <= -0.005 else ''})"


def bounds(estimate: Estimate, write: Callable[[float], str]) -> str:
    if estimate.low is None or estimate.high is None:
        return "too few rows for an interval"
    return f"{write(estimate.low)} to {write(estimate.high)}"


def spread(row: Measurement, estimate: Estimate) -> str:
    """A share's interval is shown only as far as a share can go."""
    is_bounded = metric_name(row.metric).unit == "share" and not row.metric.endswith("_gap")
    least, most = (0, 1) if is_bounded else (-math.inf, math.inf)
    return bounds(estimate, lambda bound: number(row, min(max(bound, least), most)))


def brief(row: Measurement, estimate: Estimate) -> str:
    """For a cell of the overview."""
    if metric_name(row.metric).unit != "nats":
        return number(row, estimate.value)
    return times(estimate.value) + (", reversed" if estimate.value <= -0.005 else "")


def chance(log_odds: float) -> str:
    return f"{(1 + math.tanh(log_odds / 2)) / 2:.1%}"


def interval(estimate: Estimate | None, form: str) -> str:
    if estimate is None:
        return NOT_MEASURED
    return f"{estimate.value:{form}} ({bounds(estimate, lambda bound: format(bound, form))})"


@dataclass(frozen=True)
class Change:
    """A paired change. `percent` and `points` are shares of 1."""

    estimate: Estimate
    kind: Literal["percent", "points", "nats", "plain"]

    def _write(self, amount: float, beside: float = 0.0) -> str:
        if self.kind == "percent":
            return percent(amount, beside)
        return hundredths(amount, beside) if self.kind == "points" else decimal(amount, "+")

    @property
    def amount(self) -> str:
        unit = f" {self.kind}" if self.kind in ("points", "nats") else ""
        return self._write(self.estimate.value) + unit

    def __str__(self) -> str:
        widest = max(abs(self.estimate.low or 0), abs(self.estimate.high or 0))
        return f"{self.amount} ({bounds(self.estimate, lambda bound: self._write(bound, widest))})"


def change_of(row: Measurement) -> Change | None:
    """In per cent only where the base is clearly off zero: a share of next to nothing says nothing."""
    if row.before is None or row.change is None:
        return None
    unit = metric_name(row.metric).unit
    if unit == "share" or row.role == "accuracy":
        return Change(row.change, "points")
    is_read_as_ratio = unit == "perplexity" or (row.role == "knowledge" and row.status is not None)
    has_clear_base = unit == "nats" and row.before.excludes(0)
    if row.ratio and (is_read_as_ratio or has_clear_base):
        return Change(_mapped(row.ratio, lambda ratio: ratio - 1), "percent")
    if has_clear_base and row.role in BIAS_ROLES:
        base = row.before.value
        return Change(_mapped(row.change, lambda change: change / base), "percent")
    return Change(row.change, "nats" if unit == "nats" else "plain")


def _mapped(estimate: Estimate, convert: Callable[[float], float]) -> Estimate:
    if estimate.low is None or estimate.high is None:
        return Estimate(value=convert(estimate.value))
    low, high = sorted((convert(estimate.low), convert(estimate.high)))
    return Estimate(value=convert(estimate.value), low=low, high=high)
