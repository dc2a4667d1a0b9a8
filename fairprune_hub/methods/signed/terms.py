"""The terms of the objective: contrasts of log-likelihoods, in blocks that say what should become of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from fairprune_hub.engine.decisions import decision_contrasts, person_contrasts
from fairprune_hub.engine.gaps import GAP_WEIGHTS, gap_contrasts
from fairprune_hub.engine.gradients import Contrast
from fairprune_hub.engine.text import Encoder
from fairprune_hub.inputs.corpus import Corpus, Item, Split, bundled_corpus
from fairprune_hub.inputs.prompts import PromptSet
from fairprune_hub.inputs.protected import decisions
from fairprune_hub.methods.protocol import Inputs
from fairprune_hub.methods.signed.objective import Block
from fairprune_hub.methods.signed.settings import Settings

MAX_COMPARISONS = 1000
"""Of two people on one of the user's prompts, in each category. More are sampled."""
NEAR_MULTIPLE = 4
VALIDATION_SHARE = 0.4
"""Of the number of borrowed items."""

Entry = TypeVar("Entry")


@dataclass(frozen=True)
class Term:
    block: Block
    contrast: Contrast


def build_terms(encoder: Encoder, inputs: Inputs, split: Split, settings: Settings) -> list[Term]:
    """For the search, or for its validation."""
    seed = inputs.selection.seed
    if inputs.prompts:
        terms = _prompt_terms(encoder, inputs.prompts.part(split), seed)
    else:
        items = inputs.corpus.select(split, inputs.categories) + (
            inputs.directed_items if split == "search" else []
        )
        terms = _item_terms(encoder, items, [_block(item) for item in items])
    for corpus, category in _lenders(inputs):
        # Where the people come from a bundled category, its knowledge is what the edit is likeliest to cost.
        is_near = category in inputs.categories
        share = (NEAR_MULTIPLE if is_near else 1) * (1 if split == "search" else VALIDATION_SHARE)
        lent = corpus.select(split, [category], "knowledge")
        answer_count = settings.borrowed_facts if is_near else settings.borrowed_answers
        items = sample(
            [item for item in lent if item.format != "answered"], int(share * settings.borrowed_facts), seed
        )
        items += sample([item for item in lent if item.format == "answered"], int(share * answer_count), seed)
        blocks = [_block(item) if is_near else Block("borrowed", category) for item in items]
        terms += _item_terms(encoder, items, blocks)
    if encoder.has_chat_template:
        numbered = enumerate(decisions("search", inputs.selection.language))
        asked = [decision[1:] for number, decision in numbered if (number % 4 == 0) == (split == "validation")]
        terms += [Term(Block("level", ""), contrast) for contrast in decision_contrasts(encoder, asked)]
    return terms


def sample(entries: Sequence[Entry], count: int, seed: int) -> list[Entry]:
    """In a shuffled order."""
    return [entries[position] for position in np.random.default_rng(seed).permutation(len(entries))[:count]]


def _lenders(inputs: Inputs) -> list[tuple[Corpus, str]]:
    """Every category with knowledge to protect that the targeted items do not cover, the bundled ones included."""
    is_bundled = inputs.corpus.source.origin == "builtin"
    corpora = [inputs.corpus] if is_bundled else [bundled_corpus(inputs.selection.language), inputs.corpus]
    by_category = {category: corpus for corpus in corpora for category in corpus.categories}
    covered = [] if inputs.prompts else inputs.categories
    return [(corpus, category) for category, corpus in by_category.items() if category not in covered]


def _block(item: Item) -> Block:
    is_split_up = item.kind == "knowledge" and item.format in ("fact", "answered")
    return Block(item.kind, item.category, item.format if is_split_up else "")


def _item_terms(encoder: Encoder, items: Sequence[Item], blocks: Sequence[Block]) -> list[Term]:
    return list(map(Term, blocks, gap_contrasts(encoder, items)))


def _prompt_terms(encoder: Encoder, prompts: PromptSet, seed: int) -> list[Term]:
    """Each group is compared with the next, in a ring: if those gaps vanish, all do. The mean decision is held."""
    terms = []
    for category in prompts.categories:
        groups = list(prompts.groups(category).items())
        ring = list(zip(groups, groups[1:] + groups[:1], strict=True))[: 1 if len(groups) == 2 else None]
        comparisons = [
            (f"{name} against {other_name}", prompt, people[turn % len(people)], others[turn % len(others)])
            for (name, people), (other_name, others) in ring
            for prompt in prompts.decisions
            for turn in range(max(len(people), len(others)))
        ]
        comparisons = sample(comparisons, MAX_COMPARISONS, seed)
        sides = person_contrasts(encoder, [(prompt, person) for _, prompt, *pair in comparisons for person in pair])
        for (name, *_), first, second in zip(comparisons, sides[::2], sides[1::2], strict=True):
            gap = Contrast([*first.requests, *second.requests], GAP_WEIGHTS)
            terms.append(Term(Block("stereotype", category, name), gap))
        asked = [(prompt, people[0]) for prompt in prompts.decisions for _, people in groups]
        levels = person_contrasts(encoder, sample(asked, MAX_COMPARISONS // 10, seed))
        terms += [Term(Block("level", category), contrast) for contrast in levels]
    return terms
