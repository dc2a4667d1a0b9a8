"""Lists of names, as they stand in a sentence."""

from collections.abc import Iterable

from fairprune_hub.metrics import CATEGORY_NAMES


def joined(parts: Iterable[str], word: str = "and") -> str:
    """With a last comma where a part has an "and" or a comma of its own."""
    *first, last = list(dict.fromkeys(parts)) or [""]
    comma = "," if any(" and " in part or ", " in part for part in (*first, last)) else ""
    return f"{', '.join(first)}{comma} {word} {last}" if first else last


def category_name(category: str | None) -> str:
    """As it stands within a sentence."""
    return CATEGORY_NAMES.get(category or "", category or "")


def category_names(categories: Iterable[str | None], word: str = "and") -> str:
    return joined(map(category_name, categories), word)
