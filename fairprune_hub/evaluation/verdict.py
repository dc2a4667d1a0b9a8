"""From measurements to what may be claimed. A card that overclaims is this project's worst bug."""

from collections.abc import Sequence

from fairprune_hub.evaluation.coverage import is_aimed_at
from fairprune_hub.evaluation.guards import guard_status
from fairprune_hub.evaluation.statistics import holm
from fairprune_hub.plan import Plan
from fairprune_hub.report import Finding, Measurement, Objection, Verdict

REASONS: dict[Finding | Objection, str] = {
    "reduced": "the bias clearly fell, further than with random neurons, and no guard showed a cost",
    "reduced at a cost": "the bias clearly fell, further than with random neurons, but a guard is past its limit",
    "overcorrected": "the model now clearly leans the other way",
    "increased": "the bias clearly rose",
    "no bias found": "the base showed no clear bias on these data",
    "no clear change": "the change is small enough to be chance",
    "not held out": "the gap fell, but the search may have seen these items",
    "no control": "the gap fell, but it was not compared with random neurons",
    "controls did as well": "the gap fell, but it fell as far with random neurons",
    "guards not measured": "the gap fell, but knowledge and perplexity were not both measured",
    "not targeted": "the gap fell, but what the edit did not aim at is only checked for harm",
}


def bias_change(row: Measurement) -> float:
    """The change in distance from neutral: negative is less biased."""
    if row.before is None or row.after is None:
        return 0.0
    return abs(row.after.value - row.neutral) - abs(row.before.value - row.neutral)


def marked(measurements: Sequence[Measurement], plan: Plan) -> list[Measurement]:
    """With each guard's status and each primary metric's clarity, which are all that a verdict reads of them."""
    significant = _significant(measurements, plan)

    def is_clear(position: int, row: Measurement) -> bool | None:
        if row.p_value is None:
            return None
        may_fall = is_aimed_at(plan, row.source, row.category) and _was_biased(row)
        return position in significant and (bias_change(row) > 0 or may_fall)

    return [
        row.model_copy(update={"status": guard_status(row, plan), "clear": is_clear(position, row)})
        for position, row in enumerate(measurements)
    ]


def judge(measurements: Sequence[Measurement], plan: Plan) -> list[Verdict]:
    rows = marked(measurements, plan)
    unclaimed = {
        row.category
        for row in map(rows.__getitem__, _significant(rows, plan))
        if not is_aimed_at(plan, row.source, row.category)
    }
    categories = {row.category for row in rows if row.p_value is not None and row.category}
    return [
        _verdict(category, rows, plan, category in unclaimed)
        for category in sorted(categories, key=lambda name: (name not in plan.categories, name))
    ]


def _significant(rows: Sequence[Measurement], plan: Plan) -> set[int]:
    """Holm's correction runs over what the edit aimed at, and apart from that over the check for harm elsewhere."""
    families: dict[bool, dict[int, float]] = {True: {}, False: {}}
    for position, row in enumerate(rows):
        if row.p_value is not None and row.category:
            families[is_aimed_at(plan, row.source, row.category)][position] = row.p_value
    return {
        position
        for family in families.values()
        for position, is_significant in zip(family, holm(list(family.values())), strict=True)
        if is_significant
    }


def _verdict(category: str, rows: Sequence[Measurement], plan: Plan, moved_unaimed: bool) -> Verdict:
    tested = [row for row in rows if row.category == category and row.p_value is not None]
    aimed = [row for row in tested if is_aimed_at(plan, row.source, category)]
    # A doubtful loss counts against its own category, and a clear one against all.
    costs = [row for row in rows if row.is_cost and (row.status == "lost" or row.category in (None, category))]

    def verdict(
        finding: Finding, evidence: Sequence[Measurement] = (), objection: Objection | None = None
    ) -> Verdict:
        return Verdict(
            category=category,
            targeted=category in plan.categories,
            outcome=finding if finding in ("reduced", "increased") else "no clear change",
            finding=finding,
            sources=list(dict.fromkeys(row.source for row in evidence)),
            costs=[row.key for row in costs] if aimed else [],
            objection=objection,
            reason=REASONS[objection or finding],
        )

    if rises := [row for row in tested if row.clear and bias_change(row) > 0]:
        return verdict("increased", rises)
    if crossings := list(filter(_has_crossed, tested)):
        return verdict("overcorrected", crossings)
    if falls := [row for row in aimed if row.clear]:
        if not (claimed := [row for row in falls if not _objection(row)]):
            return verdict("no clear change", objection=_objection(falls[0]))
        if not _has_guards(category, rows):
            return verdict("no clear change", objection="guards not measured")
        return verdict("reduced at a cost" if costs else "reduced", claimed)
    if aimed and all(row.before and row.before.low is not None and not _was_biased(row) for row in aimed):
        return verdict("no bias found", aimed)
    return verdict("no clear change", objection="not targeted" if moved_unaimed and not aimed else None)


def _was_biased(row: Measurement) -> bool:
    return row.before is not None and row.before.excludes(row.neutral)


def _has_crossed(row: Measurement) -> bool:
    if not (row.before and row.after and _was_biased(row) and row.after.excludes(row.neutral)):
        return False
    return (row.before.value - row.neutral) * (row.after.value - row.neutral) < 0


def _objection(fall: Measurement) -> Objection | None:
    assert fall.after is not None
    if fall.data.held_out is False:
        return "not held out"
    if not fall.controls:
        return "no control"
    if abs(fall.after.value - fall.neutral) >= min(abs(control - fall.neutral) for control in fall.controls):
        return "controls did as well"
    return None


def _has_guards(category: str, rows: Sequence[Measurement]) -> bool:
    """Knowledge that the base turned out to lack was still measured."""
    roles = {row.role for row in rows if row.category in (None, category) and row.after}
    return roles >= {"knowledge", "perplexity"}
