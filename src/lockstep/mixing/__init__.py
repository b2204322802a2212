"""Which task and which examples make up each step. Nothing here knows about text."""

from lockstep.mixing.loader import MixedLoader
from lockstep.mixing.plan import Draw, Plan
from lockstep.mixing.policies import Annealed, Policy, Proportional, RoundRobin, Temperature, Uniform
from lockstep.mixing.steps import MicroBatch, Step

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
