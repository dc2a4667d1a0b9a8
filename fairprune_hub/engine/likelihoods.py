"""Log-likelihoods of continuations, under any mask."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fairprune_hub.engine import processes
from fairprune_hub.engine.core import Engine, Mask, require_finite
from fairprune_hub.engine.packing import Batch
from fairprune_hub.engine.replay import replaying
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
    return likelihoods_under(engine, requests, [mask], stage)[0]


def likelihoods_under(
    engine: Engine, requests: Sequence[Request], masks: Sequence[Mask], stage: str
) -> list[Likelihoods]:
    """One result per mask. Nothing is computed twice: not a cached result, nor a layer below all masks."""
    keys = [["likelihoods", requests, sorted(map(int, mask))] for mask in masks]
    found = [engine.cache.read(key) for key in keys]
    if missing := [position for position, arrays in enumerate(found) if arrays is None]:
        computed = _compute(engine, requests, [masks[position] for position in missing], stage)
        for position, results in zip(missing, computed, strict=True):
            found[position] = {"results": results}
            engine.cache.write(keys[position], {"results": results})
    return [Likelihoods(arrays["results"][0], arrays["results"][1] == 1) for arrays in found if arrays]


def _compute(engine: Engine, requests: Sequence[Request], masks: Sequence[Mask], stage: str) -> np.ndarray:
    results = np.zeros((len(masks), 2, len(requests)))
    lowest = min((number for mask in masks for number in mask), default=0)
    shared_layers = engine.layout.neuron(lowest).layer if engine.can_replay and len(masks) > 1 else 0

    def work(batch: Batch) -> Callable[[], None]:
        own, found = [requests[number] for number in batch.groups], []
        # A head that runs in chunks makes extra passes of another length, which cannot be replayed.
        read = min(len(batch.tokens), sum(len(request.target) for request in own))
        below = shared_layers if read <= engine.head_rows else 0
        with torch.no_grad(), replaying(engine.model, engine.layout, below):
            for mask in masks:
                with engine.taps.masked(mask):
                    found.append(torch.stack(score_requests(engine, batch, own)))

        def record() -> None:
            results[:, :, batch.groups] = torch.stack(found).numpy()

        return record

    engine.each_batch([[request.inputs] for request in requests], work, stage)
    results = processes.total(results)
    require_finite(results, "likelihoods")
    return results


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
