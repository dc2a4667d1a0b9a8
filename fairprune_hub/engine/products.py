"""Makes a CPU's matrix products, which are most of the work, take their fastest route."""

import platform
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fairprune_hub.engine.placement import replace_forward

MIN_ROWS = 16
"""Fewer rows do not repay a conversion."""
MIN_ROUNDED_WIDTH = 256
"""Nor does a narrower model repay rounding."""
INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}
HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


class Products:
    """Takes over a model's linear layers. They are exact unless `is_rounding` is set.

    Rounding the operands to bfloat16 nearly doubles the speed of float32, and moves a log-likelihood by hundredths.
    The logits are never rounded: they are large, and only their differences matter.
    """

    def __init__(self, model: Any, dtype: torch.dtype, may_round: bool) -> None:
        self._head = model.get_output_embeddings()
        self.is_rounding = False
        self.can_round = (
            may_round
            and dtype == torch.float32
            and HAS_ONEDNN
            and is_native(torch.bfloat16)
            and self._head.weight.shape[1] >= MIN_ROUNDED_WIDTH
        )
        for module in model.modules():
            if type(module) in (nn.Linear, Conv1D):
                replace_forward(module, partial(self._forward, module))

    def _forward(self, module: Any, inputs: Tensor) -> Tensor:
        weight = module.weight.T if isinstance(module, Conv1D) else module.weight
        backward = torch.bfloat16 if self.is_rounding else torch.float32
        return linear(inputs, weight, module.bias, torch.float32 if module is self._head else backward, backward)


def is_native(dtype: torch.dtype) -> bool:
    """Whether the processor has arithmetic for this 16-bit dtype."""
    return any(map(torch.cpu.get_capabilities().get, INSTRUCTIONS.get(dtype, ())))


def linear(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    forward: torch.dtype = torch.float32,
    backward: torch.dtype = torch.float32,
) -> Tensor:
    """inputs @ weight.T + bias. Where torch's own route is slow, each pass runs in the dtype given for it."""
    is_small = inputs.numel() < MIN_ROWS * inputs.shape[-1]
    if inputs.device.type != "cpu" or is_small or weight.requires_grad or is_native(inputs.dtype):
        return nn.functional.linear(inputs, weight, bias)
    return _FrozenLinear.apply(inputs, weight, bias, forward, backward)


def product(
    inputs: Tensor, weight: Tensor, bias: Tensor | None = None, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Through oneDNN: torch's default library leaves AVX-512 unused on AMD processors, which halves their speed."""
    operands = (inputs.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    if HAS_ONEDNN:  # No public function sends float32 there.
        return torch.ops.mkldnn._linear_pointwise(*operands, "none", [], "").to(inputs.dtype)
    return nn.functional.linear(*operands).to(inputs.dtype)


class _FrozenLinear(torch.autograd.Function):
    """Keeps the weight itself for the backward pass, where autograd would keep its converted copy."""

    @staticmethod
    def forward(
        context: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        forward: torch.dtype,
        backward: torch.dtype,
    ) -> Tensor:
        context.save_for_backward(weight)
        context.dtype = backward
        # oneDNN returns a view, and autograd forbids a model to change a view in place.
        return product(inputs, weight, bias, forward).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return product(gradient, context.saved_tensors[0].T, dtype=context.dtype), None, None, None, None
