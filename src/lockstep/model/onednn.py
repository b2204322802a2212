"""Linear layers on oneDNN, for training in float32 on AMD processors with AVX-512.

There torch's usual library for matrix products, MKL, is the slower one. oneDNN compiles a kernel for each shape, so the
encoder fills its packs up to a multiple of `ROWS` tokens.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lockstep.internals import onednn_linear, processor_name

ROWS = 32
LEAST_ROWS, LEAST_WIDTH = 128, 384  # smaller products stay with MKL


def suits(weight: Tensor, width: int) -> bool:
    """Whether oneDNN is the faster one for an encoder of this `width`, and with weights like `weight`."""
    if not (weight.is_cpu and weight.dtype == torch.float32 and width >= LEAST_WIDTH):
        return False
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and torch.backends.mkldnn.is_available() and "AMD" in processor_name()


class OneDnnLinears(TorchFunctionMode):
    """Within this context, this thread's large calls of `F.linear` use oneDNN."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) == 3 and _is_large(*args[:2]):
            return _Linear.apply(*args)
        return func(*args, **(kwargs or {}))


def _is_large(inputs: Tensor, weight: Tensor) -> bool:
    in_float32 = inputs.dtype == weight.dtype == torch.float32 and inputs.is_cpu
    return in_float32 and inputs.shape[:-1].numel() >= LEAST_ROWS and min(weight.shape) >= LEAST_WIDTH


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return onednn_linear(inputs, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        rows = gradient.flatten(0, -2)
        return (
            onednn_linear(gradient, weight.T, None) if for_inputs else None,
            rows.T @ inputs.flatten(0, -2) if for_weight else None,  # oneDNN would first copy `rows.T`
            rows.sum(0) if for_bias else None,
        )
