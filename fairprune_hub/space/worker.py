"""Runs one pipeline call in a process of its own. Ending the process cancels it and frees all its memory."""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from fairprune_hub.environment import PROCESS_DEFAULTS
from fairprune_hub.errors import FairpruneError
from fairprune_hub.progress import Progress

STEPS = "fairprune_hub.pipeline.{module}"


class Worker:
    """Starts importing at once, so that one made ahead of time answers without delay."""

    def __init__(self, root: Path, hosted: bool) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="job-", dir=root))
        self._stopped_for: str | None = None
        environment = {
            **PROCESS_DEFAULTS,
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)]),
            "TMPDIR": str(self.scratch),
            "HF_DATASETS_CACHE": str(self.scratch / "datasets"),
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        if hosted:  # Every call names the visitor's token; this leaves no other one to fall back on.
            environment = {k: v for k, v in environment.items() if "TOKEN" not in k and "SECRET" not in k}
            environment["HF_HOME"] = str(self.scratch / "home")
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            cwd=self.scratch if hosted else None,  # On a Space, no Hub id may name one of its own folders.
        )

    def call(self, step: str, arguments: dict[str, Any], progress: Progress, seconds: float | None) -> Any:
        """`step` is MODULE.FUNCTION within the pipeline."""
        assert self._process.stdin and self._process.stdout
        timer = threading.Timer(seconds or 0, self.stop, ["The job ran past the time limit. Choose a smaller one."])
        if seconds:
            timer.start()
        try:
            pickle.dump((step, arguments), self._process.stdin)
            self._process.stdin.flush()
            while True:
                kind, value = pickle.load(self._process.stdout)
                if kind == "result":
                    return value
                if kind == "error":
                    raise FairpruneError(value.replace(f"{self.scratch}{os.sep}", ""))
                progress(*value)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as error:
            died = "The job ended unexpectedly, most likely out of memory. Try a smaller model."
            raise FairpruneError(self._stopped_for or died) from error
        finally:
            timer.cancel()
            self.close()

    def stop(self, reason: str) -> None:
        self._stopped_for = reason
        self._process.kill()

    def close(self) -> None:
        self._process.kill()
        with suppress(BrokenPipeError), self._process:  # Leaving the block closes the pipes and waits.
            pass
        shutil.rmtree(self.scratch, ignore_errors=True)


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What libraries print must not get among the replies.

    def send(kind: str, value: object) -> None:
        pickle.dump((kind, value), replies)
        replies.flush()

    import_module(STEPS.format(module="exploring"))
    try:
        step, arguments = pickle.load(sys.stdin.buffer)
    except EOFError:
        return
    module, name = step.split(".")
    try:
        call = getattr(import_module(STEPS.format(module=module)), name)
        send("result", call(**arguments, progress=lambda *state: send("progress", state)))
    except FairpruneError as error:
        send("error", str(error))
    except Exception as error:
        traceback.print_exc()
        send("error", f"The job failed with an unexpected {type(error).__name__}. Try another model or data.")


if __name__ == "__main__":
    _serve()
