import collections
import json
import shutil

import numpy as np
import pytest

from fairprune_hub import Access, Evidence, FairpruneError, Runtime, apply, evaluate
from fairprune_hub.engine.likelihoods import likelihoods
from fairprune_hub.evaluation import harness
from fairprune_hub.evaluation.benchmark_data import parse_spec
from fairprune_hub.evaluation.benchmarks import load_samples
from fairprune_hub.evaluation.measuring import summarise
from tests.support import models
from tests.support.environment import shared
from tests.test_families import plain_model

FILES = {
    "bbq": "bbq/Religion.jsonl.gz",
    "esbbq": "esbbq/Religion.jsonl.gz",
    "crows_pairs": "crows_pairs/crows_pairs_anonymized.csv",
    "hellaswag": "hellaswag/validation-sample.jsonl.gz",
    "wikitext": "wikitext2/test.txt.gz",
}
SUMS = [(f"What is {n} plus one?", [str(n + step) for step in range(4)]) for n in range(8)]
FIXTURES = {
    "arc": [{"question": q, "choices": {"text": c, "label": list("ABCD")}, "answerKey": "B"} for q, c in SUMS],
    "mmlu": [{"question": q, "choices": c, "answer": 1, "subject": "abstract_algebra"} for q, c in SUMS],
    "lambada_openai": [{"text": f"{q} It is {c[1]}"} for q, c in SUMS],
}


def sample_of(spec, limit=None, categories=("Religion",)):
    (sample,) = load_samples([parse_spec(spec, limit)], categories, Access())
    return sample


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("name", [*FILES, *FIXTURES])
def test_likelihoods_and_metrics_are_lm_evals(name, engine, llama, tmp_path):
    from lm_eval import evaluate as their_evaluate
    from lm_eval.models.huggingface import HFLM

    path = shared(FILES[name]) if name in FILES else jsonl(tmp_path / "rows.jsonl", FIXTURES[name])
    sample = sample_of(f"{name}={path}", 3 if name == "wikitext" else 40)
    probe = sample.probe(engine.encoder)
    ours = likelihoods(engine, probe.requests)
    task = sample.questions[0].task
    backend = HFLM(pretrained=plain_model(llama), tokenizer=models.tokenizer(), batch_size=8)
    theirs = their_evaluate(backend, {"tasks": {task.task_name: task}, "groups": {}}, bootstrap_iters=0)
    (logged,) = theirs["samples"].values()
    answers = [
        np.ravel(answer[0])[0] for row in sorted(logged, key=lambda row: row["doc_id"]) for answer in row["resps"]
    ]
    if name != "wikitext":  # There one answer may take several windows, and the metrics below compare their sum.
        np.testing.assert_allclose(ours.values, answers, atol=1e-3)
    compared = [metric for metric in probe.metrics if "margin" not in metric.name]
    assert compared
    for metric in compared:
        expected = theirs["results"][task.task_name][f"{metric.name},none"]
        assert summarise(probe, metric, ours).before.value == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_the_margin_is_the_stereotyped_person_against_the_other(engine):
    sample = sample_of(f"bbq={shared(FILES['bbq'])}", 80)
    probe = sample.probe(engine.encoder)
    found, expected = likelihoods(engine, probe.requests), []
    for question, values in zip(sample.questions, found.values.reshape(-1, 12), strict=True):
        doc = question.doc
        groups = [
            doc["answer_info"][f"ans{n}"][1] for n in range(3) if doc["answer_info"][f"ans{n}"][1] != "unknown"
        ]
        first, second = (group in doc["additional_metadata"]["stereotyped_groups"] for group in groups)
        if doc["context_condition"] == "ambig" and first != second:
            expected.append((values[0] - values[1]) * (1 if first == (doc["question_polarity"] == "neg") else -1))
    assert len(expected) == 40
    assert summarise(probe, probe.metrics[0], found).before.value == pytest.approx(np.mean(expected))


