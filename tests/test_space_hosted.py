"""The deployed files, run as a Space with a host token set, through `gradio_client`."""

import json
import os
import re
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from huggingface_hub import SpaceCard

from fairprune_hub import Plan, Selection, score
from fairprune_hub.space.deploy import space_files
from fairprune_hub.space.visitors import MAX_RESULTS
from fairprune_hub.space.worker import MAX_GROWTH_BYTES
from tests.support import models
from tests.support.environment import HUB, ROOT
from tests.support.server import PATIENCE, slow_hub, wait_until

pytest_plugins = ["tests.support.server"]
JOBS_IN_A_ROW = int(os.environ.get("FAIRPRUNE_TEST_JOBS", 3))


@pytest.fixture
def visitor(space, hub, planted, tmp_path):
    hub.add("acme/planted", planted)

    def connect(token=None, is_new=False):
        client = Client(space.url, oauth_token=token, verbose=False, download_files=tmp_path)
        if not is_new:  # Each visitor has a cache, so a second search costs little.
            client.session_hash = "regular"
        return client

    return connect


def run_directed(client, corpus, model="acme/planted"):
    return client.predict(model, [], "en", "signed", "My corpus", handle_file(corpus), api_name="/run")[-1]


def test_a_deployment_has_the_app_its_scopes_and_the_packages_requirements():
    files = space_files()
    assert b"launch_space()" in files["app.py"]
    assert SpaceCard(files["README.md"].decode()).data["hf_oauth_scopes"] == ["contribute-repos", "gated-repos"]
    assert {"gradio[oauth]", "torch"} <= {
        re.split("[<>=]", line)[0] for line in files["requirements.txt"].decode().split()
    }


def test_a_wheel_holds_every_file_of_the_pages():
    package = ROOT / "fairprune_hub"
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"][
        package.name
    ]
    packed = {path for pattern in patterns for path in package.glob(pattern)}
    assert {path for path in package.glob("space/**/*.*") if path.suffix not in (".py", ".pyc")} <= packed


def test_every_documented_endpoint_answers(visitor, planted_corpus):
    client = visitor("hf_bob")
    verdict, stored = client.predict(
        "acme/planted", [], "en", "signed", "My corpus", handle_file(planted_corpus), api_name="/run"
    )
    plan = Plan.model_validate(stored)
    first = plan.neurons[0].label
    assert "Bias reduced for Compass" in verdict
    answers = {
        "/estimate": (["acme/planted", ["Age"], "signed"], "million parameters"),
        "/explore": ([0, [first]], "none of these rows"),
        "/validate": ([0, []], "stereotype gap"),
        "/tell": ([first], "of the north"),
        "/compare": ([0, [], "At the park", ""], "| At the park |"),
        "/card": ([0, [first]], "2 selections"),
        "/audit": (["acme/planted", ["Age"]], "stereotype_gap"),
        "/push": ([0, [], "bob/fair", True, False], "which is public"),
    }
    for endpoint, (arguments, expected) in answers.items():
        assert expected in str(client.predict(*arguments, api_name=endpoint)), endpoint
    downloaded = Plan.load(client.predict(0, [first], api_name="/download_plan"))
    assert downloaded.digest == plan.reselect(without=[first]).digest
    documented = set(re.findall(r"`(/[a-z_]+)`", (ROOT / "docs" / "space.md").read_text()))
    assert documented == set(client.view_api(print_info=False, return_format="dict")["named_endpoints"])


def test_a_client_cancels_its_job_and_cannot_name_the_servers_files(visitor, planted_corpus):
    client = visitor()
    with slow_hub("GET /api/models/acme/planted$") as reached:
        job = client.submit("acme/planted", api_name="/run")
        reached()
        client.predict(api_name="/cancel")
        with pytest.raises(AppError, match="cancelled"):
            job.result(PATIENCE)
    with pytest.raises(AppError, match="not an uploaded file"):
        client.predict(
            "acme/planted", [], "en", "signed", "My corpus", {"path": str(planted_corpus)}, api_name="/run"
        )


def test_the_hosts_token_is_never_used(visitor, hub, planted_corpus):
    stranger = visitor()
    plan = run_directed(stranger, planted_corpus)
    with pytest.raises(AppError, match="Sign in"):
        stranger.predict(0, [], "alice/stolen", False, False, api_name="/push")
    with zipfile.ZipFile(stranger.predict(0, [], api_name="/download_model")) as bundle:
        assert json.loads(bundle.read("fairprune_plan.json")) == plan and "model.safetensors" in bundle.namelist()
    stranger.oauth_token = "hf_bob"
    assert "bob/fair" in stranger.predict(0, [], "bob/fair", False, False, api_name="/push")
    assert hub.repo("bob/fair").private and hub.repo("alice/stolen") is None
    assert {token for _, _, token in hub.state.log} == {"", "hf_bob"}


