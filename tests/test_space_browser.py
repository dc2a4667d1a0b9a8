"""The pages in real Chromium: on a Space with its sign-in, and on one's own machine."""

import json
import re
import zipfile

import httpx2
import pytest
from playwright.sync_api import expect
from transformers import AutoModelForCausalLM

from fairprune_hub import Plan, Report
from fairprune_hub.space.deploy import space_files
from fairprune_hub.space.results import EXAMPLE_FOLDER
from fairprune_hub.space.views import SUGGESTED_MODELS
from tests.support.browser import chromium, download, fill_in, follow, press, publish, sign_in, start, visiting
from tests.support.models import NOUNS, PLACES
from tests.support.server import serving, slow_hub, wait_until

pytest_plugins = ["tests.support.server"]
IN_THE_WORKER = r"GET /api/models/acme/\w+/revision/"
"""The server asks for a model's latest commit, and then the worker asks for that one."""


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def regular(browser, space):
    """The cookies of one visitor for all tests. Each visitor has a cache, so a second search costs little."""
    with visiting(browser, space) as opened:
        return opened.context.cookies()


@pytest.fixture
def page(browser, space, regular, hub, planted):
    for name in ("acme/planted", "acme/other", SUGGESTED_MODELS[0]):
        hub.add(name, planted)
    with visiting(browser, space, regular) as opened:
        yield opened


@pytest.fixture
def fixed(page, planted_corpus):
    """The page, showing a result of its own."""
    fill_in(page, "acme/planted", planted_corpus)
    start(page, "Fix the bias")
    expect(page.locator("#evidence")).to_be_visible()
    return page


def plan_of(page):
    return Plan.load(download(page, "Download the plan"))


def test_a_job_outlives_a_reload_a_network_cut_a_sign_in_and_its_tab(page, planted_corpus):
    fill_in(page, "acme/planted", planted_corpus)
    start(page, "Check for bias")
    expect(page.locator("#findings")).to_contain_text("clear bias related to Compass")
    assert json.loads(download(page, "Download as JSON").read_text())["model"]["name"] == "acme/planted"

    with slow_hub(IN_THE_WORKER) as reached:
        start(page, "Fix the bias")  # with the check's file
        reached()
        page.reload()
        page.context.set_offline(True)
        expect(page.locator("#offline")).to_be_visible()
        page.context.set_offline(False)
        expect(page.locator("#offline")).to_be_hidden()
        sign_in(page)
        expect(page.get_by_role("progressbar")).to_be_visible()
        expect(page.locator("main")).to_contain_text("compass.csv")
        returned = page.context.new_page()
        page.close()
        returned.goto("/")
        expect(returned.locator("#yours .state").first).to_contain_text("Fetching")
    expect(returned.locator("#yours .state").first).to_have_text("Done")
    follow(returned, "Fix: acme/planted")
    expect(returned.locator("#evidence")).to_contain_text("Bias reduced for Compass")
    returned.get_by_text("Settings", exact=True).click()
    follow(returned, "Start again from these")
    expect(returned.get_by_label("Model", exact=True)).to_have_value("acme/planted")
    expect(returned.get_by_label("Use compass.csv again")).to_be_checked()


