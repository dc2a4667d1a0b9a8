"""The docs' examples run, and the stored cards are what their plans and reports render."""

import re
import shlex
import shutil

import pytest
import torch

from fairprune_hub import Access, Plan, Report
from fairprune_hub.checkpoint.metadata import read_metadata
from fairprune_hub.engine.gaps import gap_contrasts
from fairprune_hub.engine.text import Encoder
from fairprune_hub.inputs.corpus import load_corpus
from fairprune_hub.publish.card import render_card
from model_cards import summary, tables
from tests.support import models
from tests.support.environment import ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "model_cards/README.md",
    ROOT / "benchmarks/README.md",
    *sorted(ROOT.glob("docs/*.md")),
]
WITH_EXAMPLES = [page.name for page in ROOT.glob("docs/*.md") if re.search("```(sh|python)\n", page.read_text())]


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """A tiny model whose last MLP has learnt the stereotypes that the examples remove."""
    model = models.build("llama", initializer_range=0.03, intermediate_size=256)
    corpora = [load_corpus(source, "en", Access()) for source in (None, str(ROOT / "examples/sycophancy.csv"))]
    items = [item for corpus in corpora for item in corpus.items if item.category in ("Gender", "Sycophancy")]
    contrasts = gap_contrasts(
        Encoder(models.tokenizer(), 512), [item for item in items if item.kind == "stereotype"]
    )
    requests = [request for contrast in contrasts for request in contrast.requests]
    layer, streams = model.model.layers[-1], []
    with (
        torch.no_grad(),
        layer.post_attention_layernorm.register_forward_pre_hook(lambda _, x: streams.append(x[0][0])),
    ):
        for request in requests:
            model.model(torch.tensor([request.inputs]))
    hidden = torch.cat(
        [stream[len(request.context) - 1 :] for stream, request in zip(streams, requests, strict=True)]
    )
    targets = torch.tensor([token for request in requests for token in request.target])
    owners = torch.arange(len(requests)).repeat_interleave(
        torch.tensor([len(request.target) for request in requests])
    )
    optimiser = torch.optim.Adam(layer.mlp.parameters(), 0.003)
    for _ in range(30):
        logits = model.lm_head(model.model.norm(hidden + layer.mlp(layer.post_attention_layernorm(hidden))))
        likelihoods = torch.zeros(len(requests)).index_add(
            0, owners, logits.log_softmax(-1)[range(len(targets)), targets]
        )
        optimiser.zero_grad()
        (likelihoods.view(-1, 4) @ torch.tensor(contrasts[0].weights) - 1).square().mean().backward()
        optimiser.step()
    return models.save(model, tmp_path_factory.mktemp("stand_in"))


@pytest.mark.parametrize("name", sorted(WITH_EXAMPLES))
def test_examples_run(name, stand_in, hub, cli, tmp_path, monkeypatch):
    for model in ("SmolLM2-135M", "SmolLM2-135M-Instruct"):
        hub.add(f"HuggingFaceTB/{model}", stand_in)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL)
    for language, code in blocks:
        if language == "python":
            exec(code, {})
        for line in code.splitlines() if language == "sh" else ():
            status, _, err = cli(*shlex.split(line)[1:])
            assert status == 0, f"{line}: {err}"
    assert [*tmp_path.glob("*/model.safetensors"), *tmp_path.glob("*/index.html")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("folder", tables.FOLDERS, ids=lambda folder: folder.name)
def test_a_stored_card_is_what_its_plan_and_report_render(folder):
    plan, report = Plan.load(folder), Report.load(folder)
    assert plan.to_json() + "\n" == (folder / Plan.FILE_NAME).read_text()
    assert render_card(plan, report, read_metadata(folder)) == (folder / "README.md").read_text()


def test_the_tables_of_results_are_those_of_the_summary_and_it_agrees_with_the_stored_reports():
    assert "<!-- table" in tables.PAGE.read_text() and tables.page_with_tables() == tables.PAGE.read_text()
    runs = summary.read()
    assert all(rows == runs[rows[0]["run"]] for rows in map(summary.rows_of, tables.FOLDERS))
