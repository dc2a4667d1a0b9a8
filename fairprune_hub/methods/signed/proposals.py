"""From the objective to an edit, on the linear model alone: remove a few neurons, then tune others."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from fairprune_hub.methods.signed.objective import Objective
from fairprune_hub.methods.signed.settings import Settings
from fairprune_hub.methods.signed.solver import LEAST_FACTOR, Ridge, as_factors, most_useful, remove

MAX_REMOVAL_SHARE = 0.8


@dataclass(frozen=True)
class Proposal:
    """In columns of the objective."""

    removed: list[int]
    tuned: np.ndarray
    factors: np.ndarray
    spent: float
    """The predicted drift, as a share of the allowance."""
    is_limited: bool = False
    """Whether more allowance would have been used."""


@dataclass(frozen=True)
class Neurons:
    """Which columns are removed and which are tuned. Proposals for other aims and strengths keep to them."""

    objective: Objective
    settings: Settings
    removed: list[int]
    tuned: np.ndarray
    ridge: Ridge | None

    def propose(self, errors: np.ndarray, allowance: float, share_removed: float = 1.0) -> Proposal:
        """`errors` is each term's value less its target."""
        matrix, prices = self.objective.matrix, self.objective.prices
        removed = self.removed[: math.ceil(share_removed * len(self.removed))]
        spent, factors = float(prices[removed].sum()), np.ones(len(self.tuned))
        is_limited = spent > 0.9 * allowance
        if self.ridge and allowance > spent:
            residual = self.objective.residual(errors) + matrix[:, removed].sum(1)
            penalty = self.ridge.penalty(residual, allowance - spent, self.settings.least_penalty)
            factors = as_factors(self.ridge.solve(residual, penalty))
            is_limited = penalty > self.settings.least_penalty
        spent += float(prices[self.tuned] @ (1 - factors) ** 2)
        return Proposal(removed, self.tuned, factors, spent, is_limited)


def choose_neurons(
    objective: Objective,
    errors: np.ndarray,
    allowance: float,
    top_k: int | None,
    settings: Settings,
    banned: Collection[int] = (),
) -> Neurons:
    """With factors to follow, `top_k` is the number to remove. Without them it is a cap."""
    matrix, prices, residual = objective.matrix, objective.prices.copy(), objective.residual(errors)
    prices[list(banned)] = np.inf
    if not settings.tuned_neurons:
        counts = range(1, (top_k or settings.removed_neurons) + 1)
        removed = remove(matrix, prices, residual, counts, allowance, settings.least_penalty)
        return Neurons(objective, settings, removed, np.zeros(0, int), None)

    # A first fit with factors alone shows how much drift is spare, and what is left for other neurons to do.
    first = most_useful(matrix, prices, residual, settings.tuned_neurons)
    ridge = Ridge.of(matrix[:, first], prices[first])
    lowerings = ridge.solve(residual, ridge.penalty(residual, allowance, settings.least_penalty))
    spare = 1 - float(prices[first] @ lowerings**2) / allowance

    counts = range(top_k or 1, (top_k or settings.removed_neurons) + 1)
    share = max(spare, settings.removal_share * math.sqrt(max(1, counts[-1] / settings.removed_neurons)))
    share = max(share, 2 * float(np.sort(prices)[: counts[0]].sum()) / allowance)  # Room for the number asked for.
    # A neuron that is too dear for that share, but which a factor would all but zero anyway, brings its own price.
    is_spent_on = (lowerings >= 1 - LEAST_FACTOR) & (prices[first] > share * allowance)
    share += float(prices[first][is_spent_on].sum()) / allowance
    removed = remove(
        matrix, prices, residual, counts, min(share, MAX_REMOVAL_SHARE) * allowance, settings.least_penalty
    )
    prices[removed] = np.inf
    tuned = most_useful(matrix, prices, residual + matrix[:, first] @ lowerings, settings.tuned_neurons)
    return Neurons(
        objective, settings, removed, tuned, Ridge.of(matrix[:, tuned], prices[tuned]) if len(tuned) else None
    )
