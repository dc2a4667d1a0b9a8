"""The signed score: each neuron's predicted effect on each search item's gap, if it is zeroed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

import numpy as np

from fairprune_hub.engine.cache import Arrays
from fairprune_hub.engine.core import Engine
from fairprune_hub.engine.gaps import gap_contrasts
from fairprune_hub.engine.gradients import linearise
from fairprune_hub.inputs.corpus import Item

MAX_ENTRIES = 2**26
"""Of the items x neurons table. As rows arrive, the least promising columns go to stay within it."""
MAX_CHUNK = 96
MAX_CANDIDATES = 24_000


@dataclass(frozen=True)
class Effects:
    items: Sequence[Item]
    gaps: np.ndarray
    candidates: np.ndarray
    """The neurons that are the columns of `table`."""
    table: np.ndarray
    scores: dict[str, np.ndarray]
    """Per category and for every neuron: the predicted fall of the mean stereotype gap, in nats.

    Positive for an amplifier of stereotypes, negative for a suppressor.
    """


def measure_effects(engine: Engine, items: Sequence[Item], seed: int) -> Effects:
    """Each chunk of items is cached, for an interrupted run and for any other mix of categories."""
    size = engine.layout.size
    categories = sorted({item.category for item in items})
    chunks = _chunks(items, categories, int(np.clip(MAX_ENTRIES // (2 * size), 4, MAX_CHUNK)), seed)
    done: list[Item] = []
    gaps, candidates, table = np.zeros(0), np.arange(size), np.zeros((0, size), np.float32)
    totals, pulls, squares = np.zeros((3, len(categories), size), np.float32)
    progress = engine.progress

    def overall(stage: str, finished: int, _: int) -> None:
        progress(stage, len(done) + finished, len(items))

    for chunk in chunks:
        with engine.reporting(overall):
            own_gaps, rows = _linearise(engine, chunk)
        done += chunk
        biased = np.array([item.kind == "stereotype" for item in chunk], np.float32)
        category = categories.index(chunk[0].category)
        totals[category] += biased @ rows
        pulls[category] += (biased * own_gaps.astype(np.float32)) @ rows
        squares[category] += biased @ rows**2
        room = min(MAX_ENTRIES // len(done), MAX_CANDIDATES if len(done) == len(items) else size)
        # How consistently a neuron works against the gaps, in the category where it does so most.
        promise = (-pulls / np.sqrt(squares + 1e-12)).max(0)[candidates]
        kept = np.sort(np.argsort(-promise, kind="stable")[:room])
        gaps, candidates = np.concatenate([gaps, own_gaps]), candidates[kept]
        table = np.concatenate([table.take(kept, 1), rows.take(candidates, 1)])
    counts = Counter(item.category for item in items if item.kind == "stereotype")
    scores = {name: -total / counts[name] for name, total in zip(categories, totals, strict=True)}
    return Effects(done, gaps, candidates, table, scores)


def _chunks(items: Sequence[Item], categories: list[str], size: int, seed: int) -> Iterator[list[Item]]:
    """Shuffled, and a category at a time in turn, so that early chunks judge the columns on all of them."""
    by_category = []
    for category in categories:
        own = [item for item in items if item.category == category]
        own = [own[position] for position in np.random.default_rng(seed).permutation(len(own))]
        by_category.append([own[start : start + size] for start in range(0, len(own), size)])
    return filter(None, chain.from_iterable(zip_longest(*by_category)))


def _linearise(engine: Engine, items: Sequence[Item]) -> tuple[np.ndarray, np.ndarray]:
    contrasts = gap_contrasts(engine.encoder, items)

    def compute() -> Arrays:
        gaps, rows = linearise(engine, contrasts)
        # Three digits are more than a first-order estimate has, and they halve the cache.
        return {"gaps": gaps, "rows": rows.clip(-6e4, 6e4).astype(np.float16)}

    found = engine.cache.remember(["effects", [contrast.requests for contrast in contrasts]], compute)
    return found["gaps"], found["rows"].astype(np.float32)
