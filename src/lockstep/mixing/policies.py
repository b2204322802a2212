"""Policies divide the steps among the tasks that give no `prob` of their own.

A policy is any pure function `(sizes, step, steps) -> {task: weight}`. `sizes` holds each task's
rows ÷ batch size, and the weights need not sum to 1. A policy with a true `constant` attribute is
asked once rather than at every step.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from lockstep.errors import InputError
from lockstep.registry import resolve

Policy = Callable[[Mapping[str, float], int, int], Mapping[str, float]]


@dataclass(frozen=True)
class Temperature:
    """Size to the power 1 / temperature: 1 is proportional, and higher is closer to uniform."""

    temperature: float = 2.0
    constant: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not self.temperature > 0:
            raise ValueError("temperature must be above 0")

    def __call__(self, sizes: Mapping[str, float], step: int, steps: int) -> dict[str, float]:
        largest = max(sizes.values())
        return {task: (size / largest) ** (1 / self.temperature) for task, size in sizes.items()}


@dataclass(frozen=True)
class Proportional:
    """Every example is seen equally often."""

    constant: ClassVar[bool] = True

    def __call__(self, sizes: Mapping[str, float], step: int, steps: int) -> dict[str, float]:
        return dict(sizes)


@dataclass(frozen=True)
class Uniform:
    """Every task gets the same number of steps."""

    constant: ClassVar[bool] = True

    def __call__(self, sizes: Mapping[str, float], step: int, steps: int) -> dict[str, float]:
        return dict.fromkeys(sizes, 1.0)


@dataclass(frozen=True)
class Annealed:
    """Size to a power that moves in a line from `start` to `end` (Stickland and Murray, 2019)."""

    start: float = 1.0
    end: float = 0.2

    def __call__(self, sizes: Mapping[str, float], step: int, steps: int) -> dict[str, float]:
        power = self.start + (self.end - self.start) * min(1.0, step / max(1, steps - 1))
        return {task: size**power for task, size in sizes.items()}


@dataclass(frozen=True)
class RoundRobin:
    """The tasks take turns, in the order of their names."""

    def __call__(self, sizes: Mapping[str, float], step: int, steps: int) -> dict[str, float]:
        return {sorted(sizes)[step % len(sizes)]: 1.0}


POLICIES = {
    "proportional": f"{__name__}.Proportional",
    "temperature": f"{__name__}.Temperature",
    "uniform": f"{__name__}.Uniform",
    "annealed": f"{__name__}.Annealed",
    "round_robin": f"{__name__}.RoundRobin",
}


def find_policy(name: str, **options: Any) -> Policy:
    """The policy with this name or import path. `options` are its class's or its function's further arguments."""
    found = resolve(name, POLICIES, "mixing.policy")
    try:
        policy: Any = found(**options) if inspect.isclass(found) else partial(found, **options)
        inspect.signature(policy).bind({}, 0, 1)
    except (TypeError, ValueError) as error:
        given = ", ".join(f"mixing.{key}={value}" for key, value in options.items()) or "no arguments"
        raise InputError(f"mixing: {name} cannot be used with {given}: {error}.") from None
    return policy
