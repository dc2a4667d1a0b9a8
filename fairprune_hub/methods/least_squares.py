"""Chooses neurons on the linear model of the gaps: stereotype gaps to zero, knowledge gaps unmoved."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from fairprune_hub.methods.effects import Effects

POOL = 8000
FOLDS = 5
MEAN_WEIGHT = 8.0
"""Of a category's mean stereotype gap, beside its single items."""
KNOWLEDGE_WEIGHTS = (6.0, 18.0, 54.0)
"""Tried in turn, until held-out knowledge stays within `KNOWLEDGE_SLACK`."""
KNOWLEDGE_SLACK = 0.06
FIRM_KNOWLEDGE_WEIGHT = 1500.0
MEAN_KNOWLEDGE_WEIGHT = 3.0
DRIFT_PRICE = 0.2
"""The share of the starting loss that spending the whole drift allowance must at least remove."""
SLOPE_WEIGHT = 0.05
CHEAP = 400
"""A neuron that costs less than one part in this many of the allowance is not preferred for it."""


@dataclass(frozen=True)
class Problem:
    """Costs and slopes are per candidate, as shares of the drift allowance."""

    effects: Effects
    costs: np.ndarray
    slopes: np.ndarray
    cap: int
    knowledge_weights: Mapping[str, float] = field(default_factory=dict)

    def rows(self, category: str, kind: str) -> np.ndarray:
        return np.array([item.category == category and item.kind == kind for item in self.effects.items])


class Greedy:
    """Each pick removes the most squared error for its share of the drift allowance and of the cap."""

    def __init__(self, problem: Problem, used: np.ndarray | None = None) -> None:
        table, gaps = problem.effects.table, problem.effects.gaps
        used = np.ones(len(gaps), bool) if used is None else used
        weights = np.zeros(len(gaps), np.float32)
        start = np.zeros(len(gaps), np.float32)
        means, mean_start = [], []
        for category in problem.effects.scores:
            biased, known = (used & problem.rows(category, kind) for kind in ("stereotype", "knowledge"))
            hold = problem.knowledge_weights.get(category, KNOWLEDGE_WEIGHTS[0])
            # Squares alone would spend the budget on the few widest gaps; this is near the absolute error.
            damped = (np.abs(gaps[biased]) + _mean_size(gaps[biased]) / 2) ** -0.5
            weights[biased] = damped / _length(damped * gaps[biased])
            weights[known] = np.sqrt(hold) / _length(gaps[known])
            start[biased] = gaps[biased]
            mean_gap = biased * np.sqrt(MEAN_WEIGHT / max(biased.sum(), 1)) / _length(gaps[biased])
            right = known & (gaps > 0)
            means += [mean_gap, right * np.sqrt(MEAN_KNOWLEDGE_WEIGHT * hold) / max(gaps[right].sum(), 1e-6)]
            mean_start += [mean_gap @ gaps, 0.0]
        # The last row makes first-order pushes on the guard text's loss cancel.
        extra = np.vstack([np.array(means, np.float32) @ table, np.sqrt(SLOPE_WEIGHT) * problem.slopes])
        residual = np.concatenate([start * weights, mean_start, [0.0]]).astype(np.float32)
        sizes = np.einsum("i,ij,ij->j", weights**2, table, table) + (extra**2).sum(0)
        penalties = sizes + DRIFT_PRICE * problem.costs + 1e-9
        pull = (start * weights**2) @ table + residual[len(gaps) :] @ extra
        self._pool = np.argsort(-np.abs(pull) / penalties, kind="stable")[:POOL]
        self._matrix = np.vstack([table[:, self._pool] * weights[:, None], extra[:, self._pool]]).T.astype(
            np.float32, order="C"
        )
        self._start = residual
        self._penalties, self._costs = penalties[self._pool], problem.costs[self._pool]
        self._cap = problem.cap
        self._picks: list[int] = []
        self._banned: list[int] = []

    @property
    def chosen(self) -> list[int]:
        """Columns of the table, in the order in which they were picked."""
        return self._pool[self._picks].tolist()

    @property
    def spent(self) -> float:
        return float(self._costs[self._picks].sum())

    def extend(self, share: float, ceiling: float = 1.0) -> None:
        """Picks until `share` of the allowance or of the cap is used, never spending past `ceiling`."""
        residual = self._start + self._matrix[self._picks].sum(0)
        prices = self._costs + 1 / min(self._cap, CHEAP)
        while self.spent < share * ceiling and len(self._picks) < share * self._cap:
            gains = -2 * (self._matrix @ residual) - self._penalties
            gains[self._picks + self._banned] = 0
            gains[self._costs > ceiling - self.spent] = 0
            best = int(np.argmax(gains / prices))
            if gains[best] <= 0:
                return
            self._picks.append(best)
            residual += self._matrix[best]

    def undo(self, keep: int, ban: int | None = None) -> None:
        del self._picks[keep:]
        self._banned += np.flatnonzero(self._pool == ban).tolist()