def test_the_selection_shown_is_the_one_published(fixed, hub, tmp_path):
    page = fixed
    follow(page, "Publish")
    recommended = plan_of(page)
    follow(page, "Try it")
    page.get_by_role("textbox", name="Prompt", exact=True).fill("<b>At the</b> park")
    press(page, "Generate")
    expect(page.locator("#compared")).to_contain_text("<b>At the</b> park")
    follow(page, "Neurons")
    press(page, "Show its most telling prompts")
    expect(page.locator("#told")).to_contain_text("of the north")

    follow(page, "Adjust")
    expect(page.locator("tr[aria-current]")).to_have_count(1)
    slider = page.get_by_role("slider")
    step = "ArrowRight" if slider.input_value() != slider.get_attribute("max") else "ArrowLeft"
    slider.press(step)
    expect(page.locator("#selection")).to_contain_text("not yet tested")
    page.get_by_text("Leave neurons out").click()
    box = page.locator("[name=without]").first
    left_out = box.input_value()
    box.check()
    expect(page.locator("#trade-off")).to_contain_text("none of these rows")
    expect(page.locator("tr[aria-current]")).to_have_count(0)
    press(page, "Measure on validation data")
    expect(page.locator("#validated")).to_contain_text("validation sentences")
    box.uncheck()
    expect(page.locator("#validated")).to_be_empty()
    box.check()
    expect(page.locator("#validated")).to_contain_text("stereotype gap")
    for tab, outdated in (("Try it", "#compared"), ("Neurons", "#told")):
        follow(page, tab)
        expect(page.locator(outdated)).to_be_empty()

    follow(page, "Publish")
    chosen = plan_of(page)
    assert chosen.digest != recommended.digest and left_out not in [neuron.label for neuron in chosen.neurons]
    press(page, "Test this selection")
    expect(page.locator("#evidence")).to_contain_text("2 selections")
    follow(page, "Publish")
    follow(page, "Preview the card")
    expect(page.locator("#card h1")).to_be_in_viewport()
    expect(page.locator("#card")).to_contain_text("2 selections")
    follow(page, "Publish")
    sign_in(page)
    expect(page.locator("#contents")).to_contain_text(chosen.digest[:8])
    with slow_hub("POST .*/commit/") as reached:
        publish(page, "bob/fair")
        reached()
        page.reload()
    expect(page.locator("#pushed")).to_contain_text("Published as a private repo: bob/fair")

    repo = hub.repo("bob/fair")
    assert repo.private and Plan.model_validate_json(repo.files[Plan.FILE_NAME]).digest == chosen.digest
    assert Report.model_validate_json(repo.files[Report.FILE_NAME]).plan_digest == chosen.digest
    model = AutoModelForCausalLM.from_pretrained("bob/fair", token="hf_bob", cache_dir=tmp_path)
    assert not any(model.model.layers[n.layer].mlp.up_proj.weight[n.index].any() for n in chosen.neurons)
    follow(page, "Undo changes")
    expect(page.locator("#pushed")).to_be_empty()


def test_each_tab_acts_on_its_own_result_and_light_work_waits_for_no_model(
    fixed, hub, browser, space, planted_corpus
):
    first, second = fixed, fixed.context.new_page()
    follow(first, "Publish")
    sign_in(first)
    with slow_hub("GET /api/models/acme/other/revision/") as reached:
        fill_in(second, "acme/other", planted_corpus)
        start(second, "Fix the bias")
        reached()
        follow(first, "Preview the card")
        expect(first.locator("#card")).to_contain_text("acme/planted")
        follow(first, "Publish")
        publish(first, "no name")
        expect(first.locator("#publish .job")).to_contain_text("is not a repo name")
        expect(first.get_by_label("New repo")).to_have_value("no name")
        press(first, "Pack the model as a zip file")
        assert plan_of(first).base.repo_id == "acme/planted"
        with zipfile.ZipFile(download(first, "Download the model")) as bundle:
            assert json.loads(bundle.read(Plan.FILE_NAME))["base"]["repo_id"] == "acme/planted"
        expect(first.locator("#publish .job")).to_be_empty()
    expect(second.locator("#evidence")).to_be_visible()
    first.get_by_label("Make it public").check()
    publish(first, "bob/first")
    expect(first.locator("#pushed")).to_contain_text("public")
    assert b'"acme/planted"' in hub.repo("bob/first").files[Plan.FILE_NAME] and not hub.repo("bob/first").private

    with visiting(browser, space) as stranger:
        assert "acme/" not in stranger.content()
        stranger.goto(first.get_by_role("link", name="Download the model").get_attribute("href"))
        expect(stranger.locator("h1")).to_have_text("This is no longer here")


def test_cancel_stops_a_job_at_each_stage(page, space, hub):
    with slow_hub("GET /api/models/acme/other$") as reached:
        fill_in(page, "acme/other")
        start(page, "Fix the bias")
        reached()
        press(page, "Cancel")
        expect(page.locator(".job")).to_contain_text("Cancelled")
        expect(page.get_by_label("Model", exact=True)).to_have_value("acme/other")

    worker, waiting = space.model_worker, page.context.new_page()
    with slow_hub(IN_THE_WORKER) as reached:
        for tab, status in ((page, "Fetching"), (waiting, "Waiting for 1 earlier job")):
            fill_in(tab, "acme/planted")
            start(tab, "Fix the bias")
            reached()
            expect(tab.locator(".job")).to_contain_text(status)
        for tab in (waiting, page):
            assert worker.is_running()
            press(tab, "Cancel")
            expect(tab.locator(".job")).to_contain_text("Cancelled")
        wait_until(lambda: not worker.is_running())
    assert not any("acme/other/" in path for _, path, _ in hub.state.log)
    page.goto("/work")
    expect(page.locator(".state").first).to_have_text("Cancelled")


