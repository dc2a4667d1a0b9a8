"""Log-likelihoods of continuations, under any mask."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fairprune_hub.engine import processes
from fairprune_hub.engine.cache import Arrays
from fairprune_hub.engine.core import Engine, Mask, require_finite
from fairprune_hub.engine.packing import Batch
from fairprune_hub.engine.taps import Observer
from fairprune_hub.engine.text import Request


@dataclass(frozen=True)
class Likelihoods:
    values: np.ndarray
    greedy: np.ndarray
    """Whether greedy decoding would give the target."""


def likelihoods(
    engine: Engine, requests: Sequence[Request], mask: Mask = (), stage: str = "Measuring"
) -> Likelihoods:
    def compute() -> Arrays:
        results = np.zeros((2, len(requests)))

        def work(batch: Batch) -> Callable[[], None]:
            with torch.no_grad():
                found = score_requests(engine, batch, [requests[number] for number in batch.groups])

            def record() -> None:
                results[:, batch.groups] = torch.stack(found).numpy()

            return record

        engine.each_batch([[request.inputs] for request in requests], work, stage, mask)
        total = processes.total(results)
        require_finite(total, "likelihoods")
        return {"results": total}

    results = engine.cache.remember(["likelihoods", requests, sorted(map(int, mask))], compute)["results"]
    return Likelihoods(results[0], results[1] == 1)


def target_slots(batch: Batch, requests: Sequence[Request]) -> list[list[int]]:
    """For each request, the slots that predict its target's tokens."""
    paths = (path for group in batch.paths for path in group)
    return [path[len(request.context) - 1 :] for path, request in zip(paths, requests, strict=True)]


def score_requests(
    engine: Engine, batch: Batch, requests: Sequence[Request], observer: Observer | None = None
) -> tuple[Tensor, Tensor]:
    """Each request's log-likelihood and whether it is greedy; `requests` follows the batch's paths."""
    wanted = [slot for slots in target_slots(batch, requests) for slot in slots]
    slots, rows = torch.tensor(wanted, dtype=torch.long).unique(return_inverse=True)
    targets = torch.tensor([token for request in requests for token in request.target], dtype=torch.long)
    lengths = torch.tensor([len(request.target) for request in requests])
    owners = torch.arange(len(requests)).repeat_interleave(lengths)
    totals = torch.zeros(len(requests), dtype=torch.float64)
    misses = torch.zeros_like(totals)
    first = 0
    for chunk in engine.log_probabilities(batch, slots.tolist(), observer) if wanted else ():
        inside = (rows >= first) & (rows < first + len(chunk))
        row, target = (rows[inside] - first).to(chunk.device), targets[inside].to(chunk.device)
        found = chunk[row, target]
        totals = totals.index_add(0, owners[inside], found.cpu().double())
        misses.index_add_(0, owners[inside], (found < chunk.detach().amax(-1)[row]).cpu().double())
        first += len(chunk)
    return totals, (misses == 0).double()
