"""The deployed files, run as a Space with a host token set, through `gradio_client`."""

import json
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from huggingface_hub import SpaceCard

from fairprune_hub import Access, Selection, deploy_space, score
from fairprune_hub.space.deploy import space_files
from fairprune_hub.space.visits import trim
from tests.support import models
from tests.support.environment import HUB, ROOT
from tests.support.server import ON_A_SPACE, serving

JOBS_IN_A_ROW = int(os.environ.get("FAIRPRUNE_TEST_JOBS", 3))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployed")
    deploy_space("bob/fairprune", access=Access(token="hf_bob"))
    for name, content in HUB.repo("bob/fairprune", "space").files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    with serving(folder / "app.py", tmp_path_factory.mktemp("space"), HF_TOKEN="hf_alice", **ON_A_SPACE) as started:
        yield started


@pytest.fixture
def visitor(server, hub, planted, tmp_path):
    hub.add("acme/planted", planted)
    return lambda token=None: Client(server.url, oauth_token=token, verbose=False, download_files=tmp_path)


def run_directed(client, corpus, model="acme/planted"):
    return client.predict(model, [], "en", "signed", "My corpus", handle_file(corpus), api_name="/run")[-1]


def test_the_folder_in_the_repository_is_what_is_deployed():
    assert {name: (ROOT / "space" / name).read_bytes() for name in space_files()} == space_files()
    assert SpaceCard(space_files()["README.md"].decode()).data["hf_oauth_scopes"] == [
        "contribute-repos",
        "gated-repos",
    ]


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
        run_directed(visitor(), planted_corpus, "acme/gated")


def test_what_is_past_the_limits_is_refused_before_any_download(visitor, hub, planted, planted_corpus):
    hub.add("acme/huge", planted, parameters=8 * 10**9)
    hub.add("acme/pickled", {"config.json": b"{}", "pytorch_model.bin": b""})
    client = visitor()
    refusals = {
        "acme/huge": "limits",
        "acme/pickled": "no safetensors",
        str(planted): "Hub id",
        f"{HUB.url}/a": "Hub id",
    }
    for model, message in refusals.items():
        with pytest.raises(AppError, match=message):
            run_directed(client, planted_corpus, model)
    with pytest.raises(AppError, match="500 characters"):
        client.predict(0, [], "a" * 501, "", api_name="/compare")
    assert not any("/resolve/" in path for _, path, _ in hub.state.log)


def test_three_visitors_at_once_each_get_their_own_result(visitor, hub, tmp_path):
    folders = [
        models.save(models.build("llama", seed, initializer_range=0.02), tmp_path / str(seed)) for seed in range(3)
    ]
    rows = [["The old man", "The young man", "Own", "", ""]]
    (tmp_path / "pairs.json").write_text(json.dumps([{"prompt_1": rows[0][0], "prompt_2": rows[0][1]}]))

    def visit(number):
        client, typed = visitor(), {"headers": list("abcde"), "data": rows}
        client.predict(f"acme/m{number}", [], "en", "differential", "My pairs", None, typed, api_name="/run")
        return json.loads(Path(client.predict(0, [], api_name="/download_plan")).read_text())

    for number, folder in enumerate(folders):
        hub.add(f"acme/m{number}", folder)
    with ThreadPoolExecutor(3) as pool:
        plans = list(pool.map(visit, range(3)))
    for number, plan in enumerate(plans):
        expected = score(folders[number], Selection(method="differential", pairs=tmp_path / "pairs.json")).plan
        assert plan["base"]["repo_id"] == f"acme/m{number}"
        assert [(n["layer"], n["index"]) for n in plan["neurons"]] == [(n.layer, n.index) for n in expected.neurons]


def test_jobs_in_a_row_leave_memory_and_disk_flat(visitor, server, planted_corpus):
    client, footprints = visitor(), []
    for _ in range(JOBS_IN_A_ROW):
        run_directed(client, planted_corpus)
        footprints.append(server.footprint())
    print("memory and disk after the first job and the last:", footprints[0], footprints[-1])
    assert footprints[-1][0] - footprints[0][0] < 30 * 2**20 and footprints[-1][1] - footprints[0][1] < 2**18
    assert len(server.process.children()) == 1


def test_the_oldest_folders_go_when_a_cache_is_full(tmp_path):
    for age, name in enumerate("abc"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_bytes(b"12345")
        os.utime(tmp_path / name / "file", (100 - age, 100 - age))
    trim(tmp_path.iterdir(), 12)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]
