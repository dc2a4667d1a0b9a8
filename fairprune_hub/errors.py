"""The errors that users are meant to read."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError


class FairpruneError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy."""


class NothingHelps(FairpruneError):
    """No selection of neurons helped within the guards, so no model is written."""


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def describe_invalid(error: ValidationError) -> str:
    problem = error.errors()[0]
    place = ".".join(str(part) for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else message


@contextmanager
def file_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FairpruneError(
            f"Could not {action}: {error.strerror or first_line(error)}. "
            "Check the path, its permissions and the free disk space, then repeat the command."
        ) from error
