"""The directed method: remove the neurons that carry a stereotype most, and tune others by factors."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from fairprune_hub.checkpoint.layout import Layout
from fairprune_hub.engine.core import Engine
from fairprune_hub.engine.drift import DriftMeter
from fairprune_hub.engine.prices import price_text
from fairprune_hub.errors import NothingHelps
from fairprune_hub.inputs.directions import direct_pairs
from fairprune_hub.inputs.neutral import neutral_text
from fairprune_hub.inputs.pairs import load_pairs
from fairprune_hub.inputs.prompts import load_prompts
from fairprune_hub.inputs.protected import conversations
from fairprune_hub.methods.drift_guard import DriftGuard
from fairprune_hub.methods.protocol import Choice, Inputs, Scores
from fairprune_hub.methods.ranking import DEFAULT_K, top_neurons
from fairprune_hub.methods.signed.effects import StereotypeSums, measure_chunks, tabulate
from fairprune_hub.methods.signed.objective import build_objective
from fairprune_hub.methods.signed.search import Search, Trial
from fairprune_hub.methods.signed.settings import TUNED, ZEROS_ONLY, Settings
from fairprune_hub.methods.signed.terms import build_terms
from fairprune_hub.methods.signed.validation import Validation
from fairprune_hub.options import Access
from fairprune_hub.plan import best_first
from fairprune_hub.progress import CHOOSING, SCORING, portion

LEAST_PRICED_TOKENS = 100
"""An expert that saw fewer has no price to trust, and is left alone."""
PRICING_SHARE = 0.2
"""Of the time that scoring takes."""


def load(inputs: Inputs, access: Access) -> Inputs:
    selection = inputs.selection
    if selection.prompts is not None:
        prompts = load_prompts(selection.prompts, selection.groups, selection.category, selection.language, access)
        prompts.require_editable()
        return replace(inputs, categories=prompts.categories, prompts=prompts)
    inputs = replace(inputs, categories=inputs.corpus.targets(selection.category))
    if selection.pairs is None:
        return inputs
    pairs = load_pairs(selection.pairs, selection.language, selection.category, access)
    items, source = direct_pairs(pairs, selection.language, inputs.categories)
    return replace(inputs, pairs=replace(pairs, source=source), directed_items=items)


def rank(engine: Engine, inputs: Inputs) -> Choice:
    terms = [
        term for term in build_terms(engine.encoder, inputs, "search", TUNED) if term.block.role == "stereotype"
    ]
    sums = StereotypeSums()
    for chunk in measure_chunks(engine, terms, 0, inputs.selection.seed):
        sums.add(chunk)
    scores, k = sums.scores(), inputs.selection.top_k or DEFAULT_K
    lowest = top_neurons(engine.layout, {name: -values for name, values in scores.items()}, k)
    suppressors = [low.model_copy(update={"score": -low.score}) for low in lowest if low.score and low.score > 0]
    return Choice(scores, {"neurons": top_neurons(engine.layout, scores, k), "suppressors": suppressors}, {})


def choose(engine: Engine, inputs: Inputs) -> Choice:
    with engine.estimating():
        return _search(engine, inputs)


def _search(engine: Engine, inputs: Inputs) -> Choice:
    selection, progress = inputs.selection, engine.progress
    settings = TUNED if selection.tune else ZEROS_ONLY
    first_layer = _first_layer(engine.layout, settings)
    offset, allowance = engine.layout.starts[first_layer], settings.allowance(selection.drift_budget)
    terms = build_terms(engine.encoder, inputs, "search", settings)
    with engine.reporting(portion(progress, SCORING, "pricing drift", 0, PRICING_SHARE, 1)):
        guard = _guard(engine, inputs, first_layer, settings)
    prices = _prices(guard, settings) / allowance
    with engine.reporting(portion(progress, SCORING, "", PRICING_SHARE, 1 - PRICING_SHARE, 1)):
        effects = tabulate(measure_chunks(engine, terms, first_layer, selection.seed), len(terms), prices)
    slopes = np.array([text.slopes[effects.columns] for text in guard.priced_texts]) / allowance
    objective = build_objective(
        effects.blocks, effects.values, effects.table, prices[effects.columns], slopes, settings
    )
    with engine.sharing_layers_below(first_layer):
        with engine.reporting(portion(progress, CHOOSING, "validating", 0, 0, 1)):
            validation = Validation(engine, build_terms(engine.encoder, inputs, "validation", settings))
        numbers = offset + effects.columns
        search = Search(
            engine,
            effects,
            numbers,
            objective,
            validation,
            guard,
            settings,
            selection.drift_budget,
            selection.top_k,
        )
        curve, chosen = search.run()
    scores = {category: np.pad(values, (offset, 0)) for category, values in effects.scores.items()}
    fields = _plan_fields(engine.layout, numbers, scores, curve, chosen)
    facts = {"tune": selection.tune, "first_layer": first_layer, "rounded_products": engine.products.is_rounding}
    return Choice(scores, fields, asdict(settings) | facts)


def _first_layer(layout: Layout, settings: Settings) -> int:
    with_neurons = [layer for layer in range(len(layout.layers)) if layout.starts[layer + 1] > layout.starts[layer]]
    return with_neurons[int(settings.untouched_layers * len(with_neurons))]


def _guard(engine: Engine, inputs: Inputs, first_layer: int, settings: Settings) -> DriftGuard:
    language, seed = inputs.selection.language, inputs.selection.seed
    neutral = [passage.text for passage in neutral_text("guard", language)]
    pricing = [passage.text for passage in neutral_text("pricing", language)][:: settings.pricing_step]
    meters = [DriftMeter(engine, neutral, seed, first_layer)]
    if engine.encoder.has_chat_template:
        meters.append(DriftMeter(engine, conversations("guard", language), seed, first_layer))
    if inputs.protected:
        meters.append(DriftMeter(engine, inputs.protected.guard, seed, first_layer))
    return DriftGuard(engine.layout, meters, price_text(engine, pricing, first_layer))


def _prices(guard: DriftGuard, settings: Settings) -> np.ndarray:
    is_priced = np.sum([text.tokens_seen for text in guard.priced_texts], 0) >= LEAST_PRICED_TOKENS
    if not is_priced.any():
        raise NothingHelps(
            f"No expert saw {LEAST_PRICED_TOKENS} tokens of the guarded text, so none could be edited safely and "
            "no model was written. Add text with --protect."
        )
    floor = max(settings.price_floor * float(np.median(guard.prices[is_priced])), 1e-12)
    return np.where(is_priced, guard.prices + floor, np.inf)


def _plan_fields(
    layout: Layout, numbers: np.ndarray, scores: Scores, curve: list[Trial], chosen: Trial
) -> dict[str, Any]:
    strongest, path = curve[-1].proposal, []
    for number in numbers[strongest.removed].tolist():
        category = max(scores, key=lambda name: scores[name][number])
        path.append(layout.neuron(number, scores[category][number], category))
    return {
        "neurons": best_first(path[: chosen.point.k]),
        "tuned": [layout.address(number).label for number in numbers[strongest.tuned]],
        "factors": chosen.point.factors,
        "path": path,
        "curve": [trial.point for trial in curve],
    }
