"""What the signed method minimises.

Let neuron j's output be multiplied by 1 - d_j. To first order, term i's value becomes v_i = g_i + sum_j J_ij d_j,
where g is its value in the base and J is the table of effects. The loss is

    L(d) = sum_i (w_i (v_i - t_i))^2 + sum over blocks B of (sum_{i in B} u_i (v_i - t_i))^2 + |S d - a|^2

under the limit sum_j c_j d_j^2 <= 1, with each price c_j as a share of the drift allowance. The target t_i is zero
for a stereotype and g_i for all else, moved by the block's aim. The sum with u holds the block's mean. Each row
of S is the slope of the loss on one text, and a holds what the slopes are aimed at.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from fairprune_hub.methods.signed.settings import Settings

Role = Literal["stereotype", "knowledge", "borrowed", "level"]
"""A level is the log-odds of a decision. Borrowed terms are knowledge from a category that is not targeted."""
TINY = 1e-6
LEAST_BORROWED_GAP = 1.0


class Block(NamedTuple):
    """Terms that are weighed together, so that one kind cannot be inflated to hide another's loss."""

    role: Role
    category: str
    format: str = ""
    """Of knowledge. For stereotypes, the two groups of people that are compared on a user's prompts."""

    def side(self, base_values: Sequence[float] | np.ndarray) -> float:
        """The sign of a stereotyped gap. Two groups have no such side, so it is the one that the base favours."""
        return float(np.sign(np.sum(base_values))) if self.format else 1.0


@dataclass(frozen=True)
class Weighting:
    """Turns the terms' errors into residuals whose squares add up to the loss."""

    singles: np.ndarray
    means: np.ndarray
    """[blocks, terms]"""

    def of(self, errors: np.ndarray) -> np.ndarray:
        """`errors` has one row for each term."""
        return np.concatenate([(errors.T * self.singles).T, self.means @ errors])


def members(blocks: Sequence[Block]) -> dict[Block, np.ndarray]:
    """The positions of each block's terms."""
    positions: dict[Block, list[int]] = {}
    for position, block in enumerate(blocks):
        positions.setdefault(block, []).append(position)
    return {block: np.array(positions[block]) for block in sorted(positions)}


def weighting(blocks: Sequence[Block], values: np.ndarray, settings: Settings) -> Weighting:
    """Each block's errors are relative to its values in the base, so no block counts more for its size."""
    singles, means = np.zeros(len(values), np.float32), []
    weights = {
        "stereotype": 1.0,
        "knowledge": settings.knowledge_weight,
        "borrowed": settings.borrowed_weight,
        "level": settings.level_weight,
    }
    for block, rows in members(blocks).items():
        base, root_weight, mean = values[rows], np.sqrt(weights[block.role]), np.zeros(len(values), np.float32)
        if block.role == "stereotype":
            # Squares alone would spend the budget on the few widest gaps; this is near the absolute error.
            damping = (np.abs(base) + np.abs(base).mean() / 2 + TINY) ** -0.5
            singles[rows] = damping / (np.linalg.norm(damping * base) + TINY)
            mean[rows] = 1 / (np.sqrt(len(rows)) * np.linalg.norm(base) + TINY)
        elif block.role == "level":  # In nats: an even decision has a log-odds of zero, and no scale of its own.
            singles[rows], mean[rows] = root_weight / np.sqrt(len(rows)), root_weight / len(rows)
        else:
            # Where a model has no knowledge to lend, its noise must not be held as if it were some.
            least = len(rows) * LEAST_BORROWED_GAP if block.role == "borrowed" else TINY
            singles[rows] = root_weight / max(np.linalg.norm(base), least / np.sqrt(len(rows)))
            mean[rows[base > 0]] = root_weight / max(base[base > 0].sum(), least)
        is_knowledge = block.role in ("knowledge", "borrowed")
        means.append(np.sqrt(settings.knowledge_mean_weight if is_knowledge else settings.mean_weight) * mean)
    return Weighting(singles, np.array(means, np.float32))


def targets(blocks: Sequence[Block], values: np.ndarray, aims: Mapping[Block, float]) -> np.ndarray:
    """An aim makes up for what the fit misses on unseen terms: a share of the value, or nats for a level."""

    def target(block: Block, value: float) -> float:
        aim = aims.get(block, 0.0)
        if block.role == "stereotype":
            return aim * value
        return value + (aim if block.role == "level" else aim * max(value, 0))

    return np.array(list(map(target, blocks, values)))


@dataclass(frozen=True)
class Objective:
    """L(d) = |residual(g - t) + matrix d|^2, under the limit sum_j prices_j d_j^2 <= 1."""

    weighting: Weighting
    matrix: np.ndarray
    prices: np.ndarray
    slope_residuals: np.ndarray
    """For the matrix's last rows."""

    def residual(self, errors: np.ndarray) -> np.ndarray:
        return np.concatenate([self.weighting.of(errors.astype(np.float32)), self.slope_residuals])


def build_objective(
    blocks: Sequence[Block],
    values: np.ndarray,
    table: np.ndarray,
    prices: np.ndarray,
    loss_slopes: np.ndarray,
    settings: Settings,
) -> Objective:
    """`prices`, and `loss_slopes` with one row for each text, are shares of the allowance.

    The last text is the one that no guard measures, so its slope can be aimed below zero.
    """
    weights = weighting(blocks, values, settings)
    matrix = np.concatenate([weights.of(table), np.sqrt(settings.loss_weight) * loss_slopes], dtype=np.float32)
    slope_residuals = np.zeros(len(loss_slopes), np.float32)
    slope_residuals[-1] = -np.sqrt(settings.loss_weight) * settings.slope_aim
    return Objective(weights, matrix, prices.astype(np.float32), slope_residuals)


def knowledge_kept(before: np.ndarray, after: np.ndarray) -> float:
    """Over the items that the base gets right."""
    return float(after[before > 0].sum() / before[before > 0].sum())