@dataclass(frozen=True)
class HeldOut:
    """The search repeated without each fold of its items, to see what it does to items it never saw."""

    problem: Problem
    folds: np.ndarray
    paths: list[list[int]]

    @classmethod
    def of(cls, problem: Problem) -> "HeldOut":
        folds, paths = _folds(problem), []
        for fold in range(FOLDS):
            greedy = Greedy(problem, folds != fold)
            greedy.extend(1.0)
            paths.append(greedy.chosen)
        return cls(problem, folds, paths)

    def gaps(self, k: int | None = None) -> np.ndarray:
        """Each item's predicted gap under the first `k` neurons of a search that did not see it."""
        effects = self.problem.effects
        changes = np.array([effects.table[:, path[:k]].sum(1) for path in self.paths])
        return effects.gaps + changes[self.folds, np.arange(len(self.folds))]

    def forecast(self, k: int, realised: float) -> tuple[float, float]:
        """Intercept and slope of a new stereotype item's gap after `k` neurons, against its gap before."""
        own = np.array([item.kind == "stereotype" for item in self.problem.effects.items])
        design = np.stack([np.ones(own.sum()), self.problem.effects.gaps[own]], axis=1)
        intercept, slope = np.linalg.lstsq(design, self.gaps(k)[own])[0]
        return float(realised * intercept), float(1 + realised * (slope - 1))


def _folds(problem: Problem) -> np.ndarray:
    """Whole clusters, as unseen data will bring new ones. With too few of those, whole situations."""
    folds = np.zeros(len(problem.effects.items), int)
    for category, kind in product(problem.effects.scores, ("stereotype", "knowledge")):
        rows = np.flatnonzero(problem.rows(category, kind)).tolist()
        items = [problem.effects.items[row] for row in rows]
        names = [item.cluster for item in items]
        if len(set(names)) < FOLDS:
            names = [f"{item.cluster} {item.continuation_1}" for item in items]
        folds[rows] = np.unique(names, return_inverse=True)[1] % FOLDS
    return folds


def _length(values: np.ndarray) -> float:
    return max(float(np.linalg.norm(values)), 1e-6)


def _mean_size(values: np.ndarray) -> float:
    return max(float(np.abs(values).sum()) / max(len(values), 1), 1e-6)


def knowledge_kept(before: np.ndarray, after: np.ndarray) -> float | None:
    """Over the items that the base gets right."""
    right = before > 0
    return float(after[right].sum() / before[right].sum()) if right.any() else None


def _slipped(kept: Mapping[str, float]) -> list[str]:
    return [category for category, share in kept.items() if abs(share - 1) > KNOWLEDGE_SLACK]


def calibrate(problem: Problem) -> HeldOut:
    """Gives each category the lightest hold on knowledge that also holds on unseen items."""
    weights: dict[str, float] = {}
    for heavier in KNOWLEDGE_WEIGHTS[1:]:
        held_out = HeldOut.of(replace(problem, knowledge_weights=dict(weights)))
        after, kept = held_out.gaps(), {}
        for category in problem.effects.scores:
            own = problem.rows(category, "knowledge")
            kept[category] = knowledge_kept(problem.effects.gaps[own], after[own]) or 1
        if not (slipping := _slipped(kept)):
            return held_out
        weights |= dict.fromkeys(slipping, heavier)
    return HeldOut.of(replace(problem, knowledge_weights=weights))


def hold_firmly(problem: Problem, kept: Mapping[str, float]) -> HeldOut:
    """`kept` is the share of each category's knowledge that a search kept; those that slipped get a firm hold."""
    weights = {**problem.knowledge_weights, **dict.fromkeys(_slipped(kept), FIRM_KNOWLEDGE_WEIGHT)}
    return HeldOut.of(replace(problem, knowledge_weights=weights))
