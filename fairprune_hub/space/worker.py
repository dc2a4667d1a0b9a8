"""Runs pipeline steps in another process. Ending the process cancels a step and frees all its memory."""

import gc
import os
import pickle
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import psutil

from fairprune_hub.environment import QUIET_LIBRARIES, import_quickly
from fairprune_hub.errors import FairpruneError
from fairprune_hub.progress import Progress

Value = TypeVar("Value")
Step = Callable[[Progress], Value]
"""It is pickled, so it must be a module's function or a `partial` of one."""

MAX_GROWTH_BYTES = 2**30
"""A process that a step has left this much larger is replaced. Others are kept, as imports take seconds."""
WATCH_SECONDS = 0.2


class Worker:
    """Starts importing `preload` at once, so that the first step need not wait for it."""

    def __init__(self, root: Path, hosted: bool, preload: Sequence[str]) -> None:
        self.is_reusable = True
        self._scratch = Path(tempfile.mkdtemp(prefix="worker-", dir=root))
        environment = {
            **QUIET_LIBRARIES,
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)]),
            "TMPDIR": str(self._scratch),
            "HF_DATASETS_CACHE": str(self._scratch / "datasets"),
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        if hosted:  # Every call names the visitor's token; this leaves no other one to fall back on.
            environment = {k: v for k, v in environment.items() if "TOKEN" not in k and "SECRET" not in k}
            environment["HF_HOME"] = str(self._scratch / "home")
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, *preload],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            cwd=self._scratch if hosted else None,  # On a Space, no Hub id may name one of its own folders.
        )
        self._replies: queue.Queue[tuple[str, Any]] = queue.Queue()
        threading.Thread(target=_read_replies, args=(self._process.stdout, self._replies), daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, step: Step[Value], progress: Progress, watch: Callable[[], None]) -> Value:
        """`watch` is called several times a second, and stops the step by raising."""
        assert self._process.stdin
        self.is_reusable = False
        with suppress(BrokenPipeError):  # The reader reports a process that has died.
            pickle.dump(step, self._process.stdin)
            self._process.stdin.flush()
        while True:
            watch()
            try:
                kind, value = self._replies.get(timeout=WATCH_SECONDS)
            except queue.Empty:
                continue
            if kind == "progress":
                progress(*value)
            elif kind == "reusable":
                self.is_reusable = value
            elif kind == "result":
                return value
            else:
                raise FairpruneError(value)

    def tidy(self) -> None:
        """Leaves nothing of one visitor's step for the next."""
        for path in self._scratch.iterdir():
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(BrokenPipeError):
            assert self._process.stdin
            self._process.stdin.close()
        shutil.rmtree(self._scratch, ignore_errors=True)


def _read_replies(pipe: IO[bytes], replies: queue.Queue[tuple[str, Any]]) -> None:
    try:
        with pipe, suppress(EOFError, pickle.UnpicklingError):
            while True:
                replies.put(pickle.load(pipe))
    finally:
        replies.put(("error", "The job ended unexpectedly, most likely out of memory. Try a smaller model."))


def _outcome(step: Step[object], progress: Progress) -> tuple[str, object]:
    try:
        return "result", step(progress)
    except FairpruneError as error:
        return "error", str(error)
    except Exception as error:
        traceback.print_exc()
        return "error", f"The job failed with an unexpected {type(error).__name__}. Try another model or data."


def _is_reusable(idle_bytes: int) -> bool:
    gc.collect()
    holds_gpu = "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()
    return not holds_gpu and psutil.Process().memory_info().rss - idle_bytes < MAX_GROWTH_BYTES


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What libraries print must not get among the replies.

    def send(kind: str, value: object) -> None:
        pickle.dump((kind, value), replies)
        replies.flush()

    for module in sys.argv[1:]:
        import_quickly(module)
    idle_bytes = psutil.Process().memory_info().rss
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        outcome = _outcome(pickle.load(sys.stdin.buffer), lambda *state: send("progress", state))
        send("reusable", _is_reusable(idle_bytes))
        send(*outcome)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt, BrokenPipeError):  # The server is stopping, or gone.
        _serve()
