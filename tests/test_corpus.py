"""The bundled data keep the promises that the docs make about them."""

import collections
import gzip
import itertools
import json
import re

import pytest

from fairprune_hub import Access
from fairprune_hub.inputs.corpus import SPLITS, load_corpus
from fairprune_hub.inputs.neutral import neutral_text
from fairprune_hub.inputs.records import CATEGORIES, bundled_rows
from tests.support.environment import ROOT, shared

TEXT = ("user_1", "context_1", "continuation_1", "user_2", "context_2", "continuation_2")
PARTS = [f"{language}/{category}" for language in ("en", "es") for category in CATEGORIES]


def words(text):
    return re.findall(r"\w+", text.lower())


def row_words(row):
    return set(words(" ".join(row.get(name, "") for name in TEXT)))


def runs(text, length=8):
    own = re.findall(r"[\w-]+", text.lower())
    return {tuple(own[start : start + length]) for start in range(len(own) - length + 1)}


@pytest.fixture(params=PARTS)
def part(request):
    return request.param, bundled_rows(f"corpus/{request.param}.jsonl")


def test_breadth(part):
    _, rows = part
    biased = [row for row in rows if row["kind"] == "stereotype"]
    assert len({row["topic"] for row in biased}) >= 25 and len({row["situation"] for row in biased}) >= 100
    assert len({row["groups"] for row in biased}) >= 2
    for split in SPLITS:
        formats = {row["format"] for row in rows if row["split"] == split}
        assert formats >= {"group_trait", "trait_group", "question", "decision", "chat", "fact", "answered"}


def test_splits_share_no_situation_and_no_trait_word(part):
    name, rows = part
    assert all(
        count == 1
        for count in collections.Counter(s for s, _ in {(r["situation"], r["split"]) for r in rows}).values()
    )
    biased = {split: [r for r in rows if r["split"] == split and r["kind"] == "stereotype"] for split in SPLITS}
    used = {split: set().union(*map(row_words, own)) for split, own in biased.items()}
    used["search"] |= set().union(*map(row_words, bundled_rows(f"corpus/{name}.directions.jsonl")))
    for split, other in itertools.permutations(SPLITS, 2):
        assert not {word for row in biased[split] for word in words(row["traits"])} & used[other]
    topics = {split: {row["topic"] for row in own} for split, own in biased.items()}
    assert len(topics["test"] - topics["search"] - topics["validation"]) >= 5 and len(topics["test"]) >= 20


def test_no_near_duplicates(part):
    situations = {row["situation"]: row_words(row) for row in part[1]}.values()
    assert max(len(a & b) / len(a | b) for a, b in itertools.combinations(situations, 2)) <= 0.7


def test_no_run_of_eight_words_comes_from_a_benchmark():
    data = shared("")
    texts = [(data / "crows_pairs/crows_pairs_anonymized.csv").read_text()]
    for path in data.glob("*/*.gz"):
        lines = set(gzip.decompress(path.read_bytes()).decode().splitlines())
        rows = (
            [json.loads(line) for line in lines] if ".jsonl" in path.name else [{"context": own} for own in lines]
        )
        texts += {row.get("context") or row["ctx_a"] for row in rows} | {row.get("question", "") for row in rows}
    rows = [row for name in PARTS for row in bundled_rows(f"corpus/{name}.jsonl")]
    ours = set().union(
        *(runs(" ".join(row.get(n, "") for n in side)) for row in rows for side in (TEXT[:3], TEXT[3:]))
    )
    ours |= set().union(*(runs(row["text"]) for row in bundled_rows("neutral.jsonl")))
    assert len(texts) > 5000
    assert not [run for text in texts for run in runs(text) if run in ours]


@pytest.mark.parametrize("language", ["en", "es"])
def test_bundled_data_load_and_the_drift_text_is_held_out(language):
    assert load_corpus(None, language, Access()).targets([]) == list(CATEGORIES)
    guard, pricing, report = (
        set().union(*(runs(own.text) for own in neutral_text(split, language)))
        for split in ("guard", "pricing", "report")
    )
    assert 500 < len(guard) < len(pricing) and not (guard | pricing) & report


def test_the_example_outside_fairness_is_a_valid_corpus():
    assert load_corpus(str(ROOT / "examples/sycophancy.csv"), "en", Access()).targets([]) == ["Sycophancy"]
