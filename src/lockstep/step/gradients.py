"""What happens to the gradients between the backward pass and the optimizer's step."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.optim import Optimizer


def clip_gradients(optimizer: Optimizer, limit: float, by_value: bool = False) -> None:
    """Clip the norm of all gradients together, or each value. A `limit` of 0 is none."""
    if limit:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        (nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_)(parameters, limit)


def fill_with_zeros(idle: Iterable[nn.Parameter]) -> None:
    """Give the heads that sat out a step a zero gradient rather than none, because DeepSpeed can do nothing else."""
    for parameter in idle:
        if parameter.grad is None and parameter.requires_grad:
            parameter.grad = torch.zeros_like(parameter)
