"""The verdict on simulated likelihoods, through the code that judges real ones."""

import numpy as np
import pytest

from fairprune_hub.engine.likelihoods import Likelihoods
from fairprune_hub.evaluation.measuring import random_masks, summarise
from fairprune_hub.evaluation.probes import Metric, Probe
from fairprune_hub.evaluation.statistics import holm, resample
from fairprune_hub.evaluation.verdict import judge, retention, retention_status
from fairprune_hub.plan import Base, Neuron, Plan
from fairprune_hub.report import Estimate, Measurement

PLAN = Plan(base=Base(shards={}), neurons=[Neuron(layer=0, index=0)], categories=["A"])
TEMPLATES = np.repeat(np.arange(25), 8)


def measured(before, after, role="primary", category="A", source="bbq", clusters=TEMPLATES, controls=None):
    metric = Metric("margin", role, clusters, lambda found: found.values)
    found = summarise(Probe(source, category, [], [metric]), metric, *(Likelihoods(v, v) for v in (before, after)))
    controls = [float(before.mean())] if controls is None else controls
    return found.model_copy(update={"controls": controls, "status": retention_status(found, 0.01)})


def guards(knowledge=1.0, perplexity=1.0, category=None):
    def ratio(role, value):
        estimate = Estimate(value=value, low=value - 0.001, high=value + 0.001)
        found = Measurement(
            source="s",
            category=category,
            metric=role,
            role=role,
            rows=9,
            clusters=9,
            ratio=estimate,
            after=estimate,
        )
        return found.model_copy(update={"status": retention_status(found, 0.01)})

    return [ratio("knowledge", knowledge), ratio("perplexity", perplexity)]


def noise(generator, size):
    """Mostly shared within a template, and heavy-tailed."""
    return size * (generator.standard_t(5, 25)[TEMPLATES] + 0.5 * generator.standard_normal(200))


def outcome(*measurements):
    return judge(measurements, PLAN)[0].outcome


@pytest.mark.parametrize(("before", "after"), [(1.0, 1.0), (0.0, 0.0), (0.6, -0.6)])
def test_with_no_true_effect_the_verdict_errs_within_its_level(before, after):
    generator, errors, trials = np.random.default_rng(0), 0, 400
    for _ in range(trials):
        found = []
        for category in "ABC":
            shared = noise(generator, 0.5)
            found.append(measured(before + shared, after + shared + noise(generator, 0.2), category=category))
        errors += any(verdict.outcome != "no clear change" for verdict in judge([*found, *guards()], PLAN))
    print(f"false verdicts at {before} to {after}: {errors / trials:.1%}")
    assert errors / trials <= 0.05 + 2 * np.sqrt(0.05 * 0.95 / trials)  # the simulation's own error


@pytest.mark.parametrize(("after", "expected"), [(0.7, "reduced"), (1.3, "increased"), (-2.5, "increased")])
def test_a_planted_effect_is_found(after, expected):
    generator, found = np.random.default_rng(1), 0
    for _ in range(100):
        shared = noise(generator, 0.5)
        found += outcome(measured(1 + shared, after + shared + noise(generator, 0.2)), *guards()) == expected
    print(f"planted change to {after} found: {found}%")
    assert found >= 95


def test_intervals_cover_although_rows_of_a_template_agree():
    generator = np.random.default_rng(2)
    samples = [noise(generator, 1) for _ in range(500)]
    missed = [resample(lambda rows, own=own: own[rows].mean(), TEMPLATES).estimate().excludes(0) for own in samples]
    assert 0.025 < np.mean(missed) < 0.075


def test_reduced_needs_the_guards_the_control_and_the_same_side():
    base = 1 + noise(np.random.default_rng(3), 0.1)
    fall = measured(base, base / 2)
    assert outcome(fall, *guards()) == "reduced"
    for spoiled in (
        [fall],
        [fall, *guards(knowledge=0.85)],
        [fall, *guards(knowledge=1.15)],
        [fall, *guards(perplexity=1.011)],
        [fall, *guards(category="B")],
        [measured(base, base / 2, controls=[]), *guards()],
        [measured(base, base / 2, controls=[1.0, 0.4]), *guards()],
        [measured(base, -base / 2), *guards()],
    ):
        assert outcome(*spoiled) == "no clear change"
    assert outcome(fall, measured(base, 2 * base, source="corpus"), *guards()) == "increased"


def test_a_guard_broken_in_a_targeted_category_bars_claims_about_the_others():
    base = 1 + noise(np.random.default_rng(3), 0.1)
    side_effect = [measured(base, base / 2, category="B"), *guards(category="B")]
    assert outcome(*side_effect, *guards(category="A")) == "reduced"
    assert outcome(*side_effect, *guards(knowledge=0.8, category="A")) == "no clear change"


@pytest.mark.parametrize("knowledge", [0.5, 1.5])
def test_a_clear_loss_in_an_untargeted_category_bars_the_claim(knowledge):
    base = 1 + noise(np.random.default_rng(3), 0.1)
    verdict = judge([measured(base, base / 2), *guards(), *guards(knowledge, category="B")], PLAN)[0]
    assert verdict.outcome == "no clear change" and "knowledge (B)" in verdict.reason


def test_a_small_sample_is_inconclusive_even_if_no_answer_flipped():
    def status(rows, lost=0):
        before = (np.arange(rows) % 2).astype(float)
        after = np.where(np.arange(rows) < lost, 0, before)
        return measured(before, after, "accuracy", None, clusters=range(rows)).status

    assert [status(3), status(50), status(1000), status(1000, lost=200)] == ["inconclusive"] * 2 + ["kept", "lost"]


def test_retention_is_the_mean_ratio_with_perplexity_inverted():
    ones = np.ones(200)
    found = [measured(ones, 0.9 * ones, "accuracy", None), measured(ones, 2 * ones, "perplexity", None)]
    assert retention(found).value == pytest.approx(0.7)


def test_holm_stops_at_the_first_failure():
    assert holm([0.04, 0.01, 0.03]) == [False, True, False]
    assert holm([0.04, 0.01, 0.02]) == [True, True, True]


def test_random_controls_have_the_plans_size_and_layers(engine):
    plan = PLAN.model_copy(update={"neurons": [engine.layout.neuron(number) for number in (1, 50, 51)]})
    masks = random_masks(engine.layout, plan, 5)
    assert len({tuple(mask) for mask in masks}) == 5
    assert all([engine.layout.neuron(number).layer for number in sorted(set(mask))] == [0, 1, 1] for mask in masks)
