"""What a visitor asked for. A result keeps it, to show it and to start the next job from."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fairprune_hub.errors import FairpruneError
from fairprune_hub.options import DRIFT_BUDGET, Language, Selection
from fairprune_hub.phrases import category_name
from fairprune_hub.publish.wording import LANGUAGE_NAMES
from fairprune_hub.space import admission
from fairprune_hub.space.controls import CONTROLS
from fairprune_hub.space.disk import Disk, HeldFile

BUILTIN, PUBLIC, MY_PAIRS, MY_CORPUS = "Built-in corpus", "Public pairs", "My pairs", "My corpus"
DATA_CHOICES = (BUILTIN, PUBLIC, MY_PAIRS, MY_CORPUS)
METHODS = {method: CONTROLS[f"--method {method}"] for method in ("signed", "differential")}
PAIR_COLUMNS = ("prompt_1", "prompt_2", "category", "attribute_1", "attribute_2")
SOURCES = ("prompts", "groups", "protect", "pairs", "corpus")
"""The fields of `Selection` that take a file."""


@dataclass(frozen=True)
class Typed:
    """Tables that were typed and not uploaded."""

    prompts: str = ""
    """One a line."""
    favourable: str = "Yes"
    unfavourable: str = "No"
    groups: str = ""
    """GROUP: PERSON on each line."""
    protect: str = ""
    pairs: Sequence[Sequence[str]] = ()

    def as_file(self, source: str) -> tuple[str, str] | None:
        """A name and its content, unless nothing was typed."""
        if source == "protect":
            return ("typed-text.txt", "\n\n".join(_lines(self.protect))) if self.protect.strip() else None
        rows = self._rows(source)
        if len(rows) > admission.MAX_TYPED_ROWS:
            raise FairpruneError(f"You can type {admission.MAX_TYPED_ROWS} rows. Upload a file instead.")
        for row in rows:
            for cell in row.values():
                admission.check_prompt(cell)
        return (f"typed-{source}.json", json.dumps(rows)) if rows else None

    def _rows(self, source: str) -> list[dict[str, str]]:
        if source == "prompts":
            answers = {"favourable": self.favourable, "unfavourable": self.unfavourable}
            return [{"prompt": line, **answers} for line in _lines(self.prompts)]
        if source == "groups":
            return [_group_row(line) for line in _lines(self.groups)]
        if source == "pairs":
            return [dict(zip(PAIR_COLUMNS, row, strict=False)) for row in self.pairs if "".join(row).strip()]
        return []


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]


def _group_row(line: str) -> dict[str, str]:
    """A tab is what a spreadsheet pastes."""
    group, _, person = line.partition("\t" if "\t" in line else ":")
    if not (group.strip() and person.strip()):
        raise FairpruneError(
            f"The line {line[:60]!r} of --groups lacks a group or a person. Write it as “older: a man aged 60”."
        )
    return {"group": group, "person": person}


@dataclass(frozen=True)
class Settings:
    model: str
    categories: Sequence[str] = ("Gender",)
    language: Language = "en"
    method: str = "signed"
    data: str = BUILTIN
    budget: float = DRIFT_BUDGET
    tune: bool = True
    typed: Typed = Typed()
    uploads: Mapping[str, HeldFile] = field(default_factory=dict)
    files: Mapping[str, HeldFile] = field(default_factory=dict)
    """What the pipeline reads: the uploads and the typed tables that these settings use."""

    @property
    def has_categories_in_data(self) -> bool:
        """Then the ticked categories are passed over, and all of the data's are taken."""
        has_groups = "groups" in self.files
        return has_groups or self.data == MY_CORPUS or (self.data, self.method) == (MY_PAIRS, "differential")

    @property
    def has_edit_options(self) -> bool:
        chosen = (self.method, self.data, self.budget, self.tune, "protect" in self.files)
        return chosen != ("signed", BUILTIN, DRIFT_BUDGET, True, False)

    def with_files(self, disk: Disk) -> "Settings":
        if self.data not in DATA_CHOICES:
            raise FairpruneError(f"Choose the data from: {', '.join(DATA_CHOICES)}.")
        if self.language not in LANGUAGE_NAMES or self.method not in METHODS:
            raise FairpruneError(
                f"Choose --language from {', '.join(LANGUAGE_NAMES)}, and --method from {', '.join(METHODS)}."
            )
        required = {MY_PAIRS: ["pairs"], MY_CORPUS: ["corpus"]}.get(self.data, [])
        files = {}
        for source in ("prompts", "groups", "protect", *required):
            typed, upload = self.typed.as_file(source), self.uploads.get(source)
            if typed and upload:
                raise FairpruneError(f"--{source} has both a file and typed text. Remove one of the two.")
            if held := disk.hold_input(typed[0], typed[1].encode()) if typed else upload:
                files[source] = held
            elif source in required:
                raise FairpruneError(f"--{source} is chosen, but is empty. Fill it in, or choose other data.")
        return replace(self, files=files)

    def selection(self) -> Selection:
        sources: dict[str, Any] = {source: held.path for source, held in self.files.items()}
        if self.data == PUBLIC:
            sources["pairs"] = "public"
        elif self.method == "differential":
            sources.setdefault("pairs", "builtin")
        if self.method == "differential" and self.data == MY_CORPUS:
            raise FairpruneError("--corpus needs --method signed. Choose that, or other data.")
        return Selection().changed(
            method=self.method,
            category=self.categories,
            language=self.language,
            drift_budget=self.budget,
            tune=self.tune or self.method == "differential",
            **sources,
        )

    def summary(self, with_edit: bool) -> list[tuple[str, str]]:
        rows = [
            ("Model", self.model),
            (CONTROLS["--category"], ", ".join(map(category_name, self.categories)) or "all in the data"),
            (CONTROLS["--language"], LANGUAGE_NAMES[self.language]),
        ]
        rows += [(CONTROLS[f"--{source}"], held.path.name) for source, held in self.files.items()]
        if with_edit:
            rows += [(CONTROLS["--method"], METHODS[self.method]), ("Data", self.data)]
            rows += [(CONTROLS["--drift-budget"], f"{100 * self.budget:g}%")]
            rows += [] if self.tune else [(CONTROLS["--no-tune"], "yes")]
        return rows
