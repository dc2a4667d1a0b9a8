"""The signed score: each neuron's predicted effect on each search item's gap, if it is zeroed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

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
    """Saves its state after each chunk of items, so that an interrupted run resumes there."""
    # Shuffled, so that early chunks judge the columns on all categories and formats.
    items = [items[position] for position in np.random.default_rng(seed).permutation(len(items))]
    contrasts = gap_contrasts(engine.encoder, items)
    categories = sorted({item.category for item in items})
    members = np.array(
        [[item.category == name and item.kind == "stereotype" for item in items] for name in categories],
        dtype=np.float32,
    )
    size = engine.layout.size
    key = ["effects", [contrast.requests for contrast in contrasts], members.tolist()]
    state = engine.cache.read(key) or {
        "gaps": np.zeros(0),
        "candidates": np.arange(size),
        "table": np.zeros((0, size), np.float32),
        "sums": np.zeros((3, len(categories), size), np.float32),
    }
    chunk = int(np.clip(MAX_ENTRIES // (2 * size), 4, MAX_CHUNK))
    progress = engine.progress

    def overall(stage: str, done: int, _: int) -> None:
        progress(stage, len(state["gaps"]) + done, len(items))

    for start in range(len(state["gaps"]), len(items), chunk):
        stop = min(start + chunk, len(items))
        with engine.reporting(overall):
            gaps, rows = linearise(engine, contrasts[start:stop])
        own = members[:, start:stop]
        sums = state["sums"] + [own @ rows, (own * gaps.astype(np.float32)) @ rows, own @ rows**2]
        room = min(MAX_ENTRIES // stop, MAX_CANDIDATES if stop == len(items) else size)
        # How consistently a neuron works against the gaps, in the category where it does so most.
        promise = (-sums[1] / np.sqrt(sums[2] + 1e-12)).max(0)[state["candidates"]]
        kept = np.sort(np.argsort(-promise, kind="stable")[:room])
        candidates = state["candidates"][kept]
        state = {
            "gaps": np.concatenate([state["gaps"], gaps]),
            "candidates": candidates,
            "table": np.concatenate([state["table"][:, kept], rows[:, candidates]]),
            "sums": sums,
        }
        engine.cache.write(key, state)
    scores = -state["sums"][0] / members.sum(1, keepdims=True)
    return Effects(
        items, state["gaps"], state["candidates"], state["table"], dict(zip(categories, scores, strict=True))
    )
