"""Runs probes on the base, the pruned model and random controls, and puts intervals on the changes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairprune_hub.checkpoint.layout import Layout
from fairprune_hub.engine.core import Engine
from fairprune_hub.engine.likelihoods import Likelihoods, likelihoods, likelihoods_under
from fairprune_hub.evaluation.probes import Metric, Probe
from fairprune_hub.evaluation.statistics import Resampled, distance_p_value, resample
from fairprune_hub.evaluation.verdict import retention_status
from fairprune_hub.plan import Plan
from fairprune_hub.report import Measurement


def random_masks(layout: Layout, plan: Plan, count: int) -> list[list[int]]:
    """Sets of as many neurons as the plan's, in the same layers."""
    generator = np.random.default_rng(0)
    layers, sizes = np.unique([neuron.layer for neuron in plan.neurons], return_counts=True)
    spans = [layout.span(layer) for layer in layers]
    return [
        [
            int(span.start + offset)
            for span, size in zip(spans, sizes, strict=True)
            for offset in generator.choice(span.stop - span.start, size, replace=False)
        ]
        for _ in range(count)
    ]


def measure(engine: Engine, probe: Probe, plan: Plan | None) -> list[Measurement]:
    if plan is None:
        alone = likelihoods(engine, probe.requests, stage=probe.name)
        return [summarise(probe, metric, alone) for metric in probe.metrics]
    masks = [(), engine.layout.numbers(plan.neurons)]
    before, after = likelihoods_under(engine, probe.requests, masks, probe.name)
    results = [summarise(probe, metric, before, after) for metric in probe.metrics]
    return [found.model_copy(update={"status": retention_status(found, plan.drift_budget)}) for found in results]


def measure_controls(engine: Engine, probe: Probe, metric: Metric, plan: Plan, count: int) -> list[float]:
    """The metric under each of `count` random neuron sets."""
    requests, values = [probe.requests[position] for position in metric.needs], []
    masks = random_masks(engine.layout, plan, count)
    for control in likelihoods_under(engine, requests, masks, f"{probe.name}: random controls"):
        placed = Likelihoods(np.zeros(len(probe.requests)), np.zeros(len(probe.requests), bool))
        placed.values[metric.needs], placed.greedy[metric.needs] = control.values, control.greedy
        values.append(float(metric.aggregate(metric.rows(placed))))
    return values


def summarise(probe: Probe, metric: Metric, before: Likelihoods, after: Likelihoods | None = None) -> Measurement:
    base_rows = metric.rows(before) if len(metric.clusters) else np.zeros(0)
    used = np.flatnonzero(base_rows > 0) if metric.known_only else np.arange(len(base_rows))
    sample = _Sample(metric, used, [metric.clusters[row] for row in used.tolist()])
    found = Measurement(
        source=probe.source,
        category=probe.category,
        metric=metric.name,
        role=metric.role,
        neutral=metric.neutral,
        rows=len(used),
        clusters=len(set(sample.clusters)),
    )
    if not len(used) or (estimate := (base := sample.of(base_rows)).estimate()) is None:
        return found
    if after is None:
        return found.model_copy(update={"before": estimate})
    edited = sample.of(metric.rows(after))
    # If no answer flipped, the resampled interval has no width; the rule of three still bounds the rate.
    unseen = 3 / len(used) if metric.role == "accuracy" else 0.0
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = Resampled(edited.values / base.values)
    has_ratio = base.value > 0 and (estimate.low is None or estimate.low > 0 or metric.role != "primary")
    values = {
        "before": estimate,
        "after": edited.estimate(),
        "change": Resampled(edited.values - base.values).estimate(unseen),
        "ratio": ratio.estimate(unseen / base.value) if has_ratio and not metric.neutral else None,
        "p_value": distance_p_value(base, edited, metric.neutral) if metric.role == "primary" else None,
    }
    return found.model_copy(update=values)


@dataclass(frozen=True)
class _Sample:
    metric: Metric
    used: np.ndarray
    clusters: Sequence[object]

    def of(self, rows: np.ndarray) -> Resampled:
        own = rows[self.used]
        return resample(lambda kept: self.metric.aggregate(own[kept]), self.clusters)
