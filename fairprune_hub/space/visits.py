"""Each visitor's results and files, and the clean-up that keeps a Space's disk bounded."""

import secrets
import shutil
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from fairprune_hub.pipeline.study import Study
from fairprune_hub.plan import Plan
from fairprune_hub.report import Report

MAX_VISITS = 50
IDLE_SECONDS = 6 * 3600
MAX_MODEL_CACHE_BYTES = 10 * 10**9
MAX_VISITOR_BYTES = 10 * 10**9
MAX_CACHE_BYTES = 2 * 10**9


@dataclass
class Visit:
    folder: Path
    model: str
    study: Study
    is_example: bool = True
    tested: dict[str, Report] = field(default_factory=dict)
    """Every selection of this study that has been measured on test data, by its digest."""
    last_seen: float = field(default_factory=time.monotonic)

    def begin(self, model: str, study: Study, is_example: bool = False) -> None:
        self.model, self.study, self.is_example = model, study, is_example
        self.tested = {study.plan.digest: study.report}

    def selection(self, k: int | None, without: Iterable[str]) -> Plan:
        return self.study.plan.reselect(k, without)

    def fresh_download(self, name: str) -> Path:
        """A visitor has one download at a time, at an address that nobody can guess."""
        shutil.rmtree(self.folder / "downloads", ignore_errors=True)
        folder = self.folder / "downloads" / secrets.token_hex(16)
        folder.mkdir(parents=True)
        return folder / name


class Visits:
    """Found by a secret key that the browser keeps, so that results survive the reload of signing in."""

    def __init__(self, root: Path, example_model: str, example: Study) -> None:
        self._root, self._example = root, (example_model, example)
        self._visits: dict[str, Visit] = {}
        self._lock = threading.Lock()

    def find(self, key: str | None) -> tuple[str, Visit]:
        with self._lock:
            for old, visit in list(self._visits.items()):
                if time.monotonic() - visit.last_seen > IDLE_SECONDS:
                    self._forget(old)
            if not isinstance(key, str) or key not in self._visits:
                if len(self._visits) >= MAX_VISITS:  # Those who only looked at the example go first.
                    ranks = {name: (not own.is_example, own.last_seen) for name, own in self._visits.items()}
                    self._forget(min(ranks, key=ranks.__getitem__))
                key = secrets.token_hex(16)
                self._visits[key] = Visit(self._root / secrets.token_hex(16), *self._example)
                self._visits[key].begin(*self._example, is_example=True)
            self._visits[key].last_seen = time.monotonic()
            return key, self._visits[key]

    def _forget(self, key: str) -> None:
        shutil.rmtree(self._visits.pop(key).folder, ignore_errors=True)


def trim(folders: Iterable[Path], limit: int) -> None:
    """Removes the folders that were written longest ago, until the rest fit."""
    listed = {folder: [path.lstat() for path in folder.rglob("*") if not path.is_dir()] for folder in folders}
    total = 0
    for folder in sorted(listed, key=lambda own: -max((status.st_mtime for status in listed[own]), default=0)):
        total += sum(status.st_size for status in listed[folder])
        if total > limit:
            shutil.rmtree(folder, ignore_errors=True)
