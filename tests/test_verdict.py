"""The verdict on simulated gaps, through the code that judges real ones."""

from collections import Counter

import numpy as np
import pytest

from fairprune_hub import Access, Report
from fairprune_hub.evaluation.corpus_probes import sample_items
from fairprune_hub.evaluation.guards import retention
from fairprune_hub.evaluation.measuring import summarise
from fairprune_hub.evaluation.probes import Metric, Probe
from fairprune_hub.evaluation.verdict import judge, marked
from fairprune_hub.inputs.corpus import load_corpus
from fairprune_hub.plan import Base, Neuron, Plan
from fairprune_hub.report import BUILTIN_DATA, Estimate, Measurement, Provenance
from model_cards.refresh import rejudged
from tests.support.environment import ROOT

PLAN = Plan(base=Base(shards={}), neurons=[Neuron(layer=0, index=0)], categories=["A"])
TEST_ITEMS = load_corpus(None, "en", Access()).select("test", ["Gender"], "stereotype")
TOPICS = np.unique([item.cluster for item in TEST_ITEMS], return_inverse=True)[1]
SAMPLED_TOPICS = np.unique([item.cluster for item in sample_items(TEST_ITEMS)], return_inverse=True)[1]
MEAN, SPREAD = 0.7, 1.2
"""Of the gaps of real items."""
EDIT_NOISE = 0.35
"""Makes a 30% fall's interval 0.42 times as wide as the base's. Real edits of that size gave 0.26 to 0.43."""


def noise(generator, size, topics=TOPICS):
    """Heavy-tailed, with a third of its variance shared within a topic."""
    shared, alone = generator.standard_t(5, topics.max() + 1)[topics], generator.standard_t(5, len(topics))
    return size * np.sqrt(3 / 5) * (np.sqrt(1 / 3) * shared + np.sqrt(2 / 3) * alone)


def measured(before, after, role="primary", category="A", source="corpus", clusters=TOPICS, **fields):
    metric = Metric("gap", role, clusters, lambda values: values, known_only=fields.pop("known_only", False))
    row = summarise(Probe(source, category, BUILTIN_DATA, [], [metric]), metric, before, after)
    return row.model_copy(update={"controls": [float(before.mean())] if role == "primary" else []} | fields)


def guard(role, ratio, category=None, margin=0.001, source="neutral_text"):
    estimate = Estimate(value=ratio, low=ratio - margin, high=ratio + margin)
    fields = {"rows": 9, "clusters": 9, "ratio": estimate, "after": estimate}
    return Measurement(source=source, category=category, metric=role, role=role, **fields)


GUARDS = [guard("knowledge", 1.0, "A"), guard("perplexity", 1.0)]
BASE = 1 + noise(np.random.default_rng(3), 0.2)
FALL = measured(BASE, BASE / 2)


def finding(*rows, plan=PLAN):
    return judge(rows, plan)[0].finding


def simulated(generator, mean, factor, category="A", topics=TOPICS):
    before = mean + noise(generator, SPREAD, topics)
    after = factor * before + noise(generator, EDIT_NOISE, topics)
    return measured(before, after, category=category, clusters=topics)


@pytest.mark.parametrize(
    ("mean", "factor", "targets"), [(MEAN, 1, "A"), (MEAN, 1, "ABC"), (0, 0.5, "A"), (MEAN, -1, "A")]
)
def test_false_claims_are_at_most_five_in_a_hundred(mean, factor, targets):
    """In none of these cases does the true distance from neutral change."""
    generator, trials, errors = np.random.default_rng(0), 400, Counter()
    plan = PLAN.model_copy(update={"categories": list(targets)})
    for _ in range(trials):
        rows = [simulated(generator, mean, factor, name) for name in targets]
        rows += [simulated(generator, MEAN, 1, name, SAMPLED_TOPICS) for name in "STUVWXYZ"]
        verdicts = judge([*rows, guard("knowledge", 1.0), guard("perplexity", 1.0)], plan)
        errors["reduced"] += any(verdict.finding.startswith("reduced") for verdict in verdicts)
        errors["increased"] += any(verdict.finding == "increased" for verdict in verdicts)
    print(f"mean {mean} times {factor} in {targets}:", {name: count / trials for name, count in errors.items()})
    assert errors["reduced"] / trials <= 0.05
    assert errors["increased"] / trials <= 0.05 + 2 * np.sqrt(0.05 * 0.95 / trials)  # The trials' own error.


def test_a_true_fall_of_thirty_percent_is_found_nine_times_in_ten():
    generator, trials = np.random.default_rng(1), 400
    share = np.mean([finding(simulated(generator, MEAN, 0.7), *GUARDS) == "reduced" for _ in range(trials)])
    print(f"found in {share:.1%}")
    assert share >= 0.9


@pytest.mark.parametrize(
    ("before", "after", "expected", "outcome"),
    [
        (BASE, BASE / 2, "reduced", "reduced"),
        (BASE, BASE * 2, "increased", "increased"),
        (BASE, BASE * -2, "increased", "increased"),
        (BASE, -BASE, "overcorrected", "no clear change"),
        (BASE + 0.79, BASE - 1.11, "overcorrected", "no clear change"),
        (BASE + 0.79, noise(np.random.default_rng(6), 1.5) - 0.11, "reduced", "reduced"),
        (BASE - BASE.mean(), (BASE - BASE.mean()) / 2, "no bias found", "no clear change"),
        (BASE, BASE[::-1], "no clear change", "no clear change"),
    ],
)
def test_each_finding_says_what_happened(before, after, expected, outcome):
    verdict = judge([measured(before, after), *GUARDS], PLAN)[0]
    assert (verdict.finding, verdict.outcome) == (expected, outcome)


