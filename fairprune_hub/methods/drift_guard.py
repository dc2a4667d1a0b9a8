"""The drift on every kind of text that an edit must leave alone, predicted and measured."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairprune_hub.checkpoint.layout import Layout
from fairprune_hub.edit import Edit
from fairprune_hub.engine.drift import DriftMeter
from fairprune_hub.engine.prices import Prices

QUICK_PASSAGES = 8


@dataclass(frozen=True)
class DriftGuard:
    layout: Layout
    meters: Sequence[DriftMeter]
    """Neutral text first."""
    more_neutral_text: Prices | None = None
    """It only steadies the prices: a neuron may be quiet on a short text by chance."""

    @property
    def priced_texts(self) -> list[Prices]:
        return [meter.prices for meter in self.meters] + (
            [self.more_neutral_text] if self.more_neutral_text else []
        )

    @property
    def prices(self) -> np.ndarray:
        """Each neuron's predicted KL per token if it alone is zeroed."""
        costs, tokens = (
            [meter.prices.costs for meter in self.meters],
            [meter.prices.tokens for meter in self.meters],
        )
        if more := self.more_neutral_text:
            costs[0] = np.average([costs[0], more.costs], 0, [tokens[0], more.tokens])
            tokens[0] += more.tokens
        # Each kind must keep the budget by itself, so a short text counts for more than its share of the tokens.
        return np.average(costs, 0, np.sqrt(tokens))

    def measure(self, edit: Edit) -> float:
        """In nats per token, on the kind of text that moves most."""
        return max(meter.measure(edit).worst for meter in self.meters)

    def worst_neuron(self, suspects: list[int]) -> tuple[int, float]:
        """Bisects for the suspect whose removal drifts most, and says how much."""

        def drift(numbers: list[int]) -> float:
            return max(meter.measure(self.layout.edit(numbers), QUICK_PASSAGES).divergence for meter in self.meters)

        excess = drift(suspects)
        while len(suspects) > 1:
            half = len(suspects) // 2
            first = drift(suspects[:half])
            suspects, excess = (
                (suspects[:half], first) if 2 * first >= excess else (suspects[half:], excess - first)
            )
        return suspects[0], drift(suspects)
