"""A LoRA adapter as a model: PEFT merges it, and the changed tensors go into a copy of the base's files."""

import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fairprune_hub.checkpoint.derived import derived_folder
from fairprune_hub.checkpoint.folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    TERMS_FILES,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    Checkpoint,
    matching_files,
)
from fairprune_hub.checkpoint.headers import read_header
from fairprune_hub.checkpoint.metadata import read_metadata
from fairprune_hub.checkpoint.places import Files, Place, locate
from fairprune_hub.errors import FairpruneError, file_errors
from fairprune_hub.options import Access
from fairprune_hub.plan import Adapter
from fairprune_hub.stored import file_hash


def require_mergeable(folder: Path, config: Mapping[str, Any]) -> None:
    if config.get("peft_type") != "LORA" or config.get("task_type") not in (None, "CAUSAL_LM"):
        kind = f"{config.get('peft_type')} for {config.get('task_type')}"[:80]
        raise FairpruneError(
            f"Only a LoRA adapter of a causal language model can be merged, and this adapter is {kind}. "
            "Merge it with PEFT, save the result, and give that folder."
        )
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise FairpruneError(f"The adapter has no {ADAPTER_WEIGHTS}. Load it with PEFT and save it again.")
    read_header(folder, ADAPTER_WEIGHTS)


def named_base(adapter: Files, config: Mapping[str, Any]) -> Path | Place:
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not isinstance(name, str) or not name:
        raise FairpruneError(f"{ADAPTER_CONFIG} names none.")
    # A stranger's adapter must not choose a folder on this machine.
    if adapter.origin.repo_id and (Path(name).is_absolute() or Path(name).expanduser().exists()):
        raise FairpruneError(f"{ADAPTER_CONFIG} names a folder, not a model on the Hub.")
    return locate(name, revision if isinstance(revision, str) else None)


def describe(adapter: Files) -> Adapter:
    licence = read_metadata(adapter.root).get("license")
    names = ", ".join(licence) if isinstance(licence, list) else licence
    sha256 = file_hash(adapter.folder / ADAPTER_WEIGHTS)
    return Adapter(**dict(adapter.origin), sha256=sha256, licence=names[:100] if names else None)


def merged(adapter: Files, base: Checkpoint, access: Access, trust_remote_code: bool) -> Path:
    side_paths = _side_paths(adapter, base)
    read = side_paths | {name: adapter.folder / name for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)}
    with file_errors("read the adapter"):
        inputs = ["adapter", base.hashes, {name: file_hash(path) for name, path in sorted(read.items())}]
    return derived_folder(inputs, partial(_write, adapter.folder, base, side_paths, trust_remote_code), access)


def _side_paths(adapter: Files, base: Checkpoint) -> dict[str, Path]:
    """The base's, but a fine-tune's own tokenizer and chat template are the ones that it was trained with."""
    paths = base.side_paths | {name: base.root / name for name in matching_files(base.root, ("README.md",))}
    if matching_files(adapter.folder, VOCABULARY_FILES):
        replaced = {name for folder in (base.folder, base.root) for name in matching_files(folder, TOKENIZER_FILES)}
        paths = {name: path for name, path in paths.items() if name not in replaced}
    paths |= {name: adapter.folder / name for name in matching_files(adapter.folder, TOKENIZER_FILES)}
    return paths | {f"{name}-adapter": adapter.root / name for name in matching_files(adapter.root, TERMS_FILES)}


def _write(
    adapter: Path, base: Checkpoint, side_paths: Mapping[str, Path], trust_remote_code: bool, out: Path
) -> None:
    from fairprune_hub.checkpoint.merging import merged_tensors

    tensors = merged_tensors(adapter, base, trust_remote_code)
    for name, path in {**side_paths, **{shard: base.folder / shard for shard in base.shards}}.items():
        (out / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, out / name)
    for stored, content in tensors:
        with (out / stored.shard).open("r+b") as file:
            file.seek(stored.start)
            file.write(content.data)