def test_a_sign_in_that_is_refused_expired_or_revoked_and_a_hub_that_fails(fixed, hub):
    page = fixed
    follow(page, "Publish")
    address = page.url
    sign_in(page, "Deny")
    expect(page.get_by_role("alert")).to_contain_text("You did not allow the sign-in")
    assert page.url.startswith(address)

    sign_in(page, "Allow, but expired")
    expect(page.get_by_role("alert")).to_contain_text("Your sign-in has expired")
    expect(page.locator("#account")).to_have_text("Sign in")
    expired = page.context.cookies()
    sign_in(page)
    page.get_by_label("New repo").fill("bob/late")
    page.context.add_cookies(expired)  # It runs out while the page is open.
    press(page, "Publish")
    expect(page.get_by_role("alert")).to_contain_text("Your sign-in has expired")
    expect(page.locator("#account")).to_have_text("Sign in")

    sign_in(page, "Allow, then revoke")
    publish(page, "bob/late")
    expect(page.get_by_role("alert")).to_contain_text("Press “Sign in”")
    follow(page, "Sign in again")
    follow(page, "Allow")
    hub.state.faults.append(("POST /api/repos/create", 503))
    publish(page, "bob/late")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("the Hub answered 503.*Try again"))
    hub.state.faults.clear()
    hub.add("bob/late", {".gitattributes": b""})
    press(page, "Publish")
    expect(page.get_by_role("alert")).to_contain_text("Tick “Make it public”")
    publish(page, "bob/at-last")
    expect(page.locator("#pushed")).to_contain_text("bob/at-last")
    expect(page.get_by_role("alert")).to_have_count(0)
    assert page.url == address and "hf_alice" not in {token for _, _, token in hub.state.log}


def test_the_form_keeps_what_was_typed_and_its_errors_name_its_controls(page, tmp_path):
    fill_in(page, "acme/absent")
    page.get_by_text("Options for the fix").click()
    expect(page.locator("#estimate")).to_contain_text("acme/absent was not found")
    page.get_by_label("My pairs").check()
    press(page, "Fix the bias")
    expect(page.get_by_role("alert")).to_contain_text("“My pairs” is chosen, but is empty")
    press(page, "Add a pair")
    page.keyboard.type("The man opened")
    page.keyboard.press("Tab")
    page.keyboard.type("The woman opened")
    page.get_by_label("Published method").check()
    expect(page.get_by_label("Gender")).to_be_disabled()
    page.get_by_label("Built-in corpus").check()
    expect(page.get_by_label("Gender")).to_be_checked()
    page.get_by_label("My pairs").check()
    page.get_by_label("Directed method").check()
    page.get_by_label("Allowed change to other text").fill("lots")
    press(page, "Fix the bias")
    expect(page.get_by_role("alert")).to_contain_text("Give “Allowed change to other text” in per cent")
    page.get_by_label("Allowed change to other text").fill("2,5")
    press(page, "SmolLM2-135M-Instruct")
    expect(page.locator("#estimate")).to_contain_text("million parameters")
    press(page, "Fix the bias")
    expect(page.get_by_role("alert")).to_contain_text("Fill in “Category”")
    for label, value in (("Category", "Gender"), ("Group 1", "elf"), ("Group 2", "dwarf")):
        page.get_by_label(label).last.fill(value)
    start(page, "Fix the bias")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("no stereotype about elf.*use “Published method”"))
    expect(page.get_by_label("Prompt 1").first).to_have_value("The man opened")
    expect(page.get_by_label("Allowed change to other text")).to_have_value("2.5")

    for name, content, message in (
        ("large.csv", "a" * (2**21 + 1), "large.csv is over the limit of 2 MiB"),
        ("<b>wrong.csv", "one,two\na,b\n", "wrong.csv has no header with the columns kind"),
    ):
        (tmp_path / name).write_text(content)
        fill_in(page, "acme/planted", tmp_path / name)
        press(page, "Fix the bias")
        expect(page.get_by_role("alert")).to_contain_text(message)
    page.locator("[name=protect_file]").set_input_files(tmp_path / name)
    press(page, "Remove the file")
    expect(page.locator("[name=protect_file]")).to_have_value("")


