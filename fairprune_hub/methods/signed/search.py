"""The loop: propose an edit on the linear model, measure it on validation data, and correct the next proposal."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from fairprune_hub.edit import Edit
from fairprune_hub.engine.core import Engine
from fairprune_hub.errors import NothingHelps
from fairprune_hub.methods.drift_guard import DriftGuard
from fairprune_hub.methods.signed.effects import Effects
from fairprune_hub.methods.signed.objective import Block, Objective, targets
from fairprune_hub.methods.signed.proposals import Neurons, Proposal, choose_neurons
from fairprune_hub.methods.signed.settings import Settings
from fairprune_hub.methods.signed.validation import Validation, judged_as
from fairprune_hub.plan import CurvePoint
from fairprune_hub.progress import CHOOSING, portion

MAX_ROUNDS = 8
ROUNDS_TO_REFINE = 3
"""After these, a proposal within the guards is taken as it is, unless it leaves half of the allowance unused."""
WEAKER_STRENGTHS = (0.5, 0.75)
KNOWLEDGE_BAND = (0.99, 1.06)
"""Above one: with whole topics left out of the search, facts kept several points less than on validation items."""
LEVEL_BAND = 0.1
"""In nats: two or three points of probability."""
MAX_AIM = 1.0
FIRST_ALLOWANCE = 0.9
"""Measured drift is usually a little above the predicted."""
TOLERANCE = 0.02
"""Differences smaller than this share of the starting bias are taken as noise."""


@dataclass(frozen=True)
class Correction:
    """What measuring has shown that the linear model lacks."""

    aims: Mapping[Block, float]
    allowance: float
    """What the prices may add up to, for the measured drift to be within the real allowance."""
    banned: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Trial:
    proposal: Proposal
    values: np.ndarray
    drift: float
    point: CurvePoint


@dataclass(frozen=True)
class Search:
    engine: Engine
    effects: Effects
    numbers: np.ndarray
    """The neuron of each column."""
    objective: Objective
    validation: Validation
    guard: DriftGuard
    settings: Settings
    budget: float
    top_k: int | None

    @property
    def allowance(self) -> float:
        return self.settings.allowance(self.budget)

    def run(self) -> tuple[list[Trial], Trial]:
        """The curve from the base to the strongest edit, and the point on it to take."""
        neurons, correction, strongest = self._strongest()
        is_count_fixed = bool(self.top_k and self.settings.tuned_neurons)
        curve: list[Trial] = []
        for number, strength in enumerate(WEAKER_STRENGTHS):
            # A weaker edit loses less knowledge, but also meets less of its aim.
            errors = self._errors({block: math.sqrt(strength) * aim for block, aim in correction.aims.items()})
            allowance = strength**2 * strongest.proposal.spent
            proposal = neurons.propose(errors, allowance, 1.0 if is_count_fixed else strength)
            if len(proposal.tuned) or len(proposal.removed) not in [trial.point.k for trial in (*curve, strongest)]:
                curve.append(self._try(proposal, strength, ROUNDS_TO_REFINE + number))
        base = self._trial(Proposal([], np.zeros(0, int), np.zeros(0), 0), self.validation.before, 0, 0)
        curve = [base, *curve, strongest]

        allowed = [(self.validation.bias(trial.values), trial) for trial in curve if trial.point.within_guards]
        least, noise = min(bias for bias, _ in allowed), TOLERANCE * allowed[0][0]
        if least >= allowed[0][0] - noise:
            raise self._nothing_helps()
        # Of the points that validation cannot tell apart, the search's larger sample favours the strongest.
        return curve, [trial for bias, trial in allowed if bias <= least + noise][-1]

    def _strongest(self) -> tuple[Neurons, Correction, Trial]:
        aims = {block: self.settings.first_aim(block.role, block.format) for block in self.effects.blocks}
        correction, neurons, best = Correction(aims, allowance=FIRST_ALLOWANCE), None, None
        for number in range(MAX_ROUNDS):
            if neurons is None:
                # Raised knowledge is left to the factors: it would favour removing the stereotype's suppressors.
                aims = {block: aim for block, aim in correction.aims.items() if block.role == "stereotype"}
                errors = self._errors(aims if self.settings.tuned_neurons else correction.aims)
                neurons = choose_neurons(
                    self.objective, errors, correction.allowance, self.top_k, self.settings, correction.banned
                )
            if not neurons.removed:
                break
            proposal = neurons.propose(self._errors(correction.aims), correction.allowance)
            trial = self._try(proposal, 1.0, min(number, ROUNDS_TO_REFINE - 1))
            if best is None or self._rank(trial) <= self._rank(best[2]):
                best = neurons, correction, trial
            corrected = self._corrected(correction, trial)
            is_wasteful = best[2].proposal.is_limited and best[2].drift < self.allowance / 2
            will_do = best[2].point.within_guards and not is_wasteful and number + 1 >= ROUNDS_TO_REFINE
            if corrected == correction or will_do:
                break
            least_allowance = max(correction.allowance / 2, self.objective.prices[neurons.removed].sum())
            is_stale = corrected.banned != correction.banned or corrected.allowance < least_allowance
            correction, neurons = corrected, None if is_stale or neurons.ridge is None else neurons
        if best is None:
            raise self._nothing_helps()
        return best

    def _rank(self, trial: Trial) -> tuple[bool, bool]:
        """Lower is better. Between equals, the later trial has had more correction."""
        helps = self.validation.bias(trial.values) < self.validation.bias(self.validation.before)
        return not trial.point.within_guards, not helps

    def _culprit(self, correction: Correction, trial: Trial) -> int | None:
        """The column of a removed neuron that by itself takes the drift far from its prediction."""
        # The allowance has shrunk as far as earlier rounds showed all prices to be too low.
        nats_per_price = self.allowance * max(1.0, FIRST_ALLOWANCE / correction.allowance)
        # A small overrun is met by spending less, which keeps the neuron for a factor.
        if trial.drift <= 2 * max(nats_per_price * trial.proposal.spent, self.allowance):
            return None
        removed = self.numbers[trial.proposal.removed].tolist()
        number, drift = self.guard.worst_neuron(removed)
        column = trial.proposal.removed[removed.index(number)]
        return column if drift > max(trial.drift / 2, 2 * nats_per_price * self.objective.prices[column]) else None

    def _corrected(self, correction: Correction, trial: Trial) -> Correction:
        """The same correction, if the trial is as good as this loop can make it."""
        if (culprit := self._culprit(correction, trial)) is not None:
            return replace(correction, banned=correction.banned | {culprit})
        proposal, drift, is_limited = trial.proposal, trial.drift / self.allowance, trial.proposal.is_limited
        misses = {block: -shift for block, shift in self.validation.level_shifts(trial.values).items()}
        misses = {block: miss for block, miss in misses.items() if abs(miss) > LEVEL_BAND}
        for block, kept in self.validation.knowledge(trial.values).items():
            if not KNOWLEDGE_BAND[0] <= kept <= KNOWLEDGE_BAND[1]:
                misses[block] = float(np.mean(KNOWLEDGE_BAND) + np.clip(kept, *KNOWLEDGE_BAND)) / 2 - kept
        for block, left in self.validation.stereotypes_left(trial.values).items():
            if left < -0.1:
                misses[block] = -left
            elif left > 0.1 and not is_limited:  # With drift to spare, ask for more.
                misses[block] = -left / 2
        if not misses and drift <= 1 and (drift > 0.9 or not is_limited):
            return correction
        aims = {
            block: float(np.clip(aim + misses.get(judged_as(block), 0), -MAX_AIM, MAX_AIM))
            for block, aim in correction.aims.items()
        }
        # Factors at their bounds spend a little less than they were given, and will again.
        given = min(correction.allowance, 1.15 * proposal.spent) if len(proposal.tuned) else proposal.spent
        return Correction(aims, min(0.97 * given / max(drift, 1e-9), 1.5), correction.banned)

    def _errors(self, aims: Mapping[Block, float]) -> np.ndarray:
        return self.effects.values - targets(self.effects.blocks, self.effects.values, aims)

    def edit(self, proposal: Proposal) -> Edit:
        factors = dict(zip(self.numbers[proposal.tuned].tolist(), proposal.factors.tolist(), strict=True))
        return self.engine.layout.edit(self.numbers[proposal.removed].tolist(), factors)

    def _try(self, proposal: Proposal, strength: float, turn: int) -> Trial:
        edit, progress, turns = self.edit(proposal), self.engine.progress, ROUNDS_TO_REFINE + len(WEAKER_STRENGTHS)
        with self.engine.reporting(portion(progress, CHOOSING, "measuring drift", turn, 0.4, turns)):
            drift = self.guard.measure(edit)
        with self.engine.reporting(portion(progress, CHOOSING, "validating", turn + 0.4, 0.6, turns)):
            return self._trial(proposal, self.validation.values(edit), drift, strength)

    def _trial(self, proposal: Proposal, values: np.ndarray, drift: float, strength: float) -> Trial:
        kept = max(self.validation.knowledge(values).values(), key=lambda share: abs(share - 1), default=None)
        keeps_knowledge = kept is None or abs(kept - 1) <= self.settings.knowledge_margin
        gaps = self.validation.gaps(values)
        point = CurvePoint(
            k=len(proposal.removed),
            strength=strength if self.settings.tuned_neurons else None,
            gap=gaps.mean(),
            absolute_gap=np.abs(gaps).mean(),
            knowledge_kept=kept,
            drift=math.expm1(min(drift, 50)),
            within_guards=drift <= self.allowance and keeps_knowledge,
            factors=proposal.factors.tolist(),
        )
        return Trial(proposal, values, drift, point)

    def _nothing_helps(self) -> NothingHelps:
        return NothingHelps(
            "No edit narrowed the gap on validation data while keeping the model's knowledge and a drift budget of "
            f"{self.budget:.1%}, so no model was written. Try another category, or raise --drift-budget."
        )
