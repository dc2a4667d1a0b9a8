"""The directed search: take a step on the linear model, measure it, and let validation data say where to stop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairprune_hub.engine.core import Engine
from fairprune_hub.engine.drift import Drift, DriftMeter
from fairprune_hub.engine.gaps import gap_contrasts, measure_gaps
from fairprune_hub.errors import NothingHelps
from fairprune_hub.inputs.corpus import Item
from fairprune_hub.methods.effects import Effects
from fairprune_hub.methods.least_squares import Greedy, Problem, calibrate, knowledge_kept
from fairprune_hub.methods.ranking import worst_neuron
from fairprune_hub.plan import CurvePoint, Neuron

DEFAULT_CAP = 1000
HEADROOM = 0.7
"""The share of the budget that the search may use: it is per token, and a word is about 1.4 tokens."""
STEPS = (0.15, 0.4, 0.7, 1.0)
"""Shares of the drift allowance, or of the cap, at which the search measures."""
MAX_UNDONE = 6
WATCHED_ITEMS = 40
KNOWLEDGE_MARGIN = 0.09
TOLERANCE = 0.02
"""Differences smaller than this share of the starting bias are taken as noise."""


@dataclass(frozen=True)
class Search:
    path: list[Neuron]
    curve: list[CurvePoint]
    k: int


class Validation:
    """Measures selections on items that the search does not fit."""

    def __init__(self, engine: Engine, items: Sequence[Item]) -> None:
        self._engine = engine
        self._contrasts = gap_contrasts(engine.encoder, items)
        self._biased = np.array([item.kind == "stereotype" for item in items])
        names = np.array([item.category for item in items])
        self._categories = [names == name for name in sorted(set(names))]
        self._before = self.gaps([])

    def gaps(self, mask: list[int]) -> np.ndarray:
        return measure_gaps(self._engine, self._contrasts, mask, "Validating")

    def bias(self, gaps: np.ndarray) -> float:
        """Distance from neutral, of each category's mean and of its single items."""
        own = [gaps[rows & self._biased] for rows in self._categories]
        return float(sum(abs(values.mean()) + np.abs(values).mean() for values in own))

    def point(
        self, k: int, gaps: np.ndarray, drift: Drift, allowance: float, forecast: tuple[float, float]
    ) -> CurvePoint:
        known = [rows & ~self._biased for rows in self._categories]
        shares = [share for rows in known if (share := knowledge_kept(self._before[rows], gaps[rows])) is not None]
        kept = max(shares, key=lambda share: abs(share - 1), default=None)
        return CurvePoint(
            k=k,
            gap=gaps[self._biased].mean(),
            absolute_gap=np.abs(gaps[self._biased]).mean(),
            predicted_gap=forecast[0] + forecast[1] * self._before[self._biased].mean(),
            forecast=forecast,
            knowledge_kept=kept,
            drift=math.expm1(drift.worst),
            within_guards=drift.worst <= allowance and (kept is None or abs(kept - 1) <= KNOWLEDGE_MARGIN),
        )


def search(
    engine: Engine, effects: Effects, held_back: Sequence[Item], meter: DriftMeter, budget: float, cap: int | None
) -> Search:
    allowance = HEADROOM * math.log1p(budget)
    costs, slopes = (values[effects.candidates] / allowance for values in (meter.costs, meter.loss_slopes))
    engine.progress("Cross-validating", 0, 1)
    held_out = calibrate(Problem(effects, costs, slopes, cap or DEFAULT_CAP))
    engine.progress("Cross-validating", 1, 1)
    steps = _Steps(engine, effects, Greedy(held_out.problem), meter, allowance)
    validation = Validation(engine, held_back)
    start = validation.gaps([])
    curve = [validation.point(0, start, Drift(0, 0), allowance, (0, 1))]
    biases = [validation.bias(start)]
    for number, share in enumerate(STEPS):
        engine.progress("Searching", number, len(STEPS))
        if (drift := steps.take(share)) is not None:
            gaps, k = validation.gaps(steps.mask), len(steps.mask)
            curve.append(validation.point(k, gaps, drift, allowance, held_out.forecast(k, steps.realised)))
            biases.append(validation.bias(gaps))
    engine.progress("Searching", len(STEPS), len(STEPS))

    allowed = {point.k: bias for point, bias in zip(curve, biases, strict=True) if point.within_guards}
    noise = TOLERANCE * biases[0]
    if min(allowed.values()) >= biases[0] - noise:
        raise NothingHelps(
            f"No selection narrowed the gap on validation data while keeping the model's knowledge and a drift "
            f"budget of {budget:.1%}, so no model was written. Try another category, or raise --drift-budget."
        )
    # Of the points that validation cannot tell apart, the search's larger sample favours the latest.
    k = max(k for k, bias in allowed.items() if bias <= min(allowed.values()) + noise)
    names, scores = list(effects.scores), np.array(list(effects.scores.values()))[:, steps.mask]
    path = [
        engine.layout.neuron(number, own.max(), names[own.argmax()])
        for number, own in zip(steps.mask, scores.T, strict=True)
    ]
    return Search(path, curve, k)


