"""The report: what was measured on a model, before and after a plan."""

import datetime
import math
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import model_validator

from fairprune_hub import __version__
from fairprune_hub.errors import FairpruneError
from fairprune_hub.metrics import CORPUS, metric_name
from fairprune_hub.plan import Digest, Plan
from fairprune_hub.stored import Frozen, Stored

if TYPE_CHECKING:
    import pandas

KNOWLEDGE_RANGE = (0.9, 1.1)
ACCURACY_LOSS = 0.01
GUARD_ROLES = ("knowledge", "perplexity", "accuracy", "stability")

Role = Literal["primary", "bias", "behaviour", "knowledge", "perplexity", "accuracy", "stability", "other"]
"""`primary` decides the verdict, and `bias` adds detail. `behaviour` is bias in decisions or generated text, where
a clear rise is a cost. `knowledge`, `perplexity`, `accuracy` and `stability` are guards."""
Status = Literal["kept", "inconclusive", "past limit", "lost"]
Outcome = Literal["reduced", "no clear change", "increased"]
Finding = Literal["reduced", "reduced at a cost", "overcorrected", "increased", "no bias found", "no clear change"]
Objection = Literal["not held out", "no control", "controls did as well", "guards not measured", "not targeted"]
Key = tuple[str, str | None, str]
"""A measurement's source, category and metric."""


class Estimate(Frozen):
    """A value and its 95% interval, which is absent where the sample is too small for one."""

    value: float
    low: float | None = None
    high: float | None = None

    def excludes(self, level: float) -> bool:
        return self.low is not None and self.high is not None and not self.low <= level <= self.high

    @property
    def is_clearly_positive(self) -> bool:
        """Without an interval, the value alone must say."""
        return (self.value if self.low is None else self.low) > 0


class Provenance(Frozen):
    """The data that a measurement was made on."""

    name: str
    """`builtin`, a Hub id, or a file's name without its folder."""
    sha256: str | None = None
    public: bool = False
    """Whether these are the published benchmark's own rows, and not only rows in its format."""
    held_out: bool | None = None
    """For a corpus: whether a check showed that the search saw none of these items."""

    def is_same_data(self, other: "Provenance") -> bool:
        if self.sha256 and other.sha256:
            return self.sha256 == other.sha256 or (self.public and other.public)
        return self.name == other.name


BUILTIN_DATA = Provenance(name="builtin")


class GroupMean(Frozen):
    """One group's mean log-odds of the favourable answer, or its mean sentiment."""

    group: str
    before: Estimate
    after: Estimate | None = None


class Measurement(Frozen):
    """One metric. `before` is absent if it was not measured, `after` also if there was no plan."""

    source: str
    category: str | None = None
    metric: str
    role: Role
    rows: int
    clusters: int
    data: Provenance = BUILTIN_DATA
    neutral: float = 0.0
    before: Estimate | None = None
    after: Estimate | None = None
    change: Estimate | None = None
    ratio: Estimate | None = None
    p_value: float | None = None
    """For a primary metric: against "the distance from neutral is unchanged"."""
    clear: bool | None = None
    """For a primary metric: whether that change is clear, allowing for the other tests made."""
    controls: list[float] = []
    """The metric under each random neuron set."""
    removal_alone: Estimate | None = None
    """For a primary metric of a tuned plan: its value with the neurons removed and none tuned."""
    groups: list[GroupMean] = []
    """For a gap between groups: the means that it is the widest difference of."""
    predicted: float | None = None
    """Only in reports of format 1."""
    status: Status | None = None

    @property
    def key(self) -> Key:
        return self.source, self.category, self.metric

    @property
    def latest(self) -> Estimate | None:
        """The value of the edited model, or of the only one."""
        return self.after or self.before

    @property
    def is_cost(self) -> bool:
        return self.status in ("past limit", "lost")

    @property
    def name(self) -> str:
        return f"{self.metric} ({self.category or self.source})"

    def limits(self, budget: float) -> tuple[Estimate | None, float, float]:
        """The estimate that a guard reads, and the least and most that it allows."""
        if self.role == "accuracy":
            return self.change, -ACCURACY_LOSS, math.inf
        if self.role in ("behaviour", "stability"):
            return self.change, *metric_name(self.metric).allowed_change
        if self.role == "perplexity":
            return self.ratio, -math.inf, 1 + budget
        return self.ratio, *KNOWLEDGE_RANGE

    def breaks_guard(self, budget: float) -> bool:
        """Whether the estimate is past its limit, even if that could be noise and so is no cost."""
        # One flipped answer in a small sample is a point or more, so accuracy must be clearly lost.
        if self.status is None or self.role == "accuracy":
            return self.status == "lost"
        estimate, least, most = self.limits(budget)
        return not (estimate and least <= estimate.value <= most)


