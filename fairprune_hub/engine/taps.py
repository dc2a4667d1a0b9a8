"""Hooks at the input of every down-projection, where neurons are masked and observed.

Loaded weights are never edited: edits to offloaded weights vanish silently, and with a mask one loaded
model serves as both before and after.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from fairprune_hub.checkpoint.layout import Layout, Part
from fairprune_hub.errors import FairpruneError

EXPERTS_IMPLEMENTATION = "fairprune"


@dataclass(frozen=True)
class Activations:
    """One MLP's neurons in one pass. An expert sees only the `slots` that were routed to it."""

    layer: int
    neurons: slice
    values: Tensor
    slots: Tensor | None

    def dense(self, slot_count: int) -> Tensor:
        """[slots, neurons] in float32, with zeros where an expert was not used."""
        values = self.values.detach().reshape(-1, self.values.shape[-1]).float()
        if self.slots is None:
            return values
        return values.new_zeros(slot_count, values.shape[1]).index_copy_(0, self.slots, values)


Observer = Callable[[Activations], None]


def module_of(model: nn.Module, part: Part) -> nn.Module:
    return model.get_submodule(part.tensor.rpartition(".")[0])


class Taps:
    def __init__(self, model: nn.Module, layout: Layout) -> None:
        self._layout = layout
        self._zeroed: dict[int, Tensor] = {}
        self._observer: Observer | None = None
        for position, layer in enumerate(layout.layers):
            if len(layer.mlps) > 1:
                raise _untappable(layer.name)
            module: Any = module_of(model, layer.mlps[0].output)
            if layer.experts is None:
                module.register_forward_pre_hook(partial(self._before_down_projection, position))
            elif hasattr(module, "is_transposed") and not module.has_post_expert_norm:
                module.fairprune_tap = partial(self._tap, position)
                module.config._experts_implementation = EXPERTS_IMPLEMENTATION
            else:
                raise _untappable(layer.name)

    @contextmanager
    def masked(self, numbers: Collection[int]) -> Iterator[None]:
        by_mlp: dict[int, list[int]] = {}
        for number in numbers:
            index = self._layout.neuron(number).index
            by_mlp.setdefault(int(number) - index, []).append(index)
        previous, self._zeroed = self._zeroed, {start: torch.tensor(own) for start, own in by_mlp.items()}
        try:
            yield
        finally:
            self._zeroed = previous

    @contextmanager
    def observed(self, observer: Observer | None) -> Iterator[None]:
        previous, self._observer = self._observer, observer
        try:
            yield
        finally:
            self._observer = previous

    def _before_down_projection(self, layer: int, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        return self._tap(layer, inputs[0], 0, None)

    def _tap(self, layer: int, values: Tensor, expert: int, slots: Tensor | None) -> Tensor:
        width = values.shape[-1]
        start = self._layout.starts[layer] + expert * width
        if start in self._zeroed:
            values = values.index_fill(-1, self._zeroed[start].to(values.device), 0)
        if self._observer is not None:
            self._observer(Activations(layer, slice(start, start + width), values, slots))
        return values


def _untappable(layer: str) -> FairpruneError:
    return FairpruneError(
        f"The experts of {layer} do not use transformers' common interface, so their neurons cannot be "
        "measured. Choose another model."
    )


def _tapped_experts(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Stacked experts have no down-projection module to hook, so they are run from here."""

    def project(inputs: Tensor, name: str, expert: int) -> Tensor:
        weight = getattr(experts, name)[expert]
        outputs = inputs @ (weight if experts.is_transposed else weight.T)
        return outputs + getattr(experts, f"{name}_bias")[expert] if experts.has_bias else outputs

    total = torch.zeros_like(hidden)
    for expert in chosen.unique().tolist():
        slots, ranks = torch.where(chosen == expert)
        values = experts._apply_gate(project(hidden[slots], "gate_up_proj", expert))
        outputs = project(experts.fairprune_tap(values, expert, slots), "down_proj", expert)
        total.index_add_(0, slots, (outputs * weights[slots, ranks, None]).to(total.dtype))
    return total


ALL_EXPERTS_FUNCTIONS.register(EXPERTS_IMPLEMENTATION, _tapped_experts)
