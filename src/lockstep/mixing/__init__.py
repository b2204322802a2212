"""Which task and which examples make up each step. Nothing here knows about text."""

from lockstep.mixing.loader import MicroBatch, MixedLoader
from lockstep.mixing.plan import Draw, Plan
from lockstep.mixing.policies import Annealed, Policy, Proportional, RoundRobin, Temperature, Uniform

__all__ = [
    "Annealed",
    "Draw",
    "MicroBatch",
    "MixedLoader",
    "Plan",
    "Policy",
    "Proportional",
    "RoundRobin",
    "Temperature",
    "Uniform",
]
