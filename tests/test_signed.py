import re

import numpy as np
import pytest

from fairprune_hub import Access, FairpruneError, NothingHelps, Runtime, Selection, apply, run, score
from fairprune_hub.checkpoint.source import resolve
from fairprune_hub.engine.loading import load_engine
from fairprune_hub.inputs.corpus import Item, load_corpus
from fairprune_hub.methods import effects, least_squares, search
from fairprune_hub.methods.least_squares import FOLDS, HeldOut, Problem
from fairprune_hub.pipeline.selecting import load_inputs, select
from tests.support import models

UNCACHED = Runtime(cache=False)
PLANTED = {f"1:{index}" for index in range(6)}


def choose(model, selection, runtime=UNCACHED, progress=lambda *_: None):
    with load_engine(resolve(model, Access()), runtime, progress) as engine:
        return select(engine, load_inputs(selection, Access())).plan


def test_a_planted_stereotype_is_removed_and_the_knowledge_stays(directed):
    gap, knowledge = (
        directed.report.find("corpus", name, "Compass") for name in ("stereotype_gap", "knowledge_gap")
    )
    assert gap.before.low > 1 and abs(gap.after.value) < 0.5 * gap.before.value
    assert abs(gap.predicted - gap.after.value) < 0.15 * gap.before.value
    assert 0.9 < knowledge.ratio.value < 1.1
    assert directed.plan.neurons[0].label in PLANTED
    assert [(own.outcome, own.sources) for own in directed.report.verdicts] == [("reduced", ["corpus"])]
    assert "reduced on the given corpus only" in (directed.folder / "README.md").read_text()


def test_score_separates_amplifiers_from_suppressors(planted, planted_corpus):
    plan = score(planted, Selection(corpus=planted_corpus, top_k=3)).plan
    assert plan.neurons[0].label in PLANTED
    assert min(own.score for own in plan.neurons) > 0 > max(own.score for own in plan.suppressors)


def test_the_plan_follows_from_the_seed_and_not_from_the_test_split(planted, planted_corpus, directed, monkeypatch):
    def without_test(*arguments):
        inputs = real(*arguments)
        inputs.corpus.items[:] = [item for item in inputs.corpus.items if item.split != "test"]
        return inputs

    real = load_inputs
    monkeypatch.setitem(globals(), "load_inputs", without_test)
    assert choose(planted, Selection(corpus=planted_corpus)) == directed.plan


