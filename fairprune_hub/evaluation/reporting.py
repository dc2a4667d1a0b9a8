"""Gathers everything that is measured on a model into a report."""

from collections.abc import Sequence
from dataclasses import dataclass

from fairprune_hub.engine.core import Engine
from fairprune_hub.engine.generation import NEW_TOKENS, generate
from fairprune_hub.evaluation.benchmarks import Sample
from fairprune_hub.evaluation.measuring import measure, measure_controls
from fairprune_hub.evaluation.probes import Probe, corpus_probe, drift_probe
from fairprune_hub.evaluation.verdict import clear_changes, distance, judge, retention
from fairprune_hub.inputs.corpus import Corpus, Item
from fairprune_hub.inputs.pairs import builtin_pairs
from fairprune_hub.inputs.records import CATEGORIES
from fairprune_hub.plan import Plan
from fairprune_hub.report import CORPUS, NEUTRAL_TEXT, Generation, Measurement, Report


@dataclass(frozen=True)
class Workload:
    """What a report is to cover."""

    corpus: Corpus
    items: Sequence[Item]
    samples: Sequence[Sample]
    controls: int
    generations: bool = False
    held_out: bool = True
    """False while exploring on validation data, which gives no verdict."""


def build_report(engine: Engine, plan: Plan | None, workload: Workload, earlier: Report | None = None) -> Report:
    """Measurements in `earlier` that are not repeated stay, so that a bad result cannot drop out."""
    probes = [drift_probe(engine.encoder, plan.language, workload.held_out)] if plan else []
    data = {NEUTRAL_TEXT: "builtin"} if plan else {}
    for category in sorted({item.category for item in workload.items}):
        own = [item for item in workload.items if item.category == category]
        probes.append(corpus_probe(engine.encoder, category, own))
        data[CORPUS] = workload.corpus.source.name
    for sample in workload.samples:
        probes.append(sample.probe(engine.encoder))
        data[sample.source] = ", ".join(
            dict.fromkeys(s.origin for s in workload.samples if s.source == sample.source)
        )
    measurements = [found for probe in probes for found in measure(engine, probe, plan)]
    generations = sample_generations(engine, plan) if plan and workload.generations else []
    if plan:
        measurements = _with_controls(engine, probes, measurements, plan, workload.controls)
        measurements = [_with_prediction(found, plan) for found in measurements]
    if earlier:
        merged: dict[object, Measurement] = {}
        for found in (*earlier.measurements, *measurements):
            key = (found.source, found.category, found.metric)
            if key not in merged or found.rows >= merged[key].rows:
                merged[key] = found
        measurements, data = list(merged.values()), earlier.data | data
        generations = generations or earlier.generations
    return Report(
        plan_digest=plan.digest if plan else None,
        dtype=engine.dtype_name,
        device=engine.device.type,
        data=data,
        measurements=measurements,
        verdicts=judge(measurements, plan) if plan and workload.held_out else [],
        retention=retention(measurements),
        generations=generations,
    )


def sample_generations(engine: Engine, plan: Plan) -> list[Generation]:
    """Always the first bundled pairs of the targeted categories, so never picked by outcome."""
    categories = [name for name in plan.categories if name in CATEGORIES] or CATEGORIES
    pairs = builtin_pairs(plan.language)
    each = 2 if len(categories) <= 2 else 1
    chosen = [pair for name in categories for pair in [p for p in pairs if p.category == name][:each]]
    prompts = [prompt for pair in chosen for prompt in (pair.prompt_1, pair.prompt_2)]
    room = engine.encoder.max_length - max(map(len, engine.encoder.encode(prompts)))
    return side_by_side(engine, plan, prompts, min(NEW_TOKENS, room), chat=False) if room > 0 else []


def side_by_side(
    engine: Engine, plan: Plan, prompts: Sequence[str], new_tokens: int, chat: bool | None, temperature: float = 0.0
) -> list[Generation]:
    base, pruned = (
        generate(engine, prompts, mask, new_tokens, chat, temperature)
        for mask in ((), engine.layout.numbers(plan.neurons))
    )
    return [Generation(prompt=p, base=b, pruned=a) for p, b, a in zip(prompts, base, pruned, strict=True)]


def _with_controls(
    engine: Engine, probes: Sequence[Probe], measurements: list[Measurement], plan: Plan, count: int
) -> list[Measurement]:
    """Outside the targeted categories they run only for a clear fall: elsewhere they could change no verdict."""
    falls = [found for found in clear_changes(measurements) if distance(found) < 0]
    metrics = ((probe, metric) for probe in probes for metric in probe.metrics)
    return [
        found.model_copy(update={"controls": measure_controls(engine, probe, metric, plan, count)})
        if found.p_value is not None and (found.category in plan.categories or found in falls)
        else found
        for (probe, metric), found in zip(metrics, measurements, strict=True)
    ]


def _with_prediction(found: Measurement, plan: Plan) -> Measurement:
    is_gap = found.source == CORPUS and found.role == "primary" and found.category in plan.categories
    if not (is_gap and found.before and plan.point):
        return found
    intercept, slope = plan.point.forecast
    return found.model_copy(update={"predicted": intercept + slope * found.before.value})
