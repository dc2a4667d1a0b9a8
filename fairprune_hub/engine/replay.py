"""Layers below a mask's lowest neuron compute the same under every such mask, so they run once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from fairprune_hub.checkpoint.layout import Layout


@contextmanager
def replaying(model: nn.Module, layout: Layout, below: int) -> Iterator[None]:
    """The first pass in the block runs the layers under `below`; later passes get what they gave."""
    layers = [model.get_submodule(layer.name) for layer in layout.layers[:below]]
    forwards = [layer.forward for layer in layers]

    def record(_: nn.Module, __: object, output: Any) -> None:
        for layer in layers:
            layer.forward = lambda *_, **__: output

    hook = layers[-1].register_forward_hook(record) if layers else None
    try:
        yield
    finally:
        if hook:
            hook.remove()
        for layer, forward in zip(layers, forwards, strict=True):
            layer.forward = forward
