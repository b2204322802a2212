"""Keyed randomness: every draw is named by what it is for, so none depends on another."""

import hashlib
import json
from typing import Any

import numpy as np


def seed_for(*key: int | str) -> int:
    """A 63-bit seed that depends on the key and on nothing else."""
    digest = hashlib.blake2b("\0".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def digest(content: Any) -> str:
    """A short name for plain data."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:8]


def generator_for(*key: int | str) -> np.random.Generator:
    return np.random.default_rng(seed_for(*key))
