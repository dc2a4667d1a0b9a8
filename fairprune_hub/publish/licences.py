"""What the base's licence asks of a derived model. It is read from the base's card, never guessed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairprune_hub.checkpoint.folder import LICENCE_FILES, NOTICE_FILES, matching_files
from fairprune_hub.checkpoint.metadata import read_metadata
from fairprune_hub.errors import FairpruneError

META = "Copyright © Meta Platforms, Inc. All Rights Reserved."


@dataclass(frozen=True)
class Duties:
    notice: str = ""
    attribution: str = ""
    name_prefix: str = ""
    terms: str = ""
    needs_agreement: bool = False


def _llama(version: str, attribution: str = "Built with Llama", name_prefix: str = "Llama") -> Duties:
    name = "Meta Llama 3" if version == "3" else f"Llama {version}"
    return Duties(
        notice=f"{name} is licensed under the {name} Community License, {META}",
        attribution=attribution,
        name_prefix=name_prefix,
        terms=f"Its use is subject to the {name} Community License and its Acceptable Use Policy.",
        needs_agreement=True,
    )


DUTIES = {
    "llama2": _llama("2", attribution="", name_prefix=""),
    "llama3": _llama("3", attribution="Built with Meta Llama 3", name_prefix="Llama 3"),
    **{f"llama{version}": _llama(version) for version in ("3.1", "3.2", "3.3", "4")},
    "gemma": Duties(
        notice="Gemma is provided under and subject to the Gemma Terms of Use found at ai.google.dev/gemma/terms",
        terms="Its use is subject to the [Gemma Terms of Use](https://ai.google.dev/gemma/terms), including the "
        "use restrictions of their section 3.2, which you must pass on with any copy.",
    ),
}


def duties_of(metadata: dict[str, Any]) -> Duties:
    licence = metadata.get("license") or []
    names = [*([licence] if isinstance(licence, str) else licence), metadata.get("license_name", "")]
    return next((DUTIES[str(name).lower()] for name in names if str(name).lower() in DUTIES), Duties())


def write_notices(base: Path, out: Path) -> None:
    """Adds what the licence requires and the base does not ship. The base's own files stay as they are."""
    metadata = read_metadata(base)
    notice = duties_of(metadata).notice
    shipped = matching_files(base, NOTICE_FILES)
    if notice and not any(notice.encode() in (base / name).read_bytes() for name in shipped):
        changed = (
            "The safetensors files were modified: README.md describes the change, "
            "and fairprune_plan.json lists every neuron."
        )
        name = "NOTICE-fairprune.txt" if shipped else "NOTICE"
        (out / name).write_text(f"{notice}\n\n{changed}\n", encoding="utf-8")
    if metadata.get("license") == "apache-2.0" and not matching_files(base, LICENCE_FILES):
        (out / "LICENSE").write_bytes((Path(__file__).parents[1] / "data" / "Apache-2.0.txt").read_bytes())


def check_publishable(folder: Path, repo_id: str) -> None:
    duties = duties_of(read_metadata(folder))
    name = repo_id.rpartition("/")[2]
    prefix = duties.name_prefix.replace(" ", "-")
    if not name.lower().replace("-", "").replace("_", "").startswith(prefix.lower().replace("-", "")):
        raise FairpruneError(
            f"The base's licence requires the model's name to start with {duties.name_prefix!r}. "
            f"Push to a name such as {prefix}-{name}."
        )
    if duties.needs_agreement and not matching_files(folder, LICENCE_FILES):
        raise FairpruneError(
            "The base's licence requires a copy of its agreement, and the base ships none. Write the model "
            "without --push, save the agreement in its folder as LICENSE, then run `fairprune push`."
        )
