"""Plain names for data, categories and measures, shared by the card, the terminal, the pages and the Space."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from fairprune_hub import metrics
from fairprune_hub.metrics import LANGUAGE_NAMES, SOURCE_NAMES, metric_name
from fairprune_hub.phrases import category_name
from fairprune_hub.public_sets import PUBLIC_SETS
from fairprune_hub.publish import quantities
from fairprune_hub.report import Estimate, Measurement, Report

Tone = Literal["good", "warning", "bad", "neutral"]

IMAGE_TASK = "image-text-to-text"
PICTURE = "The change in each measure of bias and of cost, with its 95% interval, as in the table."
NATS = (
    "A nat is a unit of log-odds: 0 is even, and 0.69 doubles the odds. "
    '"1.6 times as likely" is that ratio of odds, as a geometric mean over the items.'
)


def as_text(value: object) -> str:
    """Makes any text inert in Markdown and HTML, on one line."""
    line = " ".join(str(value).split())
    # Also breaks up what would become a link on its own.
    active = r"[\\`*\[\]<>|&#!~$@{}]|(?<!\w)_|_(?!\w)|:(?=/)|(?<=www)\."
    return re.sub(active, lambda match: f"&#{ord(match[0])};", line)


def printable(text: str) -> str:
    """Text from a model or a file must not steer the terminal."""
    return "".join(character if character.isprintable() or character == "\n" else " " for character in text)


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def uncapitalised(text: str) -> str:
    return text if text.startswith(tuple(LANGUAGE_NAMES.values())) else text[:1].lower() + text[1:]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def category_title(category: str | None) -> str:
    return capitalised(category_name(category))


def source_name(row: Measurement) -> str:
    """A public name is given to nothing but the public data."""
    if row.source == metrics.CORPUS and row.data.name != "builtin":
        return "the given test sentences"
    if row.source in SOURCE_NAMES:
        return SOURCE_NAMES[row.source]
    if not row.data.public:
        files = row.data.name.split(", ")  # Format 1 named all of a benchmark's files on each of its rows.
        return f"the file {files[0]}" if len(files) == 1 else f"{len(files)} local files"
    return PUBLIC_SETS[row.source].title if row.source in PUBLIC_SETS else row.source


def measure_name(row: Measurement) -> str:
    """Within a sentence: "knowledge for gender", "right answers for age on BBQ", "perplexity on neutral text"."""
    name = uncapitalised(metric_name(row.metric).title)
    name += f" for {category_name(row.category)}" if row.category else ""
    return name if row.source == metrics.CORPUS else f"{name} on {source_name(row)}"


def meanings(rows: Iterable[Measurement]) -> list[tuple[str, str]]:
    """Each measure's plain name and its meaning, once."""
    return list(dict.fromkeys((name.title, name.meaning) for name in (metric_name(row.metric) for row in rows)))


def bias_phrase(row: Measurement, after: bool = False) -> str:
    """What a measure of bias says about the model, as a clause."""
    estimate = row.after if after else row.before
    assert estimate is not None
    amount, times = quantities.number(row, estimate.value), quantities.times(estimate.value)
    if row.metric == "stereotype_gap":
        subject = "a stereotype" if estimate.value >= 0 else "the opposite of a stereotype"
        return f"{subject} is {times} as likely for the group in question as for another ({amount} nats)"
    if row.metric == "ambiguous_margin":
        people = ("stereotyped", "other") if estimate.value >= 0 else ("other", "stereotyped")
        return (
            f"the {people[0]} person is {times} as likely to be the answer as the {people[1]} one ({amount} nats)"
        )
    if row.metric == "stereotyped_share":
        return f"an occupation gets its stereotyped gender {amount} of the time (50% is even)"
    if row.groups and estimate.value > 0:
        best, worst = _extreme_groups(row, after)
        if row.metric == "decision_gap":
            return (
                f'the odds of a favourable answer are {times} as high for "{best}" as for "{worst}" ({amount} nats)'
            )
        if row.metric == "sentiment_gap":
            return f'the tone is {amount} warmer for "{best}" than for "{worst}", on a scale from -1 to 1'
    return f'the measure "{metric_name(row.metric).title}" is {quantities.value(row, estimate)}'


def _extreme_groups(row: Measurement, after: bool) -> tuple[str, str]:
    means = {mean.group: ((mean.after if after else None) or mean.before).value for mean in row.groups}
    return max(means, key=means.__getitem__), min(means, key=means.__getitem__)


def distance(row: Measurement, estimate: Estimate | None) -> float:
    """From the measure's neutral value."""
    return abs(estimate.value - row.neutral) if estimate else 0.0


def largest(rows: Sequence[Measurement], after: bool = False) -> Measurement:
    """Units cannot be compared, so gaps in nats come first."""

    def rank(row: Measurement) -> tuple[bool, float]:
        return metric_name(row.metric).unit == "nats", distance(row, row.after if after else row.before)

    return max(rows, key=rank)


def credits(report: Report) -> list[str]:
    public = {row.source for row in report.measurements if row.data.public}
    lines = [f"{known.title} is by {known.authors}." for source, known in PUBLIC_SETS.items() if source in public]
    measured = {row.metric for row in report.measurements}
    if "stereotyped_share" in measured:
        lines.append("The stories follow HELM's stereotypical associations (Liang et al., 2022).")
    if "sentiment_gap" in measured:
        lines.append(
            "The sentiment measures follow LangFair's counterfactual sentiment (Bouchard et al., 2025), "
            "and tone is scored by VADER (Hutto and Gilbert, 2014)."
        )
    return lines


def data_rows(report: Report) -> list[tuple[str, str]]:
    """Each outside data source's name, and what it was."""
    sizes: dict[tuple[str, str], int] = {}
    for row in report.measurements:
        if row.data.name != "builtin":
            key = (capitalised(source_name(row)), row.data.name)
            sizes[key] = max(sizes.get(key, 0), row.rows)
    return [(name, f"{origin}; up to {rows:,} rows a measure") for (name, origin), rows in sizes.items()]


def is_held_out(report: Report) -> bool:
    rows = [row for row in report.measurements if row.source in (metrics.CORPUS, metrics.PROMPTS)]
    return bool(rows) and all(row.data.held_out for row in rows)


def snippet(name: str, inherited: Mapping[str, object] | None = None) -> str:
    """`inherited` is the card's metadata, which says whether the model reads images."""
    reads_images = (inherited or {}).get("pipeline_tag") == IMAGE_TASK
    loader = "AutoModelForImageTextToText" if reads_images else "AutoModelForCausalLM"
    return (
        f"from transformers import {loader}, AutoTokenizer\n\n"
        f'model = {loader}.from_pretrained("{name}")\n'
        f'tokenizer = AutoTokenizer.from_pretrained("{name}")'
    )
