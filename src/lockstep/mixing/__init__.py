"""Which task and which examples make up each step. Nothing here knows about text."""

from typing import TYPE_CHECKING, Any

from lockstep.mixing.plan import Draw, Plan
from lockstep.mixing.policies import Annealed, Policy, Proportional, RoundRobin, Temperature, Uniform
from lockstep.mixing.steps import MicroBatch, Step

if TYPE_CHECKING:
    from lockstep.mixing.loader import MixedLoader

__all__ = [
    "Annealed",
    "Draw",
    "MicroBatch",
    "MixedLoader",
    "Plan",
    "Policy",
    "Proportional",
    "RoundRobin",
    "Step",
    "Temperature",
    "Uniform",
]


def __getattr__(name: str) -> Any:
    """`MixedLoader` is imported on first use, since it loads Lightning, which predicting never needs."""
    if name != "MixedLoader":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lockstep.mixing.loader import MixedLoader

    return MixedLoader
