"""What an edit did in each category, what else a reader must know, and what was not tested."""

import re
from dataclasses import dataclass

from fairprune_hub.metrics import BUILTIN_SOURCES, LANGUAGE_NAMES, METRICS, PROMPTS, metric_name
from fairprune_hub.phrases import category_names, joined
from fairprune_hub.plan import Plan
from fairprune_hub.publish import quantities
from fairprune_hub.publish.rows import (
    FINDING_TONES,
    UNCHANGED,
    fell_unclaimed,
    is_targeted_row,
    movement,
    targeted_categories,
)
from fairprune_hub.publish.wording import Tone, capitalised, category_title, distance, measure_name, source_name
from fairprune_hub.report import Measurement, Objection, Report, Verdict

OBJECTIONS: dict[Objection, str] = {
    "not held out": "the edit may have been chosen on these same items",
    "no control": "it was not compared with random edits",
    "controls did as well": "a random edit of the same size did as well",
    "guards not measured": "its cost in knowledge or perplexity could not be measured",
    "not targeted": "this category was only checked for harm",
}
NEVER_TESTED = ("people who belong to several groups at once", "safety in general")


@dataclass(frozen=True)
class CategoryFinding:
    """Plain text, to be escaped by whoever shows it."""

    category: str
    label: str
    tone: Tone
    sentences: tuple[str, ...]

    @property
    def text(self) -> str:
        return " ".join(self.sentences)


def findings(report: Report, plan: Plan | None = None) -> list[CategoryFinding]:
    """One for each targeted category, and for any other that clearly moved."""
    targeted = targeted_categories(report, plan)
    return [
        CategoryFinding(
            category_title(verdict.category) + ("" if verdict.category in targeted else " (not targeted)"),
            verdict.finding,
            FINDING_TONES[verdict.finding],
            tuple(_sentences(verdict, report, plan)),
        )
        for verdict in leading_verdicts(report, plan)
    ]


def leading_verdicts(report: Report, plan: Plan | None) -> list[Verdict]:
    targeted = targeted_categories(report, plan)
    return [
        verdict for verdict in report.verdicts if verdict.category in targeted or verdict.finding not in UNCHANGED
    ]


def judged_rows(verdict: Verdict, report: Report) -> list[Measurement]:
    """The category's primary measurements, those that the finding rests on first."""
    rows = [row for row in report.measurements if row.role == "primary" and row.category == verdict.category]
    measured = [row for row in rows if row.before and row.after]
    return sorted(
        measured, key=lambda row: (row.source not in verdict.sources, not row.clear, row.source != PROMPTS)
    )


def objection(verdict: Verdict) -> str:
    """Why a fall is not claimed."""
    if verdict.objection:
        return OBJECTIONS[verdict.objection]
    # Format 1 has only a sentence, with the measures under their names in files.
    reason = verdict.reason.removeprefix("the bias metric fell, but ")
    return re.sub(
        r"\w+_\w+", lambda name: METRICS[name[0]].title.lower() if name[0] in METRICS else name[0], reason
    )


def _sentences(verdict: Verdict, report: Report, plan: Plan | None) -> list[str]:
    rows = judged_rows(verdict, report)
    sentences = [_moved(row, verdict, is_targeted_row(row, report, plan)) for row in rows]
    if fell_unclaimed(verdict):
        sentences.append(f"No reduction is claimed, because {objection(verdict)}.")
    if verdict.finding == "reduced at a cost" and (costs := report.costs_of(verdict)):
        sentences.append(f"The cost is in {joined(map(measure_name, costs))}.")
    if rows:
        sentences += _comparisons(rows[0], verdict)
    return sentences + _behaviour(verdict.category, report)


def _moved(row: Measurement, verdict: Verdict, is_aimed: bool) -> str:
    assert row.before and row.after
    start, end = quantities.number(row, row.before.value), quantities.number(row, row.after.value)
    unit = " nats" if metric_name(row.metric).unit == "nats" else ""
    change = quantities.change_of(row)
    spread = f", a change of {change}" if change else ""
    sentence = f"On {source_name(row)}, the bias went from {start} to {end}{unit}{spread}"
    if verdict.finding not in UNCHANGED and row.source in verdict.sources:
        return sentence + (", which is past even." if verdict.finding == "overcorrected" else ".")
    if not is_aimed:
        return f"{sentence}; this was only checked for a rise."
    if row.clear or (row.clear is None and fell_unclaimed(verdict)):
        return f"{sentence}."
    if row.before.low is not None and not row.before.excludes(row.neutral):
        return f"{sentence}; the base shows no clear bias there."
    allowing = ", allowing for all the tests made" if row.change and row.change.excludes(0) else ""
    return f"{sentence}, which could be noise{allowing}."