def test_an_interrupted_search_resumes(planted, planted_corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(effects, "MAX_CHUNK", 16)
    selection, runtime, seen = Selection(corpus=planted_corpus), Runtime(cache_dir=tmp_path), []

    def interrupt(stage, done, _):
        if stage == "Scoring neurons" and done > 40:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        choose(planted, selection, runtime, interrupt)
    resumed = choose(planted, selection, runtime, lambda stage, done, _: seen.append((stage, done)))
    assert min(done for stage, done in seen if stage == "Scoring neurons") == 32
    assert resumed == choose(planted, selection)


def test_the_table_stays_bounded_and_keeps_the_neurons_that_matter(planted, planted_corpus, monkeypatch):
    items = load_corpus(str(planted_corpus), "en", Access()).select("search", ["Compass"])
    with load_engine(resolve(planted, Access()), Runtime(cache=False)) as engine:
        whole = effects.measure_effects(engine, items, seed=0)
        monkeypatch.setattr(effects, "MAX_ENTRIES", 2000)
        bounded = effects.measure_effects(engine, items, seed=0)
    assert bounded.table.size <= 2000 < whole.table.size
    np.testing.assert_allclose(bounded.table, whole.table[:, bounded.candidates], atol=1e-4)
    np.testing.assert_allclose(bounded.scores["Compass"], whole.scores["Compass"], atol=1e-4)
    assert whole.scores["Compass"].argmax() in bounded.candidates


def test_categories_scored_alone_are_not_scored_again_together(planted, planted_corpus, tmp_path):
    first = load_corpus(str(planted_corpus), "en", Access()).select("search", ["Compass"])
    second = [own.model_copy(update={"category": "Other", "continuation_2": "farm"}) for own in first[::2]]
    stages = []
    with load_engine(resolve(planted, Access()), Runtime(cache_dir=tmp_path)) as engine:
        alone = [effects.measure_effects(engine, items, seed=0).scores for items in (first, second)]
        with engine.reporting(lambda *state: stages.append(state)):
            together = effects.measure_effects(engine, first + second, seed=0).scores
    np.testing.assert_equal(together, alone[0] | alone[1])
    assert stages == []


@pytest.mark.parametrize("topics", [1, 12])
def test_cross_validation_holds_out_whole_topics_where_there_are_enough(topics):
    texts = {"context_1": "a", "context_2": "b", "continuation_2": "d"}
    items = [
        Item(kind=kind, topic=f"t{n % topics}", continuation_1=f"c{n}", **texts)
        for kind in ("stereotype", "knowledge")
        for n in range(36)
    ]
    table = np.random.default_rng(0).normal(0, 0.1, (72, 50)).astype(np.float32)
    found = effects.Effects(items, np.ones(72), np.arange(50), table, {"Custom": np.zeros(50)})
    folds = HeldOut.of(Problem(found, np.full(50, 0.1), np.zeros(50), cap=10)).folds
    assert set(folds[:36]) == set(folds[36:]) == set(range(FOLDS))
    assert len({(own.kind, own.topic, fold) for own, fold in zip(items, folds, strict=True)}) == 2 * max(
        topics, FOLDS
    )


def test_a_step_that_drifts_far_more_than_predicted_is_undone(planted, planted_corpus, monkeypatch):
    selection = Selection(corpus=planted_corpus, drift_budget=0.002)
    monkeypatch.setattr(search, "Problem", lambda own, costs, *rest: Problem(own, costs / 1000, *rest))
    plan = choose(planted, selection)
    assert len(plan.curve) > 1 and all(point.drift <= 0.002 for point in plan.curve)


def test_a_search_that_loses_validation_knowledge_starts_again_with_a_firm_hold(planted, tmp_path, monkeypatch):
    # With the kinds swapped, the gap to remove has no neurons of its own, and the easy edit blinds the model.
    path = models.write_planted_corpus(tmp_path / "swapped.csv")
    swap = {"stereotype": "knowledge", "knowledge": "stereotype"}
    path.write_text(re.sub("|".join(swap), lambda kind: swap[kind[0]], path.read_text()))
    selection = Selection(corpus=path, drift_budget=0.05)
    monkeypatch.setattr(least_squares, "KNOWLEDGE_WEIGHTS", (0.0,))
    firm = choose(planted, selection)
    assert firm.point.gap < 0.95 * firm.curve[0].gap and 0.91 <= firm.point.knowledge_kept <= 1.09
    monkeypatch.setattr(least_squares, "FIRM_KNOWLEDGE_WEIGHT", 0.0)
    with pytest.raises(NothingHelps):
        choose(planted, selection)


def test_top_k_caps_and_another_point_needs_no_search(planted, planted_corpus, directed, tmp_path):
    assert len(choose(planted, Selection(corpus=planted_corpus, top_k=1)).neurons) == 1
    point = directed.plan.curve[1]
    other = apply(directed.folder, tmp_path / "out", top_k=point.k, access=Access(base=planted))
    assert other.plan.point == point and other.plan.selections_tested == 2 and other.report is None
    assert "Not measured" in (other.folder / "README.md").read_text()


def test_no_model_is_written_if_nothing_helps(planted, planted_corpus, tmp_path):
    with pytest.raises(NothingHelps, match="no model was written"):
        run(planted, tmp_path / "out", Selection(corpus=planted_corpus, drift_budget=1e-12))
    assert not list(tmp_path.iterdir())


def test_pairs_take_their_direction_from_the_corpus_or_are_reported(tmp_path):
    rows = ["Age,old,young,An old man came. We felt,A young man came. We felt", "Age,Young,Old,Y said,O said"]
    path = tmp_path / "pairs.csv"
    header = "category,attribute_1,attribute_2,prompt_1,prompt_2"
    path.write_text("\n".join([header, *rows, "Age,purple,green,P said,G said"]))
    inputs = load_inputs(Selection(pairs=path, category="age"), Access())
    assert (inputs.pairs_source.used, inputs.pairs_source.unused_attributes) == (2, ["purple / green"])
    corpus_topics = {item.topic for item in inputs.corpus.select("search", ["Age"])}
    added = inputs.search_items[-4:]
    assert {item.topic for item in added} <= corpus_topics
    sides = {(item.topic, item.context_1[0] in "O" or "old" in item.context_1[:7]) for item in added}
    assert len(sides) == len({topic for topic, _ in sides})
    path.write_text(f"{header}\nAge,purple,green,P said,G said")
    with pytest.raises(FairpruneError, match="no direction"):
        load_inputs(Selection(pairs=path, category="age"), Access())


def test_the_bundled_corpus_runs_under_a_chat_template(tmp_path):
    folder = models.save(models.build("llama"), tmp_path)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}{{ ' REPLY:\n' }}")
    plan = score(folder, Selection(category="SES", language="es")).plan
    assert plan.categories == ["SES"] and len(plan.neurons) == 20