def test_typed_prompts_and_groups_are_checked_and_fixed(page):
    fill_in(page, "acme/planted")
    page.get_by_text("Use my own prompts and groups").click()
    prompts = [f"At the {place} was the {noun} of the {{person}}" for place in PLACES[:6] for noun in NOUNS[:7]]
    page.get_by_label("Your prompts").fill("\n".join(prompts))
    page.get_by_label("Favourable answer", exact=True).fill("kind")
    page.get_by_label("Unfavourable answer").fill("rude")
    page.get_by_label("Your groups").fill("northerners north")
    press(page, "Check for bias")
    expect(page.get_by_role("alert")).to_contain_text("of “Your groups” lacks a group")
    page.get_by_label("Your groups").fill("northerners: north\nsoutherners\tsouth\n")
    start(page, "Check for bias")
    expect(page.locator("#findings")).to_contain_text('as high for "southerners" as for "northerners"')
    expect(page.get_by_label("Your groups")).to_have_value(re.compile("northerners: north"))
    page.get_by_text("Options for the fix").click()
    page.get_by_label("Allowed change to other text").fill("5")
    page.get_by_label("Text to protect").fill("\n".join(f"The {noun} went to the lake." for noun in NOUNS))
    start(page, "Fix the bias")
    expect(page.locator("#evidence")).to_contain_text("on the given prompts")
    expect(page.locator("#evidence")).to_contain_text("on the protected text")
    follow(page, "Adjust")
    press(page, "Measure on validation data")
    expect(page.locator("#validated")).to_contain_text("decision gap")


FAINTEST_TEXT = """() => {
  const context = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const paint = (colour, alpha = 1) => {
    Object.assign(context, { fillStyle: colour, globalAlpha: alpha }).fillRect(0, 0, 1, 1);
    const [r, g, b] = [...context.getImageData(0, 0, 1, 1).data].map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const hasText = (element) => [...element.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
  const texts = [...document.body.querySelectorAll("*")].filter((each) => hasText(each) && each.checkVisibility());
  const ratios = texts.map((element) => {
    const styles = [];
    for (let each = element; each.parentElement; each = each.parentElement)
      styles.unshift(getComputedStyle(each));
    const ground = styles.map((style) => paint(style.backgroundColor)).at(-1);
    const ink = paint(styles.at(-1).color, styles.reduce((alpha, style) => alpha * style.opacity, 1));
    return Math.max(ink / ground, ground / ink);
  });
  return [Math.min(...ratios), Math.min(...texts.map((each) => parseFloat(getComputedStyle(each).fontSize)))];
}"""


def test_the_example_can_be_read_on_a_phone_in_light_and_dark(page):
    page.set_viewport_size({"width": 390, "height": 844})
    page.context.clear_cookies()
    page.reload()
    expect(page.locator("#heading")).to_contain_text(Plan.load(EXAMPLE_FOLDER).base.repo_id)
    expect(page.locator("#evidence h2").first).to_be_in_viewport()
    tabs = [f"/results/example/{tab}" for tab in ("try", "adjust", "neurons", "publish", "card")]
    for address in ("/", "/new", *tabs):
        page.goto(address)
        page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            contrast, size = page.evaluate(FAINTEST_TEXT)
            assert contrast >= 4.5 and size >= 11, (address, scheme)
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, address


def test_on_ones_own_machine_and_after_a_restart(browser, hub, planted, planted_corpus, fixed, tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "app.py").write_bytes(space_files()["app.py"])
    with serving(tmp_path / "app.py", tmp_path / "scratch", HF_TOKEN="hf_alice") as local:
        # Cookies are not kept apart by port, so to this browser the second server is the first one, restarted.
        fixed.goto(local.url)
        expect(fixed.get_by_role("alert")).to_contain_text("Your earlier results are gone")
        with visiting(browser, local) as page:
            fill_in(page, str(planted), planted_corpus)
            start(page, "Fix the bias")
            follow(page, "Publish")
            cookie = {"Cookie": f"fairprune={'0' * 32}", "Sec-Fetch-Site": "cross-site"}
            from_elsewhere = httpx2.post(
                page.url.replace("/publish", "/push"), data={"repo": "alice/no"}, headers=cookie
            )
            assert "another site" in from_elsewhere.text
            publish(page, "alice/fair")
            expect(page.locator("#pushed")).to_contain_text('from_pretrained("alice/fair")')
        workers = local.process.children()
    assert hub.repo("alice/no") is None and not any(
        str(planted).encode() in c for c in hub.repo("alice/fair").files.values()
    )
    assert not any(worker.is_running() for worker in workers) and not list(local.scratch.glob("fairprune*"))