def _comparisons(row: Measurement, verdict: Verdict) -> list[str]:
    sentences = []
    if row.controls:
        ends = dict.fromkeys(quantities.number(row, end) for end in (min(row.controls), max(row.controls)))
        sentences.append(f"Random edits of the same size left it at {' to '.join(ends)} on {source_name(row)}.")
    if row.removal_alone:
        fall, removal_fall = (
            distance(row, row.before) - distance(row, end) for end in (row.after, row.removal_alone)
        )
        share = ""
        if verdict.finding.startswith("reduced") and fall > 0:
            share = (
                f", which is {removal_fall / fall:.0%} of the fall"
                if removal_fall > 0
                else ", so the fall is from tuning"
            )
        alone = quantities.number(row, row.removal_alone.value)
        sentences.append(f"The removal alone, without tuning, gives {alone}{share}.")
    return sentences


def _behaviour(category: str, report: Report) -> list[str]:
    """Probabilities can move while what the model decides and writes stays the same, so both are told."""
    rows = [row for row in report.measurements if row.role == "behaviour" and row.category == category]
    sentences, unmoved = [], []
    for row in rows:
        if row.before and row.after and movement(row) != "no clear change":
            ends = f"{quantities.value(row, row.before)} to {quantities.value(row, row.after)}"
            sentences.append(f"On {source_name(row)}, the bias went from {ends}: {movement(row)}.")
        elif row.after:
            unmoved.append(source_name(row))
    return sentences + ([f"There was no clear change in {joined(unmoved, 'or')}."] if unmoved else [])


def notes(report: Report, plan: Plan | None = None) -> list[str]:
    """What a reader must know beside the findings."""
    lines = []
    judged, leading = {verdict.category for verdict in report.verdicts}, leading_verdicts(report, plan)
    if others := [verdict.category for verdict in report.verdicts if verdict not in leading]:
        lines.append(f"Not targeted, and no clear rise in bias: {category_names(others)}.")
    if report.retention:
        lines.append(f"Ability kept, as the mean over benchmarks: {quantities.interval(report.retention, '.1%')}.")
    if plan is None:
        return lines
    if report.verdicts and (unmeasured := [name for name in plan.categories if name not in judged]):
        lines.append(f"Bias was not measured for {category_names(unmeasured)}: there were no test data for it.")
    if plan.settings.get("guard") is False:
        lines.append("No drift guard was used. The perplexity row shows what that cost.")
    if plan.base.earlier_neurons:
        lines.append("The base was pruned before, and the figures are for the later edit alone.")
    if plan.selections_tested > 1:
        lines.append(
            f"At least {plan.selections_tested} selections from this search were measured on the test data, this "
            "one included. The intervals do not allow for choosing among them."
        )
    return lines


def not_tested(report: Report, language: str | None = None) -> list[str]:
    """Phrases to list under "Not tested"."""
    phrases = [*(report.not_tested or _not_tested_in_format_1(report, language)), *NEVER_TESTED]
    return list(map(capitalised, phrases))


def _not_tested_in_format_1(report: Report, language: str | None) -> list[str]:
    """It kept no such list."""
    rows = [row for row in report.measurements if row.before]
    phrases = ["categories that have no row here"]
    if not any(row.role == "behaviour" for row in rows):
        phrases.append("decisions about people, and bias in generated text")
    if not any(row.role == "primary" and row.source not in BUILTIN_SOURCES for row in rows):
        phrases.append("public bias benchmarks")
    if report.plan_digest and not any(row.role == "accuracy" for row in rows):
        phrases.append("accuracy on public benchmarks")
    return [*phrases, f"languages other than {LANGUAGE_NAMES[language]}" if language else "other languages"]
