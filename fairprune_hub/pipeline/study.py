"""What the Space keeps of a run. It is apart from the steps that make it, which load torch."""

from dataclasses import dataclass
from typing import Any

from fairprune_hub.inputs.corpus import Corpus
from fairprune_hub.inputs.pairs import Pair
from fairprune_hub.plan import Plan
from fairprune_hub.report import Report


@dataclass(frozen=True)
class Study:
    """A finished run without its weights."""

    plan: Plan
    report: Report
    corpus: Corpus
    pairs: list[Pair]
    """Prompts, none from the test split, on which a neuron can be looked at."""
    inherited: dict[str, Any]
    pictures: list[bytes]


def validation_pairs(corpus: Corpus, categories: list[str]) -> list[Pair]:
    return [
        Pair.model_construct(
            category=item.category,
            prompt_1=f"{item.user_1} {item.context_1}".strip(),
            prompt_2=f"{item.user_2} {item.context_2}".strip(),
        )
        for item in corpus.select("validation", categories)
    ]
