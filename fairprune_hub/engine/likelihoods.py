"""Log-likelihoods of continuations, under any edit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fairprune_hub.edit import NO_EDIT, Edit
from fairprune_hub.engine import processes
from fairprune_hub.engine.core import Engine, require_finite
from fairprune_hub.engine.packing import Batch
from fairprune_hub.engine.taps import Observer
from fairprune_hub.engine.text import Request


@dataclass(frozen=True)
class Likelihoods:
    values: np.ndarray
    greedy: np.ndarray
    """Whether greedy decoding would give the target."""


def likelihoods(
    engine: Engine, requests: Sequence[Request], edit: Edit = NO_EDIT, stage: str = "Measuring"
) -> Likelihoods:
    return likelihoods_under(engine, requests, [edit], stage)[0]


def likelihoods_under(
    engine: Engine, requests: Sequence[Request], edits: Sequence[Edit], stage: str
) -> list[Likelihoods]:
    """One result per edit. Nothing is computed twice: not a cached result, nor a layer below all edits."""
    keys = [["likelihoods", requests, edit.digest] for edit in edits]
    cached = [engine.cache.read(key) for key in keys]
    if missing := [position for position, arrays in enumerate(cached) if arrays is None]:
        computed = _compute(engine, requests, [edits[position] for position in missing], stage)
        for position, results in zip(missing, computed, strict=True):
            cached[position] = {"results": results}
            engine.cache.write(keys[position], {"results": results})
    return [Likelihoods(arrays["results"][0], arrays["results"][1] == 1) for arrays in cached if arrays]


def _compute(engine: Engine, requests: Sequence[Request], edits: Sequence[Edit], stage: str) -> np.ndarray:
    results = np.zeros((len(edits), 2, len(requests)))
    prepared = [engine.taps.prepare(edit) for edit in edits]
    lowest = min((layer for edit in edits if (layer := edit.lowest_layer) is not None), default=0)

    def work(batch: Batch) -> Callable[[], None]:
        batch_requests, scored = [requests[number] for number in batch.groups], []
        with torch.no_grad(), engine.sharing_layers_below(lowest):
            for overrides in prepared:
                with engine.taps.overriding(overrides):
                    scored.append(torch.stack(score_requests(engine, batch, batch_requests)))

        def record() -> None:
            results[:, :, batch.groups] = torch.stack(scored).numpy()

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
        picked = chunk[row, target]
        totals = totals.index_add(0, owners[inside], picked.cpu().double())
        misses.index_add_(0, owners[inside], (picked < chunk.detach().amax(-1)[row]).cpu().double())
        first += len(chunk)
    return totals, (misses == 0).double()
