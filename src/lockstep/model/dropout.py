"""Dropout for the CPU, where drawing torch's mask takes a tenth of a training step."""

import torch
from torch import Tensor, nn

LEVELS = 2**16


def dropout(values: Tensor, p: float) -> Tensor:
    """Cuts each 64-bit draw into four, so `p` is rounded to a multiple of 1 / 65,536."""
    dropped = min(round(p * LEVELS), LEVELS - 1)
    if not dropped:
        return values
    draws = torch.empty(values.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    kept = draws.view(torch.int16)[: values.numel()].view(values.shape) >= dropped - LEVELS // 2
    return values * kept.to(values.dtype).mul_(LEVELS / (LEVELS - dropped))


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training and draws_fast(input) else super().forward(input)


def draws_fast(values: Tensor) -> bool:
    """In 16 bits the scale would be rounded too coarsely, and compiled code has its own kernel."""
    return values.is_cpu and values.element_size() >= 4 and not torch.compiler.is_compiling()


def speed_up_dropout(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if type(module) is nn.Dropout:
            model.set_submodule(name, Dropout(module.p))