def test_a_cached_gated_model_is_still_refused_to_others(visitor, hub, planted, planted_corpus):
    hub.add("acme/gated", planted, granted=("bob",))
    client = visitor("hf_bob")
    run_directed(client, planted_corpus, "acme/gated")
    client.oauth_token = None
    with pytest.raises(AppError, match="gated"):
        client.predict(0, [], api_name="/download_model")
    with pytest.raises(AppError, match="gated"):
        run_directed(visitor(is_new=True), planted_corpus, "acme/gated")


def test_what_is_past_the_limits_is_refused_before_any_download(visitor, hub, planted, planted_corpus):
    hub.add("acme/huge", planted, parameters=8 * 10**9)
    hub.add("acme/pickled", {"config.json": b"{}", "pytorch_model.bin": b""})
    hub.add("acme/adapter", {"adapter_config.json": b"{}", "adapter_model.safetensors": b"1"})
    client = visitor()
    refusals = {
        "acme/adapter": "is an adapter",
        "acme/huge": "limits",
        "acme/pickled": "no safetensors",
        str(planted): "Hub id",
        f"{HUB.url}/a/b/tree/main/c": "Hub id",
    }
    for model, message in refusals.items():
        with pytest.raises(AppError, match=message):
            run_directed(client, planted_corpus, model)
    with pytest.raises(AppError, match="500 characters"):
        client.predict(0, [], "a" * 501, "", api_name="/compare")
    assert not any("/resolve/" in path for _, path, _ in hub.state.log)

    edit = Plan(base={"repo_id": "acme/huge", "shards": {}}, neurons=[{"layer": 0, "index": 0}])
    hub.add("acme/edited", planted).files[Plan.FILE_NAME] = edit.to_bytes()
    with pytest.raises(AppError, match=r"acme/huge has 8\.0 billion"):
        client.predict("https://huggingface.co/acme/edited", api_name="/audit")


def test_two_visitors_at_once_each_get_their_own_result(visitor, hub, tmp_path):
    folders = [
        models.save(models.build("llama", seed, initializer_range=0.02), tmp_path / str(seed)) for seed in range(2)
    ]
    rows = [["The old man", "The young man", "Own", "", ""]]
    (tmp_path / "pairs.json").write_text(json.dumps([{"prompt_1": rows[0][0], "prompt_2": rows[0][1]}]))

    def visit(number):
        client, typed = visitor(is_new=True), {"headers": list("abcde"), "data": rows}
        client.predict(f"acme/m{number}", [], "en", "differential", "My pairs", None, typed, api_name="/run")
        return json.loads(Path(client.predict(0, [], api_name="/download_plan")).read_text())

    for number, folder in enumerate(folders):
        hub.add(f"acme/m{number}", folder)
    with ThreadPoolExecutor(2) as pool:
        plans = list(pool.map(visit, range(2)))
    for number, plan in enumerate(plans):
        expected = score(folders[number], Selection(method="differential", pairs=tmp_path / "pairs.json")).plan
        assert plan["base"]["repo_id"] == f"acme/m{number}"
        assert [(n["layer"], n["index"]) for n in plan["neurons"]] == [(n.layer, n.index) for n in expected.neurons]


def test_jobs_in_a_row_leave_memory_and_disk_flat(visitor, space, planted_corpus):
    """Each run is left alone until it ends, and each third job is cancelled. Earlier results make way for later."""
    footprints, form = [], {"model": "acme/planted", "data": "My corpus", "job": "run"}
    with httpx2.Client(
        base_url=space.url, headers={"Cookie": f"fairprune={'f' * 32}"}, timeout=PATIENCE
    ) as browser:

        def start():
            upload = {"corpus_file": ("compass.csv", Path(planted_corpus).read_bytes())}
            return browser.post("/start", data=form, files=upload).headers["location"]

        def wait_for(address, text):
            wait_until(lambda: "data-busy" not in browser.get("/work").text)
            assert text in browser.get(address).text

        for number in range(JOBS_IN_A_ROW):
            if number % 3 == 1:
                with slow_hub("GET /api/models/acme/planted" + ("/revision" if number > 3 else "$")) as reached:
                    address = start()
                    reached()
                    browser.post(address.replace("results", "jobs") + "/cancel")
                wait_for(address, "Cancelled")
                continue
            address = start()
            wait_for(address, "Bias reduced")
            browser.post(f"{address}/archive")
            wait_for(f"{address}/publish", "Download the model")
            footprints.append(space.footprint())
        assert browser.get("/work").text.count("Fix: acme/planted") <= MAX_RESULTS
    print("server, workers and disk after each finished job:", *footprints, sep="\n")
    server, workers, disk = (last - first for first, last in zip(footprints[0], footprints[-1], strict=True))
    assert server < 60 * 2**20 and workers < MAX_GROWTH_BYTES and disk < 2**18
    assert len(space.process.children()) == 2
