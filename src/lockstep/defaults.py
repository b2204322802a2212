"""Defaults that the settings and the Python classes share. `conf/train.yaml` explains them."""

from typing import Final

ADAM_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-7}
DEFAULT_PIECES = 8  # for `exact=true`
MICRO_BATCH_TOKENS = 4096
LORA_ALPHA = 8.0
PROTECTION_WEIGHT = 1.0
HIDDEN: Final = "hidden"  # as `dropout`: the encoder's own on its hidden states, and none in attention or in heads
