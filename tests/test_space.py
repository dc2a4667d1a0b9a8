"""The Space's parts that need no server: its errors, addresses, limits and clean-up."""

import ast
import os
import re
import threading
from pathlib import Path
from urllib.parse import parse_qs

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairprune_hub import FairpruneError, Selection
from fairprune_hub.space import views, visitors
from fairprune_hub.space.admission import MAX_ACTIVE_JOBS, MAX_QUEUE
from fairprune_hub.space.controls import CONTROLS, for_visitor
from fairprune_hub.space.disk import HeldFile, trim
from fairprune_hub.space.jobs import Job
from fairprune_hub.space.results import EXAMPLE_FOLDER, load_example
from fairprune_hub.space.settings import DATA_CHOICES, METHODS, SOURCES, Settings
from tests.support.environment import ROOT
from tests.support.server import wait_until

PRIVATE = Path("/var/tmp/fairprune-x")
EXAMPLE = load_example(EXAMPLE_FOLDER)
ZEROS_ONLY = load_example(ROOT / "tests/stored/1/signed")
RANKED = load_example(ROOT / "tests/stored/1/differential")
COMMAND_LINE = re.compile(r"(?<![\w-])--[a-z]|hf auth|`fairprune |repeat the command", re.IGNORECASE)


def texts_in(path):
    """Every string but the docstrings and help texts, since a message may be put together anywhere."""
    tree = ast.parse(path.read_text())
    skipped = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    skipped |= {
        node.value for node in ast.walk(tree) if isinstance(node, ast.keyword) and node.arg == "description"
    }

    def visit(node):
        if node in skipped and isinstance(node, ast.Constant | ast.JoinedStr):
            return
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "X" for part in node.values)
            node = ast.Tuple([part for part in node.values if not isinstance(part, ast.Constant)])
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        for child in ast.iter_child_nodes(node):
            yield from visit(child)

    return list(visit(tree))


def test_no_message_in_the_source_shows_a_visitor_the_command_line():
    paths = [
        path for path in ROOT.glob("fairprune_hub/**/*.py") if "cli" not in path.parts and path.stem != "controls"
    ]
    messages = [text for path in paths for text in texts_in(path) if COMMAND_LINE.search(text) and " " in text]
    assert len(messages) > 40
    # A flag that is put together when the error is raised has an X for its name here, and is tried for real.
    messages = [text for text in messages if "--X" not in text] + [f"--{source} is empty." for source in SOURCES]
    for options in ({"tune": False}, {"prompts": "a"}, {"groups": "a"}):
        with pytest.raises(FairpruneError) as refusal:
            Selection(method="differential", **options)
        messages.append(str(refusal.value))
    unmapped = [shown for text in messages if COMMAND_LINE.search(shown := for_visitor(text, True, PRIVATE))]
    assert unmapped == [], "Add each flag to CONTROLS or NO_CONTROL in space/controls.py."


def test_every_control_that_an_error_names_is_on_a_page():
    pages = "".join(path.read_text() for path in ROOT.glob("fairprune_hub/space/templates/**/*.jinja"))
    choices = {*DATA_CHOICES, *METHODS.values()}
    assert [
        flag for flag, label in CONTROLS.items() if f'controls["{flag}"]' not in pages and label not in choices
    ] == []


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        (
            "None fits. Raise --drift-budget, or pass --no-guard.",
            "None fits. Raise “Allowed change to other text”.",
        ),
        (
            "It is public. Pass --public, or choose a new name.",
            "It is public. Tick “Make it public”, or choose a new name.",
        ),
        ("Accept its terms and sign in (`hf auth login`).", "Accept its terms and press “Sign in”."),
        (f"Could not read {PRIVATE}/worker-a1/tmp_b/my.csv.", "Could not read my.csv."),
        ("'--force' is not a repo name. Write a--b/c.", "'--force' is not a repo name. Write a--b/c."),
        (
            "It needs its own code. Read that code, then pass --trust-remote-code.",
            "It needs its own code. Try other settings, or run fairprune on your own machine, where it has more.",
        ),
    ],
)
def test_an_error_names_the_pages_control(message, shown):
    assert for_visitor(message, True, PRIVATE) == shown


@settings(max_examples=15)
@given(st.sampled_from([EXAMPLE, ZEROS_ONLY, RANKED]), st.none() | st.integers(-1, 6), st.sets(st.integers(0, 6)))
def test_any_address_names_one_selection_and_shows_only_its_own_figures(search, stop, positions):
    labels = [neuron.label for neuron in (search.study.plan.path or search.study.plan.neurons)[:6]] + ["9:9"] * 7
    result = search.result(stop, {labels[position] for position in positions})
    query = parse_qs(result.query)
    again = search.result(int(query["stop"][0]) if "stop" in query else None, query.get("without", ()))
    assert (again.digest, again.address()) == (result.digest, result.address())
    assert result.report is None or result.report.plan_digest == result.digest
    is_measured = result.selected.point is not None
    assert ("aria-current" in views.render("trade_off", plan=result.selected)) == is_measured


def started(known, visitor, work, kind="run"):
    return known.start(known.find(visitor), Job(kind, Settings("a/b")), work)


def test_abandoned_jobs_are_bounded_for_each_visitor_and_in_all():
    known, release = visitors.Visitors(EXAMPLE), threading.Event()
    jobs = [started(known, "one", lambda job: release.wait()) for _ in range(MAX_ACTIVE_JOBS)]
    with pytest.raises(FairpruneError, match="under way"):
        started(known, "one", lambda job: 1)
    jobs += [started(known, str(n), lambda job: release.wait()) for n in range(MAX_QUEUE - MAX_ACTIVE_JOBS)]
    jobs[0].cancel()  # Its thread still waits, as for a slow Hub.
    with pytest.raises(FairpruneError, match="queue is full"):
        started(known, "late", lambda job: 1)
    release.set()
    assert all(job.ended.wait(60) for job in jobs)
    assert (jobs[0].state, jobs[0].outcome) == ("cancelled", None) and jobs[1].outcome is True


def test_old_results_and_visitors_make_way_and_take_their_files_along(tmp_path, monkeypatch):
    known = visitors.Visitors(EXAMPLE)
    for _ in range(visitors.MAX_RESULTS + 3):
        started(known, "keen", lambda job: HeldFile(tmp_path, "../up/../file")).ended.wait()
    wait_until(lambda: len(list(tmp_path.iterdir())) == len(known.find("keen").jobs) == visitors.MAX_RESULTS)
    started(known, "keen", lambda job: job.cancel()).ended.wait()
    assert len(list(tmp_path.iterdir())) == visitors.MAX_RESULTS
    for number in range(visitors.MAX_VISITORS + 5):
        known.find(f"reader {number}")
        started(known, str(number), lambda job: 1, "compare").ended.wait()
    assert known.find("keen").has_result and not known.find("0").jobs
    monkeypatch.setattr(visitors, "IDLE_SECONDS", -1)
    known.forget_idle()
    assert known.was_forgotten(known.find("keen")) and not list(tmp_path.iterdir())


def test_the_oldest_folders_go_when_a_cache_is_full_unless_they_are_in_use(tmp_path):
    for age, name in enumerate("abcd"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_bytes(b"12345")
        os.utime(tmp_path / name / "file", (100 - age, 100 - age))
    (tmp_path / "being filled").mkdir()
    trim(tmp_path.iterdir(), 12, {"d"})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "being filled", "d"]