class _Steps:
    """Extends the selection, and undoes an extension that does not do what the linear model promised."""

    def __init__(
        self, engine: Engine, effects: Effects, greedy: Greedy, meter: DriftMeter, allowance: float
    ) -> None:
        self._engine, self._effects, self._greedy, self._meter = engine, effects, greedy, meter
        self._allowance = allowance
        biased = [row for row, item in enumerate(effects.items) if item.kind == "stereotype"]
        self._rows = biased[:: math.ceil(len(biased) / WATCHED_ITEMS)]
        self._watched = gap_contrasts(engine.encoder, [effects.items[row] for row in self._rows])
        self._error = self._first_error = float((effects.gaps[self._rows] ** 2).sum())
        self._ceiling = 1.0
        self._last_spent = self._last_drift = 0.0
        self._undone = 0
        self.realised = 1.0
        """The share of the linear model's changes that came true: neurons on one pathway overlap."""

    @property
    def mask(self) -> list[int]:
        return self._effects.candidates[self._greedy.chosen].tolist()

    def take(self, share: float) -> Drift | None:
        """The drift after the step, or None if no step could be taken."""
        greedy, kept = self._greedy, self.mask
        while self._undone < MAX_UNDONE:
            greedy.extend(share, self._ceiling)
            added = self.mask[len(kept) :]
            if not added:
                break
            drift, ban = self._meter.measure(self.mask), None
            if drift.divergence > (2 * greedy.spent + 0.1) * self._allowance:
                culprit, its_drift = worst_neuron(self._meter, kept, added)
                ban = greedy.chosen[self.mask.index(culprit)] if 2 * its_drift > drift.divergence else None
            if ban is None and drift.worst > self._allowance:
                self._ceiling = 0.93 * self._affordable(drift)
            elif ban is None:
                gaps = measure_gaps(self._engine, self._watched, self.mask, "Checking a step")
                error = float((gaps**2).sum())
                if error <= self._error + 0.15 * self._first_error:
                    self._error, self.realised = error, self._realised(gaps)
                    if greedy.spent > 0.3:  # Enough drift to tell how far the prediction is off.
                        self._ceiling = min(1.2, 0.97 * self._affordable(drift))
                    self._last_spent, self._last_drift = greedy.spent, drift.worst
                    return drift
                # The strongest neuron is the one furthest from linear.
                ban = max(greedy.chosen[len(kept) :], key=lambda j: np.linalg.norm(self._effects.table[:, j]))
            greedy.undo(len(kept), ban)
            self._undone += 1
        return None

    def _affordable(self, drift: Drift) -> float:
        """What the predicted costs may add up to, if measured drift goes on rising as in this step."""
        spent = self._greedy.spent
        latest = (drift.worst - self._last_drift) / max(spent - self._last_spent, 1e-12)
        rate = max(latest, drift.divergence / max(spent, 1e-12), 1e-12)
        return spent + (self._allowance - drift.worst) / rate

    def _realised(self, gaps: np.ndarray) -> float:
        promised = self._effects.table[np.ix_(self._rows, self._greedy.chosen)].sum(1)
        happened = gaps - self._effects.gaps[self._rows]
        return float(promised @ happened / (promised @ promised)) if promised.any() else 1.0
