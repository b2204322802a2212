"""The optimizer and its learning-rate schedule."""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from lockstep.errors import InputError, suggest
from lockstep.feature import Feature
from lockstep.model.network import Network
from lockstep.registry import import_path, resolve
from lockstep.settings import ADAM_DEFAULTS, Optim

Schedule = Callable[[int, int], float]  # (step, steps), both counted after the warm-up -> share of the peak rate


def linear(step: int, steps: int) -> float:
    return (steps - step) / steps


def cosine(step: int, steps: int) -> float:
    return (1 + math.cos(math.pi * step / steps)) / 2


def constant(step: int, steps: int) -> float:
    return 1.0


SCHEDULES = {schedule.__name__: f"{__name__}.{schedule.__name__}" for schedule in (linear, cosine, constant)}


def suitable_rate(config: Any) -> float:
    """The peak rate for an encoder: 0.09 / (width * the root of its depth), to one digit and at most 1e-3.

    That gives the rates that are known to work: 5e-4 for 2 layers of 128, 1e-4 for MiniLM, 5e-5 for DistilBERT,
    3e-5 for a base model and 2e-5 for a large one.
    """
    return min(1e-3, float(f"{0.09 / (config.hidden_size * math.sqrt(config.num_hidden_layers)):.0e}"))


class Optimization:
    """How the weights are updated.

    Args:
        settings: The section `optim`.
        encoder: The encoder's config, for `lr: auto`.
        optimizer: The class itself, in place of the import path in `settings`.
        schedule: The function itself, likewise.
    """

    def __init__(
        self,
        settings: Optim,
        encoder: Any,
        optimizer: str | type[Optimizer] | None = None,
        schedule: str | Schedule | None = None,
    ) -> None:
        self.settings = settings
        self.lr = suitable_rate(encoder) if settings.lr == "auto" else settings.lr
        self.optimizer = optimizer or settings.target
        self.schedule = schedule or settings.schedule

    def build(self, network: Network, features: Sequence[Feature], fused: bool = False) -> Optimizer:
        groups = self.groups(network, features)
        keys = {key for group in groups for key in group} - {"params", "name", "weight_decay"}
        optimizer = self._instantiate(groups, fused)
        if unknown := keys - optimizer.defaults.keys():  # torch would ignore it
            problem = f"a parameter group has {min(unknown)!r}, which {type(optimizer).__name__} does not take"
            raise InputError(f"features: {problem}. {suggest(min(unknown), optimizer.defaults)}")
        optimizer.register_load_state_dict_pre_hook(_keep_own_kernel)
        return optimizer

    def groups(self, network: Network, features: Sequence[Feature] = ()) -> list[dict[str, Any]]:
        """The default groups, as each of `features` changes them in turn."""
        groups = self._default_groups(network)
        defaults = {"lr": self.lr, "weight_decay": self.settings.weight_decay}
        for feature in features:
            chosen = feature.parameter_groups(network, groups)
            groups = [defaults | group | {"params": params} for group in chosen if (params := list(group["params"]))]
            counts = Counter(id(parameter) for group in groups for parameter in group["params"])
            for name, parameter in network.named_parameters():
                if counts[id(parameter)] != int(parameter.requires_grad):
                    raise InputError(
                        f"features: {import_path(feature)} puts {name} in {counts[id(parameter)]} parameter groups. "
                        "Each parameter that trains belongs in one, and a frozen one in none."
                    )
        return groups

    def _default_groups(self, network: Network) -> list[dict[str, Any]]:
        """Biases and norms get no weight decay, and newly initialised layers get a higher rate."""
        new = set(map(id, network.new_parameters()))
        groups: dict[str, dict[str, Any]] = {}
        for parameter in network.parameters():
            if not parameter.requires_grad:
                continue
            name, lr, weight_decay = "pretrained", self.lr, self.settings.weight_decay
            if id(parameter) in new:
                name, lr = "new", lr * self.settings.head_lr_factor
            if parameter.dim() <= 1:
                name, weight_decay = f"{name}_no_decay", 0.0
            group = groups.setdefault(name, {"params": [], "name": name, "lr": lr, "weight_decay": weight_decay})
            group["params"].append(parameter)
        return list(groups.values())

    def is_fused(self, device: torch.device, precision: str) -> bool:
        if precision == "16-mixed":  # a fused optimizer unscales the gradients itself, too late for clipping
            return False
        return device.type == "cpu" if self.settings.fused == "auto" else self.settings.fused

    def scheduler(self, optimizer: Optimizer, steps: int) -> LambdaLR:
        # Lightning asks once more after the last step.
        return LambdaLR(optimizer, lambda step: self.share(min(step, steps - 1), steps))

    def share(self, step: int, steps: int) -> float:
        """Of the peak rate. It rises in a line during the warm-up, and then follows the schedule."""
        rising = round(self.settings.warmup * steps)
        return (step + 1) / rising if step < rising else self._schedule(step - rising, steps - rising)

    def check(self) -> None:
        """Take a step on a toy parameter, so that a wrong optimizer, argument or schedule is named before training."""
        self._trial_step([torch.ones(2, 2)])
        try:
            valid = 0 <= self._schedule(0, 10) < math.inf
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
            given = ", ".join(f"optim.{key}={value}" for key, value in self.settings.arguments.items())
            problem = f"cannot be used with {given or 'no arguments'}: {error}"
            raise InputError(f"optim._target_: {self.optimizer} {problem}") from None
        changes = [after.detach() - before for after, before in zip(parameters, tensors, strict=True)]
        return torch.cat([change.flatten() for change in changes])

    @cached_property
    def _schedule(self) -> Schedule:
        return resolve(self.schedule, SCHEDULES, "optim.schedule") if isinstance(self.schedule, str) else self.schedule

    def _instantiate(self, groups: list[dict[str, Any]], fused: bool = False) -> Optimizer:
        kind: Any = resolve(self.optimizer, {}, "optim._target_") if isinstance(self.optimizer, str) else self.optimizer
        if not (isinstance(kind, type) and issubclass(kind, Optimizer)):
            raise InputError(f"optim._target_: {self.optimizer} is not a subclass of torch.optim.Optimizer.")
        arguments: dict[str, Any] = {"lr": self.lr, **self.settings.arguments}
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
        if self.settings.weight_decay and "weight_decay" not in optimizer.defaults:
            raise InputError(f"optim.weight_decay: {kind.__name__} has no weight decay. Set it to 0.")
        return optimizer


def _keep_own_kernel(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint may come from another device, whose choice of a fused kernel must not carry over."""
    own = {key: value for key, value in optimizer.defaults.items() if key in ("fused", "foreach")}
    return saved | {"param_groups": [group | own for group in saved["param_groups"]]}