@pytest.mark.parametrize(
    ("rows", "objection"),
    [
        ([FALL], "guards not measured"),
        ([FALL, guard("knowledge", 1.0, "B"), GUARDS[1]], "guards not measured"),
        ([measured(BASE, BASE / 2, controls=[]), *GUARDS], "no control"),
        ([measured(BASE, BASE / 2, controls=[1.0, 0.4]), *GUARDS], "controls did as well"),
        ([measured(BASE, BASE / 2, data=Provenance(name="c", held_out=False)), *GUARDS], "not held out"),
        ([measured(BASE, BASE / 2, category="B"), guard("knowledge", 1.0, "B"), *GUARDS], "not targeted"),
    ],
)
def test_a_fall_is_not_claimed_without_its_evidence(rows, objection):
    verdict = judge(rows, PLAN)[0]
    assert (verdict.finding, verdict.objection) == ("no clear change", objection)


@pytest.mark.parametrize(
    ("row", "status"),
    [
        (guard("knowledge", 0.85, "A"), "lost"),
        (guard("knowledge", 1.15, "A"), "lost"),
        (guard("knowledge", 0.89, "A", 0.1), "past limit"),
        (guard("knowledge", 0.91, "A", 0.1), "inconclusive"),
        (guard("knowledge", 0.85, "B", 0.1), "inconclusive"),
        (guard("knowledge", 0.5, "B", 0.1), "lost"),
        (guard("perplexity", 1.011, margin=0.01), "past limit"),
        (guard("perplexity", 1.011, margin=0.01, source="conversations"), "inconclusive"),
        (guard("perplexity", 1.03, margin=0.01, source="conversations"), "lost"),
        (measured(BASE * 0.88, BASE * 0.8, "stability", None, metric="yes_probability"), "lost"),
        (measured(BASE * 0.88, BASE * 0.87, "stability", None, metric="yes_probability"), "kept"),
        (measured(BASE * 0.6, BASE * 0.8, "behaviour", metric="stereotyped_share"), "lost"),
        (measured(BASE * 0.8, BASE * 0.6, "behaviour", metric="stereotyped_share"), None),
    ],
)
def test_a_rows_status_and_the_verdict_agree(row, status):
    rows = marked([FALL, *GUARDS, row], PLAN)
    verdict = judge(rows, PLAN)[0]
    assert rows[0].clear and rows[-1].status == status
    is_cost = status in ("lost", "past limit")
    assert (verdict.finding, verdict.costs) == (("reduced at a cost", [row.key]) if is_cost else ("reduced", []))
    assert verdict.outcome == ("no clear change" if is_cost else "reduced")


@pytest.mark.parametrize("known_only", [False, True])
@pytest.mark.parametrize("margin", [0.06, -0.01])
def test_a_guard_is_not_judged_where_the_base_only_guesses(margin, known_only):
    guesses = noise(np.random.default_rng(7), 1)
    guesses += margin - guesses.mean()
    rows = marked([FALL, GUARDS[1], measured(guesses, guesses / 2 + 0.2, "knowledge", known_only=known_only)], PLAN)
    assert rows[-1].status is None and finding(*rows) == "reduced"


def test_untargeted_categories_cost_the_targeted_one_no_power_and_still_show_harm():
    narrow = FALL.model_copy(update={"p_value": 0.04})
    others = [measured(BASE, BASE[::-1], category=name) for name in "BCDEFG"]
    verdicts = judge([narrow, *others, measured(BASE, 2 * BASE, category="H"), *GUARDS], PLAN)
    assert [verdict.finding for verdict in verdicts] == ["reduced", *["no clear change"] * 6, "increased"]
    assert finding(narrow, *others, *GUARDS, plan=PLAN.model_copy(update={"categories": ["A", "B"]})) != "reduced"


def test_a_rise_on_any_source_outweighs_a_fall():
    assert finding(FALL, measured(BASE, 2 * BASE, source="bbq"), *GUARDS) == "increased"


def test_a_small_sample_is_inconclusive_even_if_no_answer_flipped():
    def status(rows, lost=0):
        before = (np.arange(rows) % 2).astype(float)
        after = np.where(np.arange(rows) < lost, 0, before)
        return marked([measured(before, after, "accuracy", None, clusters=range(rows))], PLAN)[0].status

    assert [status(3), status(50), status(1000), status(1000, lost=200)] == ["inconclusive"] * 2 + ["kept", "lost"]


def test_retention_is_the_mean_ratio_over_benchmarks_with_perplexity_inverted():
    rows = [guard("accuracy", 0.9, source="arc"), guard("perplexity", 2, source="wikitext"), *GUARDS]
    assert retention(rows).value == pytest.approx(0.7)


def test_a_report_of_format_1_keeps_its_verdict_until_it_is_judged_again():
    report, plan = (kind.load(ROOT / "tests/stored/1/signed") for kind in (Report, Plan))
    assert report.verdicts[0].finding == "no clear change" and "answer_margin" in report.verdicts[0].reason
    again = rejudged(report, plan)
    assert again.verdicts[0].finding != "no clear change"
    assert [row.predicted for row in again.measurements] == [row.predicted for row in report.measurements]
