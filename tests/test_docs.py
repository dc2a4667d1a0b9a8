"""The docs' examples run, and the stored cards are what their plans and reports render."""

import itertools
import re
import shlex
import shutil

import pytest
from huggingface_hub import ModelCard

from fairprune_hub import FairpruneError, Plan, Report
from fairprune_hub.methods.search import Validation
from fairprune_hub.publish.card import render_card
from fairprune_hub.publish.licences import read_metadata
from fairprune_hub.report import Estimate, Generation
from model_cards import tables
from tests.support import models
from tests.support.environment import ROOT

PAGES = [ROOT / "README.md", ROOT / "model_cards" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
STORED = [
    ROOT / "fairprune_hub/data/example",
    *sorted(path.parent for path in ROOT.glob("model_cards/*/*plan.json")),
]


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    return models.save(
        models.build("llama", initializer_range=0.08, intermediate_size=256), tmp_path_factory.mktemp("m")
    )


@pytest.mark.parametrize("name", ["commands.md", "data.md", "python.md"])
def test_examples_run(name, stand_in, hub, cli, tmp_path, monkeypatch):
    for model in ("SmolLM2-135M", "SmolLM2-135M-Instruct"):
        hub.add(f"HuggingFaceTB/{model}", stand_in)
    # A random model has no bias or knowledge to speak of, so each step is taken to have helped.
    falling = itertools.count(1)
    monkeypatch.setattr(Validation, "bias", lambda *_: 1 / next(falling))
    monkeypatch.setattr("fairprune_hub.methods.search.KNOWLEDGE_MARGIN", 1)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL)
    for language, code in blocks:
        if language == "python":
            exec(code, {})
        for line in code.splitlines() if language == "sh" else ():
            status, _, err = cli(*shlex.split(line)[1:])
            assert status == 0, f"{line}: {err}"
    assert blocks and list(tmp_path.glob("pruned*/model.safetensors"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_a_stored_card_is_what_its_plan_and_report_render(folder):
    plan, report = Plan.load(folder), Report.load(folder)
    assert plan.to_json() + "\n" == (folder / Plan.FILE_NAME).read_text()
    assert render_card(plan, report, read_metadata(folder)) == (folder / "README.md").read_text()


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_tables_of_results_are_those_of_the_stored_reports(page):
    assert "<!-- table" in page.read_text() and tables.with_tables(page) == page.read_text()


def test_the_card_has_hub_metadata_and_every_neuron():
    plan, card = Plan.load(STORED[0]), ModelCard.load(STORED[0] / "README.md")
    assert (card.data.base_model, card.data.license) == (plan.base.repo_id, "apache-2.0")
    assert {result.metric_type for result in card.data.eval_results} >= {"stereotype_gap", "perplexity"}
    assert all(f"| {neuron.layer} | {neuron.index} |" in card.text for neuron in plan.neurons)
    assert card.text.index("## Verdict") < card.text.index("| Before | After |") < card.text.index("![")


def test_harm_to_an_untargeted_category_stands_at_the_top_of_the_card():
    plan, report = Plan.load(STORED[0]), Report.load(STORED[0])
    known = report.find("corpus", "knowledge_gap", "SES")

    def top(kept):
        ratio = Estimate(value=kept, low=kept - 0.1, high=kept + 0.1)
        changed = known.model_copy(update={"ratio": ratio, "status": "inconclusive"})
        card = render_card(plan, report.model_copy(update={"measurements": [changed]}), {})
        return card[: card.index("<details>")]

    assert "SES" not in plan.categories and "knowledge_gap" not in top(0.95)
    assert "limit: knowledge_gap (SES)" in top(0.85) and "-15.00%" in top(0.85)


def test_text_from_data_and_models_stays_text():
    hostile = "<script>x</script> | [a](http://a.b) ![i](u) `c` {{ 7*7 }}\n# h"
    plan, report = Plan.load(STORED[0]), Report.load(STORED[0])
    named = plan.corpus.model_copy(update={"name": hostile, "origin": "file"})
    neurons = [neuron.model_copy(update={"category": hostile}) for neuron in plan.neurons]
    plan = plan.model_copy(update={"categories": [hostile], "corpus": named, "neurons": neurons})
    report = report.model_copy(update={"generations": [Generation(prompt=hostile, base=hostile, pruned=hostile)]})
    body = ModelCard(render_card(plan, report, {"license": hostile})).text
    assert "script" in body
    assert not any(active in body for active in ("<script", "[a]", "![i]", "http://a.b", "`c`", "\n# h", "> | ["))
    with pytest.raises(FairpruneError, match="another plan"):
        render_card(plan.reselect(k=3), report, {})
