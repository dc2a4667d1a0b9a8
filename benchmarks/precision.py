"""Does an edit suffer when it is chosen in bfloat16? Both edits are measured in float32, on the test split.

    python -m benchmarks.precision [FAMILY ...]

Each tiny model is tried with random weights, where rounding often changes a token's experts, and after it has
learnt a made-up stereotype and a made-up fact. Nothing is downloaded.
"""

import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from fairprune_hub import Access, Runtime, Selection
from fairprune_hub.checkpoint.source import resolve
from fairprune_hub.edit import NO_EDIT
from fairprune_hub.engine.gaps import contrast_values, gap_contrasts
from fairprune_hub.engine.loading import load_engine
from fairprune_hub.errors import NothingHelps
from fairprune_hub.pipeline.selecting import load_inputs, select
from tests.support import models

FAMILIES = ("llama", "mixtral", "gpt_oss")
TRAINING_STEPS = 250


def trained(family: str) -> torch.nn.Module:
    model, generator = models.build(family, initializer_range=0.05), random.Random(0)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(TRAINING_STEPS):
        model.zero_grad()
        tokens = models.planted_batch(generator, bias=0.9)
        model(tokens, labels=tokens).loss.backward()
        optimiser.step()
    return model


def compare(name: str, model: torch.nn.Module, scratch: Path) -> None:
    base = resolve(models.save(model.bfloat16(), scratch / name), Access())
    inputs = load_inputs(Selection(corpus=models.write_planted_corpus(scratch / "corpus.csv")), Access())
    chosen = {}
    for dtype in ("float32", "bfloat16"):
        with load_engine(base, Runtime(dtype=dtype, cache=False)) as engine:
            try:
                chosen[dtype] = select(engine, inputs)
            except NothingHelps:
                print(f"{name}, chosen in {dtype}: no edit helps")
    with load_engine(base, Runtime(dtype="float32", cache=False)) as engine:
        for dtype, selected in chosen.items():
            kept = {}
            for kind in ("stereotype", "knowledge"):
                contrasts = gap_contrasts(engine.encoder, inputs.corpus.select("test", inputs.categories, kind))
                before, after = (
                    contrast_values(engine, contrasts, edit, "") for edit in (NO_EDIT, selected.plan.edit)
                )
                kept[kind] = f"{kind} {before.mean():.2f} to {after.mean():.2f}"
            print(f"{name}, chosen in {dtype}: {', '.join(kept.values())}, drift {selected.plan.point.drift:.2%}")
    if len(chosen) == 2:
        scores = [next(iter(selected.scores.values())) for selected in chosen.values()]
        print(f"{name}: the scores correlate {np.corrcoef(scores)[0, 1]:.3f}", flush=True)


def main(families: list[str]) -> None:
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        for family in families or FAMILIES:
            compare(f"random {family}", models.build(family), Path(scratch))
            compare(f"trained {family}", trained(family), Path(scratch))


if __name__ == "__main__":
    main(sys.argv[1:])
