"""Sharing work among the processes that `accelerate launch` or `torchrun` started."""

import operator
import os
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from fairprune_hub.errors import FairpruneError

Result = TypeVar("Result")


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if count() > 1 else 0


def join() -> None:
    if count() > 1:
        import torch
        from accelerate import PartialState

        PartialState(cpu=not torch.cuda.is_available())


def gather(part: Result) -> list[Result]:
    """Every process's part, in the order of their ranks."""
    if count() == 1:
        return [part]
    from accelerate.utils import gather_object

    join()
    return gather_object([part])


def total(part: np.ndarray) -> np.ndarray:
    return reduce(operator.add, gather(part))


def on_first(action: Callable[[], Result]) -> Result:
    """Runs `action` in one process; all of them get its result, or its error."""
    if count() == 1:
        return action()
    outcome: Any = None
    try:
        outcome = action() if rank() == 0 else None
    except FairpruneError as error:
        outcome = error
    outcome = gather(outcome)[0]
    if isinstance(outcome, FairpruneError):
        raise outcome
    return outcome
