"""Progress on stderr, results on stdout."""

import json
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

from rich.console import Console
from rich.progress import Progress as Bars
from rich.progress import TaskID
from rich.table import Table
from rich.text import Text

from fairprune_hub.plan import Neuron, Plan
from fairprune_hub.progress import Progress
from fairprune_hub.publish import wording
from fairprune_hub.report import Report

LOG_INTERVAL_SECONDS = 15


@contextmanager
def working() -> Iterator[Progress]:
    """Bars on a terminal and plain lines elsewhere. What libraries print meanwhile goes to stderr."""
    console = Console(stderr=True)
    tasks: dict[str, TaskID] = {}
    logged: dict[str, float] = {}

    def draw(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            tasks[stage] = bars.add_task(printable(stage).replace("[", "("))
        bars.update(tasks[stage], completed=done, total=total, visible=done < total)

    def log(stage: str, done: int, total: int) -> None:
        if done < total and (stage not in logged or time.monotonic() - logged[stage] > LOG_INTERVAL_SECONDS):
            logged[stage] = time.monotonic()
            print(printable(f"{stage}: {done / total:.0%}"), file=sys.stderr, flush=True)

    with redirect_stdout(sys.stderr):
        if not console.is_terminal:
            yield log
            return
        with Bars(console=console, transient=True) as bars:
            yield draw


def printable(text: str) -> str:
    """Text from a model or a file must not steer the terminal."""
    return "".join(character if character.isprintable() or character == "\n" else " " for character in text)


def say(text: str) -> None:
    print(printable(text))


def show_json(value: object) -> None:
    def plain(model: Plan) -> object:
        return model.model_dump(mode="json", exclude_none=True) if hasattr(model, "model_dump") else str(model)

    print(json.dumps(value, indent=1, default=plain))


def show_table(columns: Sequence[str], rows: Iterable[Sequence[str]], title: str | None = None) -> None:
    cells = list(rows)
    used = [position for position in range(len(columns)) if any(row[position] for row in cells)]
    table = Table(title=title)
    for position in used:
        table.add_column(columns[position], overflow="fold")
    for row in cells:
        table.add_row(*(Text(printable(row[position])) for position in used))
    Console(width=None if sys.stdout.isatty() else 170).print(table)


def show_neurons(neurons: Sequence[Neuron], title: str) -> None:
    rows = ((neuron.label, f"{neuron.score or 0:.4g}", neuron.category or "") for neuron in neurons)
    show_table(("Neuron", "Score", "Category"), rows, title)


def show_report(report: Report, plan: Plan | None = None) -> None:
    """With a plan, only the rows that its card opens with."""
    shown = [found for found in report.measurements if plan is None or wording.headline(found, plan)]
    columns = wording.COLUMNS if report.plan_digest else [c.replace("Before", "Value") for c in wording.COLUMNS]
    show_table(columns, (wording.table_row(found, report) for found in shown))
    if report.retention:
        say(f"Capability retention: {wording.interval(report.retention, '.2%')}")
    for verdict in wording.leading_verdicts(report, plan) if plan else report.verdicts:
        aside = "" if verdict.targeted else " (not targeted)"
        say(f"{verdict.category}{aside}: {wording.verdict_sentence(verdict, report)}")
    for note in wording.verdict_notes(report, plan) if plan else ():
        say(note)


def show_pairs_used(plan: Plan) -> None:
    if plan.pairs and plan.pairs.used is not None:
        rest = f" No direction is known for: {', '.join(plan.pairs.unused_attributes)}."
        say(f"Used {plan.pairs.used} of {plan.pairs.rows} pairs.{rest if plan.pairs.unused_attributes else ''}")
