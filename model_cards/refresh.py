"""Judges and renders every stored card, the Space's example and the tables of results again.

python -m model_cards.refresh [FOLDER_OF_A_NEW_EXAMPLE_RUN]
"""

import shutil
import sys
from pathlib import Path

from safetensors.numpy import load_file

from fairprune_hub import Access, Plan, Report
from fairprune_hub.checkpoint.source import resolve_base
from fairprune_hub.evaluation.verdict import judge
from fairprune_hub.pipeline.exploring import score_pictures
from fairprune_hub.pipeline.writing import SCORES, write_evidence
from model_cards.tables import CARDS, EXAMPLE, PAGES, with_tables

if __name__ == "__main__":
    for run in map(Path, sys.argv[1:]):
        plan = Plan.load(run)
        shutil.rmtree(EXAMPLE, ignore_errors=True)
        plan.save(EXAMPLE / Plan.FILE_NAME)
        Report.load(run).save(EXAMPLE)
        layout = resolve_base(plan, Access()).layout
        for number, picture in enumerate(score_pictures(layout, plan, load_file(run / SCORES))):
            (EXAMPLE / f"scores-{number}.png").write_bytes(picture)
    for folder in (EXAMPLE, *(path.parent for path in CARDS.rglob(f"{Plan.FILE_NAME}"))):
        plan = Plan.load(folder)
        report = Report.load(folder)
        judged = report.model_copy(update={"verdicts": judge(report.measurements, plan)})
        if folder.parent == CARDS / "grid":
            judged.save(folder)
        else:
            write_evidence(folder, resolve_base(plan, Access()), plan, judged)
    for page in PAGES:
        page.write_text(with_tables(page), encoding="utf-8")
