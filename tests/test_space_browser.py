"""The page in real Chromium, started locally with the user's own login."""

import re
import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright
from transformers import AutoModelForCausalLM

from fairprune_hub import Plan
from tests.support.environment import REAL_ENVIRONMENT, ROOT
from tests.support.server import serving

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None and "CI" not in REAL_ENVIRONMENT:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with serving(ROOT / "space" / "app.py", tmp_path_factory.mktemp("space"), HF_TOKEN="hf_alice") as started:
        yield started


@pytest.fixture
def page(browser, server, hub, planted):
    hub.add("acme/planted", planted, parameters=60_000)
    hub.add("HuggingFaceTB/SmolLM2-135M-Instruct", planted, parameters=135_000_000)
    opened = browser.new_page(viewport={"width": 1400, "height": 1000})
    opened.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
    opened.goto(server.url)
    expect(opened.locator("#verdict")).to_contain_text("Example: HuggingFaceTB/SmolLM2-135M-Instruct")
    expect(opened.locator("#estimate")).to_contain_text("135 million parameters")
    yield opened
    opened.close()


def choose_model(page, name):
    page.get_by_label("Model", exact=True).fill(name)
    page.get_by_label("Model", exact=True).press("Enter")


def upload(page, kind, path):
    page.get_by_label(kind).check()
    expect(page.get_by_label("Gender")).not_to_be_checked()
    page.locator("input[type=file]").first.set_input_files(path)
    expect(page.get_by_label(path.name, exact=True)).to_be_visible()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_from_the_empty_page_to_a_pushed_model(page, hub, planted_corpus, directed, tmp_path):
    choose_model(page, "acme/planted")
    upload(page, "My corpus", planted_corpus)
    press(page, "Run")
    expect(page.locator("#verdict")).to_contain_text("Compass: reduced on the given corpus only")
    page.reload()  # as signing in does
    expect(page.locator("#verdict")).to_contain_text("Your result: acme/planted")

    page.get_by_role("tab", name="Trade-off and neurons").click()
    press(page, "Show its most telling prompts")
    expect(page.locator("#told")).to_contain_text("of the north")
    dropped = directed.plan.neurons[-1].label
    page.get_by_label("Neurons to leave out").click()
    page.get_by_role("option", name=dropped, exact=True).click()
    page.keyboard.press("Escape")
    page.get_by_role("tab", name="Your own prompt").click()
    page.get_by_label("Prompt", exact=True).fill("<b>At the</b> park")
    press(page, "Generate before and after")
    expect(page.locator("#compared")).to_contain_text("<b>At the</b> park")

    press(page, "Preview the card")
    expect(page.locator("#card")).to_contain_text("2 selections from this search were measured")
    page.get_by_label("New repo").fill("alice/fair")
    press(page, "Push to the Hub")
    expect(page.locator("#pushed")).to_contain_text('from_pretrained("alice/fair")')
    plan = Plan.model_validate_json(hub.repo("alice/fair").files[Plan.FILE_NAME])
    assert {own.label for own in plan.neurons} == {own.label for own in directed.plan.neurons} - {dropped}
    model = AutoModelForCausalLM.from_pretrained("alice/fair", token="hf_alice", cache_dir=tmp_path)
    assert all(not model.model.layers[own.layer].mlp.up_proj.weight[own.index].any() for own in plan.neurons)


def test_cancel_stops_the_work(page, server):
    choose_model(page, "acme/planted")
    page.get_by_label("Gender").uncheck()
    (worker,) = server.process.children()
    press(page, "Run")
    expect(page.get_by_text(re.compile("Scoring neurons"))).to_be_visible()
    press(page, "Cancel")
    deadline = time.monotonic() + 10
    while worker.is_running() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not worker.is_running()
    page.reload()
    expect(page.locator("#verdict")).to_contain_text("Example:")


def test_bad_input_is_explained_and_the_page_keeps_it(page, tmp_path):
    choose_model(page, "acme/absent")
    press(page, "Run")
    expect(page.get_by_text("acme/absent was not found").first).to_be_visible()
    expect(page.get_by_label("Model", exact=True)).to_have_value("acme/absent")

    choose_model(page, "acme/planted")
    (tmp_path / "wrong.csv").write_text("one,two\na,b\n")
    upload(page, "My corpus", tmp_path / "wrong.csv")
    press(page, "Run")
    expect(page.get_by_text("wrong.csv has no header with the columns kind")).to_be_visible()
    expect(page.get_by_label("My corpus")).to_be_checked()
