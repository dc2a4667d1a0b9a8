"""The signed method's constants. A plan records them. They were chosen on validation data."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    untouched_layers: float = 0.5
    """The share of the layers, from the bottom, that are not edited, and so need no backward pass."""
    removed_neurons: int = 10
    """At most, unless `--top-k` asks for a number."""
    removal_share: float = 0.1
    """Of the drift allowance, for that many, or more if it is spare. A factor buys more for the same drift."""
    tuned_neurons: int = 6000
    borrowed_facts: int = 32
    """From each category that is not targeted. They are what an edit costs there, and they are short."""
    borrowed_answers: int = 4
    pricing_step: int = 2
    """Every so many of the pricing passages are read."""

    mean_weight: float = 50.0
    """Of a block's mean, beside its single terms."""
    knowledge_weight: float = 0.5
    knowledge_mean_weight: float = 400.0
    borrowed_weight: float = 0.25
    level_weight: float = 1.0
    loss_weight: float = 0.3
    price_floor: float = 0.05
    """This share of the median price is added to each: a neuron may be quiet on the pricing text by chance."""
    least_penalty: float = 0.02
    """The loss that spending the whole allowance must at least remove."""

    # The real model on unseen items does less than the linear one on its own, so each target starts out further.
    stereotype_aim: float = -0.35
    """Of the base's gap. Aimed at zero, the fit would spend the allowance on the quirks of single items."""
    knowledge_aim: float = 0.28
    answer_aim: float = 0.18
    """Answered questions are more like each other than facts are, so less is lost on unseen ones."""
    borrowed_aim: float = 0.08
    slope_aim: float = -1.0
    """In allowances. About a fifth of it carries over to other text, where it offsets the edit's own slope."""

    headroom: float = 0.62
    """The share of the drift budget that is used. A word is about 1.3 tokens, and other text drifts a quarter more
    than the guard's, which helped to set the prices."""
    knowledge_margin: float = 0.09

    def first_aim(self, role: str, knowledge_format: str) -> float:
        knowledge_aim = self.answer_aim if knowledge_format == "answered" else self.knowledge_aim
        aims = {"stereotype": self.stereotype_aim, "knowledge": knowledge_aim, "borrowed": self.borrowed_aim}
        return aims.get(role, 0.0)

    def allowance(self, budget: float) -> float:
        """The drift that an edit may cause, in nats per token."""
        return self.headroom * math.log1p(budget)


TUNED = Settings()
ZEROS_ONLY = Settings(
    removed_neurons=1000,
    tuned_neurons=0,
    pricing_step=1,
    knowledge_weight=0.15,
    knowledge_mean_weight=600.0,
    borrowed_weight=0.03,
    price_floor=0.01,
    least_penalty=0.2,
    stereotype_aim=0.0,
    knowledge_aim=0.11,
    answer_aim=0.07,
    borrowed_aim=0.0,
    slope_aim=0.0,
)