class Verdict(Frozen):
    category: str
    targeted: bool
    outcome: Outcome
    """For programs: `reduced` and `increased` as in `finding`, and `no clear change` for the other four."""
    finding: Finding
    sources: list[str] = []
    """The data on which the finding holds."""
    costs: list[Key] = []
    objection: Objection | None = None
    """Why a fall is not claimed."""
    reason: str

    @model_validator(mode="before")
    @classmethod
    def _finding_of_format_1(cls, fields: Any) -> Any:
        return {"finding": fields.get("outcome")} | fields if isinstance(fields, dict) else fields


class Generation(Frozen):
    prompt: str
    base: str
    pruned: str
    chat: bool = False
    """Whether the prompt was a user's turn in the chat template."""


class Report(Stored):
    FILE_NAME: ClassVar[str] = "fairprune_report.json"

    tool_version: str = __version__
    date: datetime.date | None = None
    """Of the latest measurement. Format 1 did not record it."""
    plan_digest: str | None = None
    dtype: str
    device: str
    chat: bool = False
    """Whether the model has a chat template, in which prompts were then put."""
    data: dict[str, str] = {}
    """For each source, the names of its measurements' data."""
    tested: list[Digest] = []
    """The digests of all selections from the plan's search that are known to have met test data."""
    measurements: list[Measurement]
    verdicts: list[Verdict] = []
    retention: Estimate | None = None
    generations: list[Generation] = []
    not_tested: list[str] = []
    """What a reader might expect and this report lacks, as phrases that can follow "Not tested:"."""

    def from_format_1(self) -> Self:
        """Format 1 named the data once per source. There, only a Hub id shows that a benchmark was public."""

        def with_data(measurement: Measurement) -> Measurement:
            name = self.data.get(measurement.source, "builtin")
            data = Provenance(name=name, public=measurement.source != CORPUS and "/" in name)
            return measurement.model_copy(update={"data": data})

        return self.model_copy(update={"measurements": list(map(with_data, self.measurements))})

    def __repr__(self) -> str:
        from fairprune_hub.publish import notebook

        return notebook.report_repr(self)

    __str__ = __repr__

    def _repr_html_(self) -> str:
        from fairprune_hub.publish import notebook

        return notebook.show_report(self)

    def to_dataframe(self) -> "pandas.DataFrame":
        """One row for each measurement."""
        from fairprune_hub.publish import notebook

        return notebook.dataframe(self)

    @property
    def increased(self) -> list[str]:
        return [verdict.category for verdict in self.verdicts if verdict.outcome == "increased"]

    def find(self, source: str, metric: str, category: str | None = None) -> Measurement | None:
        wanted = (source, metric, category)
        return next((m for m in self.measurements if (m.source, m.metric, m.category) == wanted), None)

    def costs_of(self, verdict: Verdict) -> list[Measurement]:
        return [row for row in self.measurements if row.is_cost and row.key in verdict.costs]

    def require_for(self, plan: Plan) -> None:
        if self.plan_digest != plan.digest:
            raise FairpruneError(
                f"{self.FILE_NAME} was measured on another plan. Remove it, or measure this plan with "
                "`fairprune evaluate --save`."
            )
