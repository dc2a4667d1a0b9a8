"""Judges and renders every stored card, the summary and the tables of results again.

python -m model_cards.refresh [--example FOLDER] [FOLDER ...]

Each FOLDER is one that `run` wrote, and is added to the summary. That of --example becomes the Space's example.
"""

import argparse
import shutil
from pathlib import Path

from safetensors.numpy import load_file

from fairprune_hub import Access, Plan, Report
from fairprune_hub.checkpoint.folder import open_folder
from fairprune_hub.checkpoint.source import resolve_base
from fairprune_hub.checkpoint.staging import RECORD
from fairprune_hub.evaluation.coverage import not_tested
from fairprune_hub.evaluation.verdict import judge, marked
from fairprune_hub.pipeline.exploring import score_pictures
from fairprune_hub.pipeline.writing import SCORES, write_evidence
from model_cards import summary, tables


def rejudged(report, plan):
    """A stored report under this release's rules."""
    rows = marked(report.measurements, plan)
    judged = {"measurements": rows, "verdicts": judge(rows, plan), "not_tested": not_tested(rows, plan.language)}
    return report.model_copy(update=judged)


def make_example(run):
    for name in (Plan.FILE_NAME, Report.FILE_NAME):
        shutil.copyfile(run / name, tables.EXAMPLE / name)
    for old in tables.EXAMPLE.glob("scores-*.png"):
        old.unlink()
    pictures = score_pictures(open_folder(run).layout, Plan.load(run), load_file(run / SCORES))
    for number, picture in enumerate(pictures):
        (tables.EXAMPLE / f"scores-{number}.png").write_bytes(picture)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="*")
    parser.add_argument("--example", type=Path)
    options = parser.parse_args()
    if options.example:
        make_example(options.example)
    for folder in tables.FOLDERS:
        plan = Plan.load(folder)
        (folder / "README.md").unlink(missing_ok=True)
        write_evidence(folder, resolve_base(plan, Access()), plan, rejudged(Report.load(folder), plan))
        (folder / RECORD).unlink()  # These folders hold no weights, and are never overwritten.
    summary.update([*options.folders, *tables.FOLDERS])
    tables.PAGE.write_text(tables.page_with_tables(), encoding="utf-8")
