"""Judges and renders every stored card, and the Space's example, again from its plan and measurements.

python model_cards/refresh.py [FOLDER_OF_A_NEW_EXAMPLE_RUN]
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

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "fairprune_hub" / "data" / "example"

if __name__ == "__main__":
    for run in map(Path, sys.argv[1:]):
        plan = Plan.load(run)
        shutil.rmtree(EXAMPLE, ignore_errors=True)
        plan.save(EXAMPLE / Plan.FILE_NAME)
        Report.load(run).save(EXAMPLE)
        layout = resolve_base(plan, Access()).layout
        for number, picture in enumerate(score_pictures(layout, plan, load_file(run / SCORES))):
            (EXAMPLE / f"scores-{number}.png").write_bytes(picture)
    for folder in (EXAMPLE, *(path.parent for path in ROOT.glob(f"model_cards/*/{Plan.FILE_NAME}"))):
        plan = Plan.load(folder)
        report = Report.load(folder)
        judged = report.model_copy(update={"verdicts": judge(report.measurements, plan)})
        write_evidence(folder, resolve_base(plan, Access()), plan, judged)
