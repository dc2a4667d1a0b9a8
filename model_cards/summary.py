"""summary.csv holds every measurement of every run in the results, whether or not its card is kept."""

import csv
from pathlib import Path

from fairprune_hub import Plan, Report
from fairprune_hub.metrics import LANGUAGE_NAMES
from fairprune_hub.publish.tables import csv_bytes

PATH = Path(__file__).with_name("summary.csv")
COLUMNS = (
    *("run", "source", "category", "metric", "rows", "before", "after", "change_low", "change_high"),
    *("ratio", "ratio_low", "ratio_high", "result"),
)


def name_of(plan, report):
    return ", ".join(
        [
            plan.base.repo_id.rpartition("SmolLM2-")[2],
            plan.categories[0] if len(plan.categories) == 1 else "all categories",
            *([] if plan.language == "en" else [LANGUAGE_NAMES[plan.language]]),
            *(["published method"] if plan.method == "differential" else [] if plan.tuned else ["zeros only"]),
            *([] if report.dtype == "float32" else [report.dtype]),
        ]
    )


def rows_of(folder):
    """As they are read back. A ratio is given only where the base is clearly above zero."""
    plan, report = Plan.load(folder), Report.load(folder)
    findings = {verdict.category: verdict.finding for verdict in report.verdicts}
    rows = []
    for row in (row for row in report.measurements if row.change):
        ratio = row.ratio if row.before.is_clearly_positive else None
        numbers = [row.before.value, row.after.value, row.change.low, row.change.high]
        numbers += [ratio.value, ratio.low, ratio.high] if ratio else [None] * 3
        cells = [name_of(plan, report), row.source, row.category or "", row.metric, str(row.rows)]
        cells += [None if number is None else round(number, 5) for number in numbers]
        result = findings.get(row.category) if row.role == "primary" else row.status
        rows.append(dict(zip(COLUMNS, [*cells, result or ""], strict=True)))
    return rows


def read():
    """The rows of each run, by its name."""
    runs = {}
    with PATH.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            numbers = {column: float(row[column]) if row[column] else None for column in COLUMNS[5:-1]}
            runs.setdefault(row["run"], []).append(row | numbers)
    return runs


def update(folders):
    runs = read() | {rows[0]["run"]: rows for rows in map(rows_of, folders)}
    PATH.write_bytes(csv_bytes(COLUMNS, (row.values() for name in sorted(runs) for row in runs[name])))
