"""The first-order effect of zeroing each neuron: minus its activation times its gradient."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairprune_hub.engine import processes
from fairprune_hub.engine.core import Engine, require_finite
from fairprune_hub.engine.likelihoods import score_requests
from fairprune_hub.engine.packing import Batch
from fairprune_hub.engine.taps import Activations
from fairprune_hub.engine.text import Request


@dataclass(frozen=True)
class Contrast:
    """A weighted sum of log-likelihoods, such as an item's gap."""

    requests: Sequence[Request]
    weights: Sequence[float]


class Attribution:
    """Observes one pass, and collects the effects on each of its groups during the backward pass.

    It covers the neurons from `first_layer` up, so the layers below need no backward pass.
    """

    def __init__(self, engine: Engine, batch: Batch, first_layer: int, token_squares: bool = False) -> None:
        self._engine, self._first_layer = engine, first_layer
        self._offset = engine.layout.starts[first_layer]
        self._members = (torch.tensor(batch.owners) == torch.arange(len(batch.groups))[:, None]).float()
        self.effects = torch.zeros(len(batch.groups), engine.layout.size - self._offset, device=engine.device)
        self.token_squares = torch.zeros_like(self.effects[0])
        self._keeps_squares = token_squares
        self.tokens_seen = np.zeros(self.effects.shape[1])

    def __call__(self, activations: Activations) -> None:
        if activations.layer < self._first_layer or not activations.values.requires_grad:
            return
        # The hook must not hold the tensor that holds the hook, or no pass is ever freed.
        values, slots = activations.values.detach(), activations.slots
        neurons = slice(activations.neurons.start - self._offset, activations.neurons.stop - self._offset)
        self.tokens_seen[neurons] += values.shape[:-1].numel()

        def collect(gradient: Tensor) -> None:
            effects = -(values.float() * gradient.float()).reshape(-1, values.shape[-1])
            self._members = self._members.to(effects.device)
            members = self._members if slots is None else self._members[:, slots]
            # A product, because index_add_ is not deterministic on a GPU.
            self.effects[:, neurons] = (members @ effects).to(self.effects.device)
            if self._keeps_squares:
                self.token_squares[neurons] = effects.square().sum(0).to(self.effects.device)

        activations.values.register_hook(collect)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """The weights are frozen, so the graph starts at the first layer's input."""
        layer = self._engine.model.get_submodule(self._engine.layout.layers[self._first_layer].name)
        with layer.register_forward_pre_hook(_start_graph, with_kwargs=True), torch.enable_grad():
            yield
        require_finite(self.effects.sum(0), "gradients")


def _start_graph(_: object, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any]:
    if arguments:
        return (arguments[0].detach().requires_grad_().clone(), *arguments[1:]), keywords
    return arguments, keywords | {"hidden_states": keywords["hidden_states"].detach().requires_grad_().clone()}


def linearise(engine: Engine, contrasts: Sequence[Contrast], first_layer: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Each contrast's value, and how zeroing each neuron from `first_layer` up would change it.

    The second result is [contrasts, neurons], so callers pass few contrasts at a time on a large model.
    """
    values = np.zeros(len(contrasts))
    effects = np.zeros((len(contrasts), engine.layout.size - engine.layout.starts[first_layer]), np.float32)

    def work(batch: Batch) -> Callable[[], None]:
        in_batch = [contrasts[number] for number in batch.groups]
        requests = [request for contrast in in_batch for request in contrast.requests]
        weights = torch.tensor([weight for contrast in in_batch for weight in contrast.weights])
        attribution = Attribution(engine, batch, first_layer)
        with attribution.recording():
            weighted = score_requests(engine, batch, requests, attribution)[0] * weights
            weighted.sum().backward()
        parts = weighted.detach().split([len(contrast.requests) for contrast in in_batch])

        def record() -> None:
            values[batch.groups] = [float(part.sum()) for part in parts]
            effects[batch.groups] = attribution.effects.cpu().numpy()

        return record

    groups = [[request.inputs for request in contrast.requests] for contrast in contrasts]
    engine.each_batch(groups, work, "Scoring neurons", isolate=True)
    require_finite(values, "likelihoods")
    return processes.total(values), processes.total(effects)
