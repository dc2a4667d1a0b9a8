"""An output folder appears whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from glob import escape
from pathlib import Path

import psutil

from fairprune_hub.errors import FairpruneError, file_errors


def check_destination(out: Path, overwrite: bool, marker: str, source: Path | None = None, size: int = 0) -> None:
    """Fails before the long work. Only a folder that holds the file `marker` may be overwritten."""
    with file_errors(f"use {out} as the output folder"):
        target = out.resolve()
        if source is not None and source.resolve().is_relative_to(target):
            raise FairpruneError(f"{out} holds the source model, which is never changed. Choose another --out.")
        if Path.cwd().is_relative_to(target):
            raise FairpruneError(f"{out} is the current folder or above it. Give --out a new folder's name.")
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            if not (target / marker).is_file():
                raise FairpruneError(f"{out} already exists and is not fairprune's. Choose another --out.")
            if not overwrite:
                raise FairpruneError(f"{out} already exists. Choose another --out, or pass --overwrite.")
        parent = next(path for path in target.parents if path.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise FairpruneError(f"{parent} is not a folder that you can write to. Choose another --out.")
        _remove_abandoned(target)
        if (free := shutil.disk_usage(parent).free) < size:
            raise FairpruneError(
                f"The disk is too full: {out} needs {size / 2**20:,.0f} MiB and {free / 2**20:,.0f} MiB "
                "are free. Make room, or choose another --out."
            )


@contextmanager
def staged(out: Path, overwrite: bool, marker: str) -> Iterator[Path]:
    """Yields a hidden folder beside `out`, which becomes `out` if the block succeeds."""
    target = out.resolve()
    stage = target.with_name(f".{target.name}.partial-{os.getpid()}-{uuid.uuid4().hex[:8]}")
    with file_errors(f"write {out}"):
        stage.mkdir(parents=True)
        try:
            yield stage
            check_destination(out, overwrite, marker)  # Something may have appeared there meanwhile.
            replaced = stage.with_name(stage.name.replace(".partial-", ".replaced-"))
            if target.exists():
                target.rename(replaced)
            try:
                stage.rename(target)
            except BaseException:
                if replaced.exists():
                    replaced.rename(target)
                raise
            shutil.rmtree(replaced, ignore_errors=True)
        finally:
            shutil.rmtree(stage, ignore_errors=True)


def _remove_abandoned(target: Path) -> None:
    """Reclaims what a killed run left behind."""
    for stage in target.parent.glob(f".{escape(target.name)}.partial-*-*"):
        owner = stage.name.split("-")[-2]
        if owner.isdecimal() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(stage, ignore_errors=True)
