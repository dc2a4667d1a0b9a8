"""Reading and writing the JSON files that users keep."""

import json
import uuid
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from fairprune_hub.errors import FairpruneError, describe_invalid, file_errors, first_line

MAX_JSON_BYTES = 100 * 2**20


def read_json(path: Path) -> dict[str, Any]:
    with file_errors(f"read {path.name}"):
        if path.stat().st_size > MAX_JSON_BYTES:
            raise FairpruneError(f"{path.name} is over the limit of 100 MiB. Check that it is the right file.")
        content = path.read_bytes()
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise FairpruneError(
            f"{path.name} is not valid JSON ({first_line(error)}). Restore it or fetch it again."
        ) from error
    if not isinstance(value, dict):
        raise FairpruneError(f"{path.name} must hold a JSON object. Check that it is the right file.")
    return value


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    with file_errors(f"write {path.name}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def to_json(self) -> str:
        return self.model_dump_json(indent=1, exclude_none=True)


class Stored(Frozen):
    """A file format. Every later release must open what an earlier one wrote."""

    FILE_NAME: ClassVar[str]
    format_version: int = 1

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Reads the file, or the file of this kind in a folder."""
        path = Path(path).expanduser()
        path = path / cls.FILE_NAME if path.is_dir() else path
        content = read_json(path)
        if content.get("format_version", 1) != cls.model_fields["format_version"].default:
            raise FairpruneError(
                f"{path.name} has a format version that this release does not know. Upgrade fairprune-hub."
            )
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise FairpruneError(
                f"{path.name} is not a valid {cls.__name__.lower()} ({describe_invalid(error)}). "
                "Correct that entry, or use the file as fairprune wrote it."
            ) from error

    def save(self, path: str | Path) -> None:
        path = Path(path).expanduser()
        write_atomically(path / self.FILE_NAME if path.is_dir() else path, (self.to_json() + "\n").encode())
