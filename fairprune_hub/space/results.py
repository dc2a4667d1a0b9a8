"""A result never changes: its address names one search and one selection from it, and so one set of weights."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

from fairprune_hub.checkpoint.metadata import read_metadata
from fairprune_hub.pipeline.study import Study
from fairprune_hub.plan import CurvePoint, Plan
from fairprune_hub.report import Report
from fairprune_hub.space.settings import Settings

EXAMPLE = "example"
EXAMPLE_FOLDER = Path(__file__).parents[1] / "data" / "example"


class Tested(NamedTuple):
    plan: Plan
    query: str
    stop: int
    report: Report


@dataclass(frozen=True, eq=False)
class Search:
    id: str
    settings: Settings
    study: Study
    tested: dict[str, Tested] = field(default_factory=dict)
    """By digest, the other selections that have met the test data. Cards count them."""

    @property
    def is_example(self) -> bool:
        return self.id == EXAMPLE

    def untested(self) -> "Search":
        return replace(self, tested={})

    @cached_property
    def strengths(self) -> list[CurvePoint]:
        return sorted((point for point in self.study.plan.curve if point.strength), key=lambda p: p.strength or 0)

    @property
    def stops(self) -> int:
        """The slider's stops: a tuned plan's strengths, or else each number of neurons."""
        return len(self.strengths or self.study.plan.path or self.study.plan.neurons)

    @property
    def chosen_stop(self) -> int:
        plan = self.study.plan
        return self.strengths.index(plan.point) + 1 if plan.point in self.strengths else len(plan.neurons)

    def at_stop(self, stop: int) -> Plan:
        if stop == self.chosen_stop:
            return self.study.plan
        if self.strengths:
            return self.study.plan.reselect(strength=self.strengths[stop - 1].strength)
        return self.study.plan.reselect(stop)

    def result(self, stop: int | None = None, without: Collection[str] = ()) -> "Result":
        """Equal selections get equal addresses."""
        stop = self.chosen_stop if stop is None else min(max(stop, 1), self.stops)
        offered = self.at_stop(stop)
        left_out = [neuron.label for neuron in offered.neurons if neuron.label in without]
        left_out = left_out[1:] if len(left_out) == len(offered.neurons) else left_out  # One must stay.
        query = urlencode({"stop": [] if stop == self.chosen_stop else [stop], "without": left_out}, doseq=True)
        return Result(self, offered.reselect(without=left_out) if left_out else offered, query, stop)

    @property
    def tested_results(self) -> list["Result"]:
        return [Result(self, tested.plan, tested.query, tested.stop) for tested in list(self.tested.values())]


@dataclass(frozen=True)
class Result:
    search: Search
    selected: Plan
    query: str = ""
    stop: int = 0

    @cached_property
    def digest(self) -> str:
        return self.selected.digest

    @property
    def is_changed(self) -> bool:
        return self.digest != self.search.study.report.plan_digest

    @property
    def report(self) -> Report | None:
        """On the test data. A changed selection has none until it is tested."""
        if not self.is_changed:
            return self.search.study.report
        return self.search.tested[self.digest].report if self.digest in self.search.tested else None

    @property
    def plan(self) -> Plan:
        """As it is published, counting the selections that were tested beside it."""
        return self.selected.with_tested([*self.search.tested, *(self.report.tested if self.report else ())])

    def address(self, part: str = "") -> str:
        return f"/results/{self.search.id}{'/' if part else ''}{part}{'?' if self.query else ''}{self.query}"


def load_example(folder: Path) -> Search:
    plan = Plan.load(folder)
    settings = Settings(
        str(plan.base.repo_id),
        tuple(plan.categories),
        plan.language,
        budget=plan.drift_budget,
        tune=bool(plan.tuned),
    )
    pictures = [path.read_bytes() for path in sorted(folder.glob("scores-*.png"))]
    return Search(EXAMPLE, settings, Study(plan, Report.load(folder), read_metadata(folder), pictures))
