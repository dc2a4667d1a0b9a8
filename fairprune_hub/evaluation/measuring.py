"""Runs probes on the base, the pruned model and random controls, and puts intervals on the changes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fairprune_hub.checkpoint.layout import Layout
from fairprune_hub.engine.core import Engine
from fairprune_hub.engine.likelihoods import Likelihoods, likelihoods, likelihoods_under
from fairprune_hub.evaluation.probes import Metric, Probe
from fairprune_hub.evaluation.statistics import LEVEL, Resampled, distance_p_value, resample
from fairprune_hub.evaluation.verdict import distance, retention_status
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


def measure(engine: Engine, probe: Probe, plan: Plan | None, controls: int) -> list[Measurement]:
    name = f"{probe.source} {probe.category or ''}".strip()
    if plan is None:
        alone = likelihoods(engine, probe.requests, stage=name)
        return [summarise(probe, metric, alone) for metric in probe.metrics]
    before, after = likelihoods_under(engine, probe.requests, [(), engine.layout.numbers(plan.neurons)], name)
    results = []
    for metric in probe.metrics:
        found = summarise(probe, metric, before, after)
        # Elsewhere a control could not change the verdict.
        if found.p_value is not None and (
            probe.category in plan.categories or (found.p_value <= LEVEL and distance(found) < 0)
        ):
            requests, values = [probe.requests[position] for position in metric.needs], []
            masks = random_masks(engine.layout, plan, controls)
            for control in likelihoods_under(engine, requests, masks, f"{name}: random controls"):
                mixed = before.values.copy()
                mixed[metric.needs] = control.values
                values.append(float(metric.aggregate(metric.rows(Likelihoods(mixed, before.greedy)))))
            found = found.model_copy(update={"controls": values})
        status = retention_status(found, plan.drift_budget)
        results.append(found.model_copy(update={"status": status}))
    return results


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
