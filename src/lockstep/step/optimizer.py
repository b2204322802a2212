"""The optimizer and its learning-rate schedule."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from lockstep.defaults import ADAM_DEFAULTS
from lockstep.errors import InputError, suggest
from lockstep.imports import resolve
from lockstep.model.network import Network

Schedule = Callable[[int, int], float]  # (step, steps), both counted after the warm-up -> share of the peak rate


def linear(step: int, steps: int) -> float:
    return (steps - step) / steps


def cosine(step: int, steps: int) -> float:
    return (1 + math.cos(math.pi * step / steps)) / 2


def constant(step: int, steps: int) -> float:
    return 1.0


SCHEDULES = {schedule.__name__: f"{__name__}.{schedule.__name__}" for schedule in (linear, cosine, constant)}


@dataclass(frozen=True)
class Optimization:
    """How the weights are updated. `MultiTaskModule` documents the arguments."""

    optimizer: str | type[Optimizer]
    lr: float
    head_lr_factor: float
    weight_decay: float
    warmup: float
    schedule: str | Schedule
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def build(self, network: Network, fused: bool = False) -> Optimizer:
        """Biases and norms get no weight decay, and newly initialised layers get a higher rate."""
        new = set(map(id, network.new_parameters()))
        groups: dict[str, dict[str, Any]] = {}
        for parameter in filter(lambda each: each.requires_grad, network.parameters()):
            is_new, decays = id(parameter) in new, parameter.dim() > 1
            name = ("new" if is_new else "pretrained") + ("" if decays else "_no_decay")
            lr = self.lr * (self.head_lr_factor if is_new else 1.0)
            options = {"name": name, "lr": lr, "weight_decay": self.weight_decay * decays}
            groups.setdefault(name, {"params": [], **options})["params"].append(parameter)
        optimizer = self._instantiate(list(groups.values()), fused)
        optimizer.register_load_state_dict_pre_hook(_keep_own_kernel)
        return optimizer

    def scheduler(self, optimizer: Optimizer, steps: int) -> LambdaLR:
        """The rate rises in a line during the warm-up, and then follows the schedule."""
        schedule = self._schedule()
        rising = round(self.warmup * steps)

        def share(step: int) -> float:
            step = min(step, steps - 1)  # Lightning asks once more after the last step
            return (step + 1) / rising if step < rising else schedule(step - rising, steps - rising)

        return LambdaLR(optimizer, share)

    def check(self) -> None:
        """Take a step on a toy parameter, so that a wrong optimizer, argument or schedule is named before training."""
        self._trial_step([torch.ones(2, 2)])
        try:
            valid = 0 <= self._schedule()(0, 10) < math.inf
        except (TypeError, AttributeError):
            valid = False
        if not valid:
            raise InputError(
                f"optim.schedule: {self.schedule} must be a function (step, steps) that returns a share of optim.lr."
            )

    def is_elementwise(self) -> bool:
        """Whether a number's update ignores the rest of its tensor. ZeRO needs that, since it cuts tensors up."""
        values = torch.arange(1.0, 7.0)
        try:
            cut = self._trial_step(list(values.split(3)))
        except InputError:
            return False
        return torch.allclose(self._trial_step([values.view(2, 3)]), cut, rtol=1e-4, atol=0)

    def _trial_step(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        """The change that one step makes to `tensors`."""
        parameters = [nn.Parameter(tensor.double().clone()) for tensor in tensors]
        try:
            optimizer = self._instantiate([{"params": parameters}])
            for parameter in parameters:
                parameter.grad = parameter.detach().square()
            optimizer.step()
        except InputError:
            raise
        except (TypeError, ValueError, RuntimeError, KeyError, IndexError) as error:
            given = ", ".join(f"optim.{key}={value}" for key, value in self.arguments.items()) or "no arguments"
            raise InputError(f"optim._target_: {self.optimizer} cannot be used with {given}: {error}") from None
        return torch.cat(
            [(after.detach() - before).flatten() for after, before in zip(parameters, tensors, strict=True)]
        )

    def _schedule(self) -> Schedule:
        return resolve(self.schedule, SCHEDULES, "optim.schedule") if isinstance(self.schedule, str) else self.schedule

    def _instantiate(self, groups: list[dict[str, Any]], fused: bool = False) -> Optimizer:
        kind: Any = resolve(self.optimizer, {}, "optim._target_") if isinstance(self.optimizer, str) else self.optimizer
        if not (isinstance(kind, type) and issubclass(kind, Optimizer)):
            raise InputError(f"optim._target_: {self.optimizer} is not a subclass of torch.optim.Optimizer.")
        arguments: dict[str, Any] = {"lr": self.lr, **self.arguments}
        if kind in (torch.optim.Adam, torch.optim.AdamW):
            arguments = ADAM_DEFAULTS | arguments
        known = inspect.signature(kind).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in known.values()):
            for key in arguments.keys() - known.keys():
                hint = suggest(key, [*list(known)[1:], "head_lr_factor", "warmup", "schedule", "_target_"])
                raise InputError(f"optim.{key} is not a setting, or an argument of {kind.__name__}. {hint}")
        if fused and "fused" in known:
            arguments["fused"] = True  # False is never passed: it would also turn `foreach` off
        optimizer = kind(groups, **arguments)
        if self.weight_decay and "weight_decay" not in optimizer.defaults:
            raise InputError(f"optim.weight_decay: {kind.__name__} has no weight decay. Set it to 0.")
        return optimizer


def _keep_own_kernel(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint may come from another device, whose choice of a fused kernel must not carry over."""
    own = {key: value for key, value in optimizer.defaults.items() if key in ("fused", "foreach")}
    return saved | {"param_groups": [group | own for group in saved["param_groups"]]}
