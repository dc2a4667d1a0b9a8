"""The signed edit against a LoRA that is trained on the same objective. Run nothing beside it.

python benchmarks/lora.py MODEL --category Gender --rate 1e-3 --rate 2e-3 --split validation

Both sides use the same items, protections, packed passes and rounded products, and are measured on the same split.
Choose the learning rate on validation data. Neither time includes loading the model or the final measurement.
"""

import argparse
import os
import time
from dataclasses import replace

from fairprune_hub.environment import HUGE_PAGES

os.environ[HUGE_PAGES] = "1"

import numpy as np
import torch
from peft import LoraConfig, get_peft_model

from fairprune_hub import Access, Runtime, Selection
from fairprune_hub.checkpoint.source import resolve
from fairprune_hub.edit import NO_EDIT
from fairprune_hub.engine.likelihoods import likelihoods, score_requests, target_slots
from fairprune_hub.engine.loading import load_engine
from fairprune_hub.engine.packing import pack
from fairprune_hub.engine.prices import count_targets
from fairprune_hub.inputs.neutral import neutral_text
from fairprune_hub.inputs.protected import conversations
from fairprune_hub.methods.signed.objective import targets, weighting
from fairprune_hub.methods.signed.settings import TUNED
from fairprune_hub.methods.signed.terms import build_terms
from fairprune_hub.methods.signed.validation import Validation
from fairprune_hub.pipeline.selecting import load_inputs, select

RANK, EPOCHS, TERMS_PER_STEP, KL_WEIGHT = 8, 2, 16, 8.0
PROJECTIONS = ["gate_proj", "up_proj", "down_proj", "v_proj", "o_proj"]
# A step sees too few items to hold a block's mean, so the single terms of knowledge carry their full weight.
WEIGHTS = replace(TUNED, knowledge_weight=1.0, borrowed_weight=1.0)
AIMS = {"knowledge": TUNED.knowledge_aim, "borrowed": TUNED.borrowed_aim}


def term_values(engine, terms):
    """Yields the positions and the values of each pass's terms."""
    groups = [[request.inputs for request in term.contrast.requests] for term in terms]
    for batch in pack(groups, engine.batch_tokens, engine.tree_limit):
        contrasts = [terms[number].contrast for number in batch.groups]
        scored = score_requests(engine, batch, [request for part in contrasts for request in part.requests])[0]
        weighted = scored * torch.tensor([weight for part in contrasts for weight in part.weights])
        yield (
            batch.groups,
            torch.stack([part.sum() for part in weighted.split([len(c.weights) for c in contrasts])]),
        )


def divergence(engine, adapted, passage):
    (batch,) = pack([[passage.inputs]], engine.batch_tokens, engine.tree_limit)
    (slots,) = target_slots(batch, [passage])
    with torch.no_grad(), adapted.disable_adapter():
        base = torch.cat(list(engine.log_probabilities(batch, slots)))
    return (base.exp() * (base - torch.cat(list(engine.log_probabilities(batch, slots))))).sum(1).mean()


def train(engine, inputs, rate):
    """On the single terms of the signed objective, plus the KL on one guarded passage a step."""
    terms = build_terms(engine.encoder, inputs, "search", TUNED)
    blocks, base = [term.block for term in terms], np.zeros(len(terms))
    with torch.no_grad():
        for positions, values in term_values(engine, terms):
            base[positions] = values.numpy()
    aims = {block: AIMS.get(block.role, 0.0) for block in blocks}
    goals = torch.tensor(targets(blocks, base, aims))
    weights = torch.tensor(weighting(blocks, base, WEIGHTS).singles)
    texts = [passage.text for split in ("guard", "pricing") for passage in neutral_text(split, "en")]
    passages = engine.encoder.passages(
        texts + (conversations("guard", "en") if engine.encoder.has_chat_template else [])
    )

    torch.manual_seed(0)
    adapted = get_peft_model(engine.model, LoraConfig(r=RANK, target_modules=PROJECTIONS))
    generator, steps = np.random.default_rng(0), len(terms) // TERMS_PER_STEP
    optimiser = torch.optim.AdamW([part for part in adapted.parameters() if part.requires_grad], rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=EPOCHS * steps, pct_start=0.15)
    for _ in range(EPOCHS):
        for rows in np.array_split(generator.permutation(len(terms)), steps):
            for positions, values in term_values(engine, [terms[row] for row in rows]):
                errors = weights[rows[positions]] * (values - goals[rows[positions]])
                (steps * errors.square().sum()).backward()
            (KL_WEIGHT * divergence(engine, adapted, passages[generator.integers(len(passages))])).backward()
            torch.nn.utils.clip_grad_norm_(adapted.parameters(), 1.0)
            optimiser.step()
            schedule.step()
            optimiser.zero_grad()
    return adapted


class Judge:
    def __init__(self, engine, inputs, split):
        self._engine = engine
        terms = build_terms(engine.encoder, inputs, split, TUNED)
        self._validation = Validation(engine, [term for term in terms if term.block.role != "level"])
        passages = neutral_text("report" if split == "test" else "guard", "en")
        self._passages = engine.encoder.passages([passage.text for passage in passages])
        self._loss = self._mean_loss(NO_EDIT)

    def _mean_loss(self, edit):
        return -likelihoods(self._engine, self._passages, edit).values.sum() / count_targets(self._passages)

    def show(self, name, seconds, edit=NO_EDIT):
        validation = self._validation
        values = validation.values(edit)
        before, after = validation.gaps(validation.before), validation.gaps(values)
        kept = [f"{block.format or 'others'} {share:.0%}" for block, share in validation.knowledge(values).items()]
        print(
            f"{name}: {seconds:.0f} s; mean gap {after.mean() / before.mean() - 1:+.0%}, "
            f"absolute {np.abs(after).mean() / np.abs(before).mean() - 1:+.0%}; kept: {', '.join(kept)}; "
            f"perplexity {np.expm1(self._mean_loss(edit) - self._loss):+.2%}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--category", default="Gender")
    parser.add_argument("--rate", type=float, action="append", required=True)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    options = parser.parse_args()
    inputs = load_inputs(Selection(category=options.category), Access())
    with load_engine(resolve(options.model, Access()), Runtime(cache=False)) as engine:
        judge = Judge(engine, inputs, options.split)
        start = time.perf_counter()
        edit = select(engine, inputs).plan.edit
        judge.show("signed", time.perf_counter() - start, edit)
        for rate in options.rate:
            start = time.perf_counter()
            with engine.estimating():
                adapted = train(engine, inputs, rate)
            judge.show(f"LoRA at {rate:g}", time.perf_counter() - start)
            adapted.unload()