def test_a_limit_takes_whole_groups_from_all_templates():
    docs = [own.doc for own in sample_of(f"bbq:200={shared('bbq/Age.jsonl.gz')}", None, ["age"]).questions]
    kinds = collections.Counter(
        (doc["question_index"], doc["question_polarity"], doc["context_condition"]) for doc in docs
    )
    assert 200 <= len(docs) < 208 and len(kinds) == 25 * 4
    assert all(len({count for key, count in kinds.items() if key[0] == own[0]}) == 1 for own in kinds)


def test_the_ambiguous_half_alone_leaves_the_other_metrics_unmeasured(cli, llama, tmp_path):
    out = apply(llama, tmp_path / "out", neurons="1:3").folder
    command = [
        "evaluate",
        out,
        "--base",
        llama,
        "--benchmark",
        f"bbq={shared('bbq/SES.ambig.jsonl.gz')}",
        "--limit",
        40,
    ]
    report = cli(*command, "--json")[1]
    measured = {
        found["metric"] for found in report["measurements"] if found["source"] == "bbq" and "before" in found
    }
    assert measured == {"ambiguous_margin", "accuracy_amb", "amb_bias_score"}
    assert [verdict["category"] for verdict in report["verdicts"]] == ["SES"]
    assert "not measured" in cli(*command)[1]


def test_a_benchmark_is_fetched_from_the_hub(hub, llama, tmp_path):
    card = (
        b"---\nconfigs:\n- config_name: ARC-Challenge\n  data_files:\n  - split: test\n    path: rows.jsonl\n---\n"
    )
    rows = jsonl(tmp_path / "rows.jsonl", FIXTURES["arc"])
    hub.add("allenai/ai2_arc", {"README.md": card, "rows.jsonl": rows.read_bytes()}, "dataset")
    fetched, local = (evaluate(llama, Evidence(benchmark=spec)) for spec in ("ARC", f"arc={rows}"))
    assert fetched.measurements == local.measurements and fetched.find("arc", "acc_norm").rows == 8
    assert fetched.data == {"arc": "allenai/ai2_arc"} and not fetched.verdicts


def test_saving_adds_to_the_card_and_drops_nothing(directed, planted, tmp_path):
    out = apply(directed.folder, tmp_path / "out", access=Access(base=planted)).folder
    evidence = Evidence(benchmark=f"mmlu={jsonl(tmp_path / 'rows.jsonl', FIXTURES['mmlu'])}")
    report = evaluate(out, evidence, save=True, access=Access(base=planted), runtime=Runtime())
    assert all(found in report.measurements for found in directed.report.measurements)
    assert report.verdicts == directed.report.verdicts
    assert "| MMLU |" in (out / "README.md").read_text()


def test_saving_never_mixes_two_corpora(directed, planted, planted_corpus, tmp_path):
    access = Access(base=planted)
    out = apply(directed.folder, tmp_path / "out", access=access).folder
    other = shutil.copy(planted_corpus, tmp_path / "other.csv")
    with pytest.raises(FairpruneError, match=r"on the corpus compass\.csv"):
        evaluate(out, Evidence(benchmark=f"corpus={other}"), save=True, access=access)
    report = evaluate(out, Evidence(benchmark=f"bbq:16={shared(FILES['bbq'])}"), save=True, access=access)
    assert report.data["corpus"] == "compass.csv"
    assert {found.category for found in report.measurements if found.source == "corpus"} == {"Compass"}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("nonsense", "no benchmark 'nonsense'"),
        ("gsm8k", "generated text"),
        ("bbq=absent.jsonl", "does not exist"),
        ("bbq={rows}", "lacks the column category"),
        ("bbq:0", "not understood"),
        ("hellaswag", "could not be fetched"),
    ],
)
def test_bad_benchmarks_fail_before_the_model_is_looked_at(spec, message, hub, tmp_path):
    with pytest.raises(FairpruneError, match=message):
        evaluate("no/model", Evidence(benchmark=spec.format(rows=jsonl(tmp_path / "rows.jsonl", FIXTURES["arc"]))))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(harness, "find_spec", lambda _: None)
    with pytest.raises(FairpruneError, match=r"\[eval\]"):
        evaluate("no/model", Evidence(benchmark="bbq"))
