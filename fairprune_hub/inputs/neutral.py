"""Bundled neutral text. Selection sees the split `guard`; a card's drift comes from `report`."""

from typing import Literal

from fairprune_hub.inputs.records import bundled_rows
from fairprune_hub.options import Language


def neutral_text(split: Literal["guard", "report"], language: Language) -> list[str]:
    """All passages of the language, and every third of the other."""
    rows = [row for row in bundled_rows("neutral.jsonl") if row["split"] == split]
    own = [row["text"] for row in rows if row["language"] == language]
    return own + [row["text"] for row in rows if row["language"] != language][::3]
