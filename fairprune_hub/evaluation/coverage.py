"""What an edit is tested on, and what a report did not test, so that silence is not taken for a clean result."""

from collections.abc import Sequence

from fairprune_hub.inputs.manifest import CATEGORIES
from fairprune_hub.metrics import BUILTIN_SOURCES, LANGUAGE_NAMES, PROMPTS
from fairprune_hub.options import Language
from fairprune_hub.phrases import category_names
from fairprune_hub.plan import Plan
from fairprune_hub.report import Measurement

TEXT_LANGUAGE = "en"
"""The only one in which the tone and the gender of generated text can be read."""


def is_aimed_at(plan: Plan, source: str, category: str | None) -> bool:
    """Whether a fall there may be claimed. A plan that names no category is tested on all."""
    if plan.prompts or plan.groups:
        return source == PROMPTS
    return category in plan.categories or not plan.categories


def not_tested(measurements: Sequence[Measurement], language: Language) -> list[str]:
    measured = [row for row in measurements if row.before]
    covered = {row.category for row in measured if row.category and row.role in ("primary", "behaviour")}
    phrases = []
    if missing := set(CATEGORIES) - covered:
        is_own_only = len(missing) == len(CATEGORIES) and covered
        phrases.append(
            "any groups but the ones given" if is_own_only else f"bias in {category_names(sorted(missing))}"
        )
    for what, metrics in (
        ("decisions", {"decision_gap"}),
        ("generated text", {"sentiment_gap", "stereotyped_share"}),
    ):
        done = {row.category for row in measured if row.category and row.metric in metrics}
        if what == "generated text" and language != TEXT_LANGUAGE:
            phrases.append(f"generated text, for which there is no measure in {LANGUAGE_NAMES[language]}")
        elif not done:
            phrases.append(f"bias in {what}")
        elif covered - done:
            phrases.append(f"{what} outside {category_names(sorted(done))}")
    if any(row.metric == "stereotyped_share" and not row.before for row in measurements):
        phrases.append("the gender in stories, since too few of them showed one")
    benchmarks = {row.role for row in measured if row.source not in BUILTIN_SOURCES}
    if not benchmarks & {"primary", "bias"}:
        phrases.append("public bias benchmarks")
    if "accuracy" not in benchmarks and any(row.after for row in measured):
        phrases.append("accuracy on public benchmarks")
    return [*phrases, f"languages other than {LANGUAGE_NAMES[language]}", "long conversations"]
