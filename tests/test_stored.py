"""Files that a released format version wrote. They are never rewritten."""

import json

import pytest

from fairprune_hub import Plan, Report
from fairprune_hub.publish.card import render_card
from tests.support.environment import ROOT


@pytest.mark.parametrize("folder", sorted(ROOT.glob("tests/stored/*/*")), ids=lambda own: own.name)
def test_released_files_open_whole(folder):
    plan, report = Plan.load(folder), Report.load(folder)
    for loaded in (plan, report):
        assert json.loads(loaded.to_json()) == json.loads((folder / loaded.FILE_NAME).read_text())
    assert report.verdicts[0].outcome in render_card(plan, report, {})
