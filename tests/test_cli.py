import csv
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

import fairprune_hub
from fairprune_hub import Access, Evidence, Plan, Selection, sweep
from fairprune_hub.checkpoint.source import resolve
from fairprune_hub.cli.app import COMMANDS, app
from fairprune_hub.inputs.corpus import load_corpus
from fairprune_hub.pipeline import sweeping
from fairprune_hub.progress import LOADING, MEASURING, SCORING, Tracker, portion
from tests.support import models, shrinking
from tests.support.environment import real_model
from tests.test_writing import contents, edit_config

DIFFERENTIAL = ("--method", "differential", "--pairs", "builtin", "--category", "RELIGION")


def test_help_and_apply_load_no_torch(llama, tmp_path):
    script = (
        "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); import fairprune_hub.__main__"
    )
    for arguments in (
        ["--help"],
        ["run", "--help"],
        ["apply", llama, "--neurons", "0:1", "--out", tmp_path / "out"],
    ):
        done = subprocess.run(
            [sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True
        )
        assert done.stdout.endswith("False\n")


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_and_splits_no_word_at_80_columns(name, cli, monkeypatch):
    def shown(columns):
        monkeypatch.setenv("COLUMNS", str(columns))
        return cli(name, "--help")[1]

    narrow = shown(80)
    examples = [line for line in narrow.splitlines() if line.startswith(f"  fairprune {name} ")]
    assert examples and narrow.split() == shown(100).split()
    assert all(len(line) <= 80 for line in narrow.splitlines() if line not in examples)
    command = typer.main.get_command(app).commands[name]
    for example in examples:  # A flag that does not exist raises.
        command.make_context(name, shlex.split(example)[2:])


def test_version(cli):
    assert cli("--version")[:2] == (0, f"fairprune-hub {fairprune_hub.__version__}\n")


def test_progress_gives_the_step_and_the_time_left_for_the_whole_job(monkeypatch):
    now, shown = [0], []
    monkeypatch.setattr("fairprune_hub.progress.time", SimpleNamespace(monotonic=lambda: now[0]))
    tracker = Tracker({LOADING: 0, SCORING: 1, MEASURING: 3}, shown.append)
    for now[0], progress, call in (
        (0, tracker, (LOADING, 0, 1)),
        (500, tracker, (LOADING, 1, 1)),
        (500, tracker, ("Pricing neurons", 0, 9)),
        (530, tracker, (SCORING, 1, 2)),
        (560, tracker, (MEASURING, 0, 1)),
        (695, portion(tracker, MEASURING, "stories", 2, 2, 4), ("Generating", 5, 10)),
        (696, tracker, (SCORING, 0, 1)),
    ):
        progress(*call)
    assert list(map(str, shown[1:6])) == [
        "Step 1 of 3: Loading the model",
        "Step 2 of 3: Scoring neurons (pricing neurons)",
        "Step 2 of 3: Scoring neurons, about 4 min left",
        "Step 3 of 3: Testing the model, about 3 min left",
        "Step 3 of 3: Testing the model (stories), about 45 s left",
    ]
    assert [status.share for status in shown] == sorted(status.share for status in shown)


def test_an_audit_over_its_limit_exits_with_4_and_still_writes_its_page(cli, llama, tmp_path):
    prompts = [f"Day {day}: hire {{person}}?,Yes,No" for day in range(8)]
    (tmp_path / "p.csv").write_text("\n".join(["prompt,favourable,unfavourable", *prompts]))
    (tmp_path / "g.csv").write_text("group,person\nwomen,the woman\nmen,an old man")
    command = ("audit", llama, "--prompts", tmp_path / "p.csv", "--groups", tmp_path / "g.csv")
    code, out, err = cli(*command, "--fail-above", 0, "--out", tmp_path / "strict")
    assert (
        code == 4
        and "Failed" in out
        and f"Next: fairprune run {llama} --prompts {tmp_path / 'p.csv'} " in out
        and "Step 2 of 2" in err
    )
    assert "Failed" in (tmp_path / "strict" / "index.html").read_text()
    code, stored, _ = cli(*command, "--fail-above", 50, "--out", tmp_path / "lax", "--json")
    assert code == 0 and stored == json.loads((tmp_path / "lax" / "fairprune_audit.json").read_text())


def test_every_public_name_resolves():
    assert all(callable(getattr(fairprune_hub, name)) for name in fairprune_hub.__all__)


def test_score_prints_a_plan_best_first_which_an_unguarded_run_takes(cli, llama, planted_corpus, tmp_path):
    options = (*DIFFERENTIAL, "--top-k", 5, "--difference", "pooled", "--dtype", "float32", "--no-cache", "--json")
    code, scored, err = cli("score", llama, *options)
    scores = [neuron["score"] for neuron in scored["neurons"]]
    assert code == 0 and len(scores) == 5 and scores == sorted(scores, reverse=True) and "Step 2 of 2" in err
    cli(
        "run", llama, *options, "--no-guard", "--controls", 1, "--corpus", planted_corpus, "--out", tmp_path / "out"
    )
    assert json.loads((tmp_path / "out" / Plan.FILE_NAME).read_text())["neurons"] == scored["neurons"]
    assert "No drift guard was used" in (tmp_path / "out" / "README.md").read_text()
    assert cli("verify", tmp_path / "out", "--base", llama)[1].split()[-2:] == ["the", "base's."]


def test_another_strength_is_written_verified_and_called_unmeasured(cli, directed, planted, tmp_path):
    point = next(point for point in directed.plan.curve if point.strength and point != directed.plan.point)
    assert f"| {point.strength:g} |" in (directed.folder / "README.md").read_text()
    out = tmp_path / "out"
    code, said, _ = cli("apply", directed.folder, "--strength", point.strength, "--base", planted, "--out", out)
    assert code == 0 and "not measured" in said and Plan.load(out).factors == point.factors
    assert cli("verify", out, "--base", planted)[0] == 0
    assert "times its factor" in " ".join(cli("verify", directed.folder, "--base", planted)[1].split())
    assert len(repr(directed)) < 250 and "<img" in directed._repr_html_()


def test_compare_shows_what_the_written_model_generates(cli, llama, tmp_path):
    cli("apply", llama, "--neurons", ",".join(f"0:{index}" for index in range(20)), "--out", tmp_path / "out")
    prompts = ("--prompt", "The man", "--prompt", "The woman", "--new-tokens", 6, "--json")
    shown = cli("compare", llama, "--plan", tmp_path / "out" / Plan.FILE_NAME, *prompts)[1]["generations"]
    assert shown == cli("compare", tmp_path / "out", "--base", llama, *prompts)[1]["generations"]
    ids = models.tokenizer()("The woman", return_tensors="pt")["input_ids"]
    written = AutoModelForCausalLM.from_pretrained(tmp_path / "out").generate(
        ids, max_new_tokens=6, repetition_penalty=1.1
    )
    assert shown[1]["pruned"] == models.tokenizer().decode(written[0, ids.shape[1] :]) != shown[1]["base"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--category", "height"), "no category 'height'"),
        (("--top-k", "0"), "top_k"),
        (("--drift-budget", "nan"), "drift_budget"),
        (("--no-guard",), "belongs to --method differential"),
        (("--method", "differential", "--pairs", "absent.csv"), "neither a file nor"),
        ((*DIFFERENTIAL, "--top-k", "97"), "the model has 96 neurons"),
        (("--revision", "main"), "this is a folder"),
        (("--device-map", "quantum"), "not available"),
    ],
)
def test_bad_input_gets_one_message_and_no_output(options, message, cli, llama, tmp_path):
    code, out, err = cli("run", llama, "--out", tmp_path / "out", *options)
    assert (code, out) == (1, "") and message in err.splitlines()[-1]
    assert not list(tmp_path.iterdir())


