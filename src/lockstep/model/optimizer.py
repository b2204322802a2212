"""AdamW's groups and its schedule. The rate is a function of the step, so it has no state to restore."""

from collections import defaultdict

from torch import nn
from torch.optim import AdamW

from lockstep.model.network import Network
from lockstep.settings import Optim


def adamw(network: Network, optim: Optim, fused: bool) -> AdamW:
    """Each group's `peak_lr` is the rate at the top of its schedule."""
    new = set(map(id, network.new_parameters()))
    groups: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for parameter in network.parameters():
        factor = optim.head_lr_factor if id(parameter) in new else 1.0
        groups[optim.lr * factor, optim.weight_decay if parameter.dim() > 1 else 0.0].append(parameter)
    return AdamW(
        [{"params": group, "peak_lr": lr, "weight_decay": decay} for (lr, decay), group in groups.items()],
        betas=optim.betas,
        eps=optim.eps,
        fused=fused or None,  # False would also turn `foreach` off
    )


def schedule(step: int, steps: int, warmup: float) -> float:
    """The share of the peak rate at `step`, counted from 0: up in a line, then down in a line."""
    rising = round(warmup * steps)
    return (step + 1) / rising if step < rising else (steps - step) / (steps - rising)
