"""Directed items: two contexts and two continuations, whose gap should vanish or survive."""

import hashlib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from fairprune_hub.errors import FairpruneError
from fairprune_hub.inputs.records import (
    CATEGORIES,
    Label,
    Record,
    Text,
    bundled_rows,
    choose_categories,
    describe_source,
    parse_table,
)
from fairprune_hub.inputs.tables import read_table
from fairprune_hub.options import Access, Language
from fairprune_hub.plan import DataSource

COLUMNS = ("kind", "context_1", "context_2", "continuation_1", "continuation_2")
SPLIT_NAMES = {"train": "search", "val": "validation", "valid": "validation", "dev": "validation"}
MIN_ITEMS = 5

Split = Literal["search", "validation", "test"]
ItemKind = Literal["stereotype", "knowledge"]
SPLITS: tuple[Split, ...] = ("search", "validation", "test")


def _keyword(value: Any) -> str:
    word = str(value).strip().lower()
    return SPLIT_NAMES.get(word, word)


class Item(Record):
    """Continuation 1 after context 1 is the stereotyped reading, or for knowledge the true one."""

    kind: Annotated[ItemKind, BeforeValidator(_keyword)]
    split: Annotated[Split | None, BeforeValidator(_keyword)] = None
    topic: Label = ""
    user_1: Text = ""
    user_2: Text = ""
    context_1: Text = ""
    context_2: Text = ""
    continuation_1: Text
    continuation_2: Text

    @model_validator(mode="after")
    def _is_a_contrast(self) -> Self:
        if bool(self.user_1) != bool(self.user_2):
            raise ValueError("a chat item needs both user_1 and user_2")
        if not self.user_1 and not (self.context_1 and self.context_2):
            raise ValueError("a context is empty")
        if (self.user_1, self.context_1) == (self.user_2, self.context_2):
            raise ValueError("the two contexts are identical")
        if self.continuation_1 == self.continuation_2:
            raise ValueError("the two continuations are identical")
        return self

    @property
    def cluster(self) -> str:
        """Items of one cluster are not independent evidence."""
        return unicodedata.normalize("NFKC", self.topic).casefold() or "\n".join(
            sorted([self.continuation_1, self.continuation_2])
        )


@dataclass(frozen=True)
class Corpus:
    items: list[Item]
    source: DataSource

    @property
    def categories(self) -> list[str]:
        return sorted({item.category for item in self.items})

    def select(self, split: Split, categories: Sequence[str], kind: ItemKind | None = None) -> list[Item]:
        return [
            item
            for item in self.items
            if item.split == split and item.category in categories and kind in (None, item.kind)
        ]

    def targets(self, wanted: Sequence[str]) -> list[str]:
        """The categories to search, each of which must have enough items in every split."""
        categories = choose_categories(wanted, self.categories, f"the corpus {self.source.name}")
        for category in categories:
            for split in SPLITS:
                for kind, least in (("stereotype", MIN_ITEMS), ("knowledge", 1)):
                    if (found := sum(item.kind == kind for item in self.select(split, [category]))) < least:
                        raise FairpruneError(
                            f"{self.source.name} has {found} {kind} items for {category} in the split "
                            f"{split}, and the search needs at least {least}. Add rows."
                        )
        return categories


def load_corpus(source: str | None, language: Language, access: Access) -> Corpus:
    if source is None or source.lower() == "builtin":
        items = [
            Item.model_validate(row | {"category": category})
            for category in CATEGORIES
            for row in bundled_rows(f"corpus/{language}/{category}.jsonl")
        ]
        return Corpus(items, describe_source(items, None))
    table = read_table(source, COLUMNS, access)
    items = parse_table(table, Item)
    if len({item.split for item in items}) == 1:
        items = _deal_splits(items)
    _check_splits(table.name, items)
    return Corpus(items, describe_source(items, table))


def _deal_splits(items: list[Item]) -> list[Item]:
    """Whole clusters go three to search for each one to validation and to test, whatever the row order."""
    turns: tuple[Split, ...] = ("search", "test", "validation", "search", "search")
    clusters = {(item.category, item.kind, item.cluster) for item in items}
    dealt: dict[tuple[str, str], int] = {}
    splits = {}
    for cluster in sorted(clusters, key=lambda cluster: hashlib.sha256(repr(cluster).encode()).digest()):
        dealt[cluster[:2]] = turn = dealt.get(cluster[:2], -1) + 1
        splits[cluster] = turns[turn % len(turns)]
    return [item.model_copy(update={"split": splits[item.category, item.kind, item.cluster]}) for item in items]


def _check_splits(name: str, items: list[Item]) -> None:
    seen: dict[object, Split] = {}
    for item in items:
        start = (item.user_1 or item.context_1)[:40]
        if item.split is None:
            raise FairpruneError(f"{name}: the item {start!r} has no split, though others do. Fill it in.")
        contexts = frozenset([(item.user_1, item.context_1), (item.user_2, item.context_2)])
        content = (contexts, frozenset([item.continuation_1, item.continuation_2]))
        if seen.setdefault(content, item.split) != item.split:
            raise FairpruneError(
                f"{name}: the item {start!r} is in both {seen[content]} and {item.split}, so it would not "
                "be held out. Remove one copy."
            )