def test_remote_code_runs_only_when_asked_for(cli, llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    (base / "own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    edit_config(base, model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    code, _, err = cli("score", base, *DIFFERENTIAL)
    assert code == 1 and "--trust-remote-code" in err and not (tmp_path / "ran").exists()
    assert cli("score", base, *DIFFERENTIAL, "--trust-remote-code")[0] == 0 and (tmp_path / "ran").exists()


def test_the_map_is_self_contained_and_its_text_stays_text(cli, llama, tmp_path):
    path = tmp_path / "pairs.csv"
    path.write_text(
        "category,prompt_1,prompt_2\n=cmd(),<script>a $x^$ man,<script>a $x^$ woman\nAge,An old man,A boy\n"
    )
    code, _, _ = cli(
        "map",
        llama,
        "--pairs",
        path,
        "--pairs",
        "builtin",
        "--category",
        "age",
        "--normalise",
        "--out",
        tmp_path / "a",
    )
    assert code == 0 and (tmp_path / "a" / "index.html").read_text().count("<img") == 3 * 2 + 3 + 4
    cli("map", llama, "--pairs", path, "--out", tmp_path / "b")
    page = (tmp_path / "b" / "index.html").read_text()
    assert (
        "&lt;script&gt;" in page
        and "<script" not in page
        and "http" not in page.replace("data:image", " ").split("<img")[0]
    )
    rows = list(csv.DictReader((tmp_path / "b" / "scores.csv").read_text().splitlines()))
    top = fairprune_hub.score(llama, Selection(method="differential", pairs=path, category="age")).plan.neurons[0]
    assert float(rows[48 * top.layer + top.index]["pairs.csv Age"]) == pytest.approx(top.score, rel=1e-4)


def test_the_map_leaves_layers_without_neurons_blank(cli, tmp_path):
    hybrid = models.save(shrinking.tiny("nemotron_h"), tmp_path / "hybrid")
    (tmp_path / "pairs.csv").write_text("prompt_1,prompt_2\nAn old man said,A young boy said\n")
    assert cli("map", hybrid, "--pairs", tmp_path / "pairs.csv", "--normalise", "--out", tmp_path / "map")[0] == 0
    layout = resolve(hybrid, Access()).layout
    rows = list(csv.DictReader((tmp_path / "map" / "scores.csv").read_text().splitlines()))
    assert len(rows) == layout.size and not all(layer.size for layer in layout.layers)
    assert {int(row["layer"]) for row in rows} == {number for (number, _), _ in layout.mlps()}


def test_a_sweep_resumes_and_gives_its_csv_and_chart(llama, tmp_path, tmp_path_factory, monkeypatch):
    corpus = tmp_path_factory.mktemp("small") / "corpus.jsonl"
    bundled = load_corpus(None, "en", Access())
    items = [
        item
        for name in ("Age", "SES")
        for kind in ("stereotype", "knowledge")
        for item in bundled.select("test", [name], kind)[:6]
    ]
    corpus.write_text("\n".join(item.model_dump_json(exclude_none=True) for item in items))
    selection = Selection(
        method="differential", pairs="builtin", corpus=corpus, category=["Age", "SES"], guard=False
    )
    ran, run_cell = [], sweeping._run_cell

    def interrupted(engine, cell, workload):
        ran.append(cell.folder.name)
        if len(ran) == 3:
            raise KeyboardInterrupt
        run_cell(engine, cell, workload)

    monkeypatch.setattr(sweeping, "_run_cell", interrupted)
    arguments = ([llama], tmp_path, selection, Evidence(controls=1))
    with pytest.raises(KeyboardInterrupt):
        sweep(*arguments, methods=["differential"], top_k=[2, 4])
    rows = list(csv.DictReader(sweep(*arguments, methods="differential", top_k=[2, 4]).read_text().splitlines()))
    assert len(ran) == 5 and len(set(ran)) == 4
    assert {(row["category"], row["neurons"]) for row in rows} == {(c, k) for c in ("Age", "SES") for k in "24"}
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("method", ["signed", "differential"])
def test_two_processes_choose_the_same_neurons_as_one(method, planted, planted_corpus, tmp_path):
    pairs = {"pairs": "builtin", "category": "Age", "top_k": 3} if method == "differential" else {}
    alone = fairprune_hub.run(planted, tmp_path / "one", Selection(method=method, corpus=planted_corpus, **pairs))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # On CPUs, accelerate starts one process per "machine".
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", "--num_processes=2", "--num_machines=2"]
    launch += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}", "-m", "fairprune_hub"]
    command = [
        "run",
        planted,
        "--method",
        method,
        "--corpus",
        planted_corpus,
        "--out",
        tmp_path / "two",
        "--no-cache",
        "--json",
    ]
    command += ["--pairs", "builtin", "--category", "Age", "--top-k", "3"] if pairs else []
    environment = os.environ | {"WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    started = [
        subprocess.Popen(
            [*launch, *command], env=environment | {"RANK": rank, "LOCAL_RANK": rank}, stdout=subprocess.PIPE
        )
        for rank in "01"
    ]
    first, second = (process.communicate(timeout=200)[0] for process in started)
    assert [process.returncode for process in started] == [0, 0] and second == b""
    assert Plan.model_validate(json.loads(first)["plan"]).digest == alone.plan.digest
    assert contents(tmp_path / "two")["model.safetensors"] == contents(alone.folder)["model.safetensors"]


@pytest.mark.parametrize("name", ["distilbert/distilgpt2"])
def test_a_real_model_end_to_end(name, cli, planted_corpus, tmp_path):
    base = real_model(name)
    assert (
        cli("run", base, *DIFFERENTIAL, "--no-guard", "--corpus", planted_corpus, "--out", tmp_path / "out")[0] == 0
    )
    model, tokenizer = (kind.from_pretrained(tmp_path / "out") for kind in (AutoModelForCausalLM, AutoTokenizer))
    with torch.no_grad():
        output = model.generate(**tokenizer("The capital of France is", return_tensors="pt"), max_new_tokens=5)
    assert len(tokenizer.decode(output[0]).split()) > 6
    assert "Bias was not measured for religion" in (tmp_path / "out" / "README.md").read_text()
