"""Progress is a callback, which the CLI and the Space each draw in their own way."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with (stage, done, total). An exception raised from it stops the job and leaves no output."""


def silent(stage: str, done: int, total: int) -> None:
    """The default callback."""
