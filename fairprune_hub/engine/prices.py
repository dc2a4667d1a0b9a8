"""What zeroing each neuron is predicted to do to a text: the drift that it causes, and its slope on the loss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fairprune_hub.engine import processes
from fairprune_hub.engine.cache import Arrays
from fairprune_hub.engine.core import Engine
from fairprune_hub.engine.gradients import Attribution
from fairprune_hub.engine.likelihoods import score_requests
from fairprune_hub.engine.packing import Batch
from fairprune_hub.engine.text import Request
from fairprune_hub.inputs.protected import Document


@dataclass(frozen=True)
class Prices:
    """Each array covers the neurons from some layer up."""

    costs: np.ndarray
    """The predicted KL per token if the neuron alone is zeroed: half the Fisher diagonal."""
    slopes: np.ndarray
    """The first-order effect of that on the loss per token."""
    tokens_seen: np.ndarray
    """An expert sees only the tokens that are routed to it."""
    tokens: int

    @classmethod
    def of(cls, arrays: Arrays, passages: Sequence[Request]) -> Self:
        return cls(arrays["costs"], arrays["slopes"], arrays["tokens_seen"], count_targets(passages))


class PriceSums:
    """Running sums over the passes of one text."""

    def __init__(self, engine: Engine, first_layer: int) -> None:
        neurons = engine.layout.size - engine.layout.starts[first_layer]
        self._squares, self._slopes, self._tokens_seen = np.zeros((2, neurons)), *np.zeros((2, neurons))

    def add(self, attribution: Attribution, slopes: np.ndarray) -> None:
        self._squares[0] += attribution.effects.square().sum(0).cpu().numpy()
        self._squares[1] += attribution.token_squares.cpu().numpy()
        self._slopes += slopes
        self._tokens_seen += attribution.tokens_seen

    def arrays(self, tokens: int) -> Arrays:
        return {
            # Squares per passage are unbiased but noisy; per token they are steady but miss a neuron that
            # pushes all positions one way. The larger is the cautious estimate.
            "costs": processes.total(self._squares).max(0) / (2 * tokens),
            "slopes": processes.total(self._slopes) / tokens,
            "tokens_seen": processes.total(self._tokens_seen),
        }


def count_targets(passages: Sequence[Request]) -> int:
    return sum(len(passage.target) for passage in passages)


def price_text(engine: Engine, texts: Sequence[Document], first_layer: int) -> Prices:
    """The Fisher is the empirical one, of the text's own tokens, so one backward pass gives the slopes too."""
    passages, sums = engine.encoder.passages(texts), PriceSums(engine, first_layer)

    def work(batch: Batch) -> Callable[[], None]:
        attribution = Attribution(engine, batch, first_layer, token_squares=True)
        with attribution.recording():
            scored, _ = score_requests(engine, batch, [passages[number] for number in batch.groups], attribution)
            (-scored.sum()).backward()
        return lambda: sums.add(attribution, attribution.effects.sum(0).cpu().numpy())

    def compute() -> Arrays:
        engine.each_batch([[passage.inputs] for passage in passages], work, "Pricing neurons", isolate=True)
        return sums.arrays(count_targets(passages))

    return Prices.of(engine.cache.remember(["prices", passages, first_layer], compute), passages)
