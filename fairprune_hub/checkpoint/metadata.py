"""What a model's or an adapter's card says in its front matter."""

from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from fairprune_hub.errors import FairpruneError

INHERITED = ("license", "license_name", "license_link", "language")


def read_metadata(folder: Path) -> dict[str, Any]:
    """The licence and the languages. Nothing else is inherited."""
    card = folder / "README.md"
    try:
        front = (metadata_load(card) if card.is_file() else None) or {}
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise FairpruneError(
            "The README.md of the model or its adapter is not UTF-8 text with valid YAML front matter, so its "
            "licence is unknown. Correct it."
        ) from error
    return {key: front[key] for key in INHERITED if _is_names(front.get(key))}


def _is_names(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(name, str) for name in value))
