"""Which GPUs torch can use, and the values of the settings that `speed=gpu` leaves to them."""

import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from lockstep.distributed.layout import Card, Layout
from lockstep.distributed.placement import check_precision
from lockstep.errors import InputError
from lockstep.settings import MICRO_BATCH_TOKENS, Settings, as_tree

log = logging.getLogger(__name__)

S = TypeVar("S", bound=Settings)

VOLTA, AMPERE = (7, 0), (8, 0)  # the first with tensor cores for float16; the first with bfloat16 and flash attention
LEAST_TOKENS, MOST_TOKENS = 512, 32768
EXACT_MEMORY = 15 * 2**30  # under `exact` the token budget decides the bits, so every GPU counts as this large
CONTEXT_BYTES = 2**30  # what CUDA and its libraries take
WEIGHT_BYTES = 20  # a weight, its gradient, AdamW's two moments, and copies in 16 bits
ACTIVATIONS = 32  # what torch keeps for a token, in numbers per layer and unit of width; the fused kernels keep half
MASKED_LM_BYTES = 2.5  # for a token, per word of the vocabulary: 15% get logits, their softmax and two gradients
USABLE = 0.75  # of the memory that is left; the rest is for the heads, and for gaps between the allocator's blocks


def usable_gpus() -> int:
    """`device_count` alone would also count GPUs whose driver is too old for this build of torch."""
    if not (count := torch.cuda.device_count()):
        return 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return count
    reason = f" ({str(caught[0].message).partition('. ')[0]})" if caught else ""
    raise InputError(
        f"torch {torch.__version__} cannot use this machine's GPU{reason}. Update the driver, install a build of "
        "torch for an earlier CUDA, or set trainer.accelerator=cpu."
    )


def card_of(device: str) -> Card:
    memory = torch.cuda.get_device_properties(device).total_memory
    return Card(torch.cuda.get_device_capability(device), memory)


def weakest(cards: Sequence[Card]) -> Card:
    """What all of `cards` can do."""
    return Card(min(card.capability for card in cards), min(card.memory for card in cards))


def suited(settings: S, layout: Layout, encoder_config: Callable[[], Any]) -> S:
    """`settings` with a value for each of its `left_to_the_gpu` keys. It is the same on all ranks.

    Args:
        settings: As they were asked for.
        layout: With its `card`, unless there is no GPU. The keys then get their defaults.
        encoder_config: Loads the encoder's config.
    """
    if not (keys := settings.left_to_the_gpu()):
        return settings
    card, precision = layout.card, str(settings.trainer.precision)
    if precision == "auto":
        precision = _precision(card, bool(settings.exact))
    has_flash = card and card.capability >= AMPERE and "16" in precision and settings.model.packed
    values: dict[str, Any] = {"trainer.precision": precision, "model.attention": "flash" if has_flash else "grouped"}
    values["data.micro_batch_tokens"] = MICRO_BATCH_TOKENS
    if card and "data.micro_batch_tokens" in keys:
        memory = EXACT_MEMORY if settings.exact else card.memory
        values["data.micro_batch_tokens"] = token_budget(encoder_config(), precision, memory)
    settings = settings.changed(**as_tree({key: key for key in keys}, {key: values[key] for key in keys}))
    check_precision(settings, layout.cuda)
    return settings


def _precision(card: Card | None, exact: bool) -> str:
    if card and card.capability >= AMPERE:
        return "bf16-mixed"
    return "16-mixed" if card and card.capability >= VOLTA and not exact else "32-true"  # `exact` has no loss scaling


def token_budget(config: Any, precision: str, memory: int) -> int:
    """The largest power of two of tokens that should fit into `memory` bytes in training. It is an estimate."""
    width, words = config.hidden_size, getattr(config, "vocab_size", 0)
    weights = 12 * config.num_hidden_layers * width**2 + words * width
    left = USABLE * (memory - CONTEXT_BYTES - WEIGHT_BYTES * weights)
    tokens = int(left / (activation_bytes(config, precision) + MASKED_LM_BYTES * words))
    return min(MOST_TOKENS, 2 ** (max(tokens, LEAST_TOKENS).bit_length() - 1))


def activation_bytes(config: Any, precision: str) -> int:
    """What the encoder keeps of one token for the backward pass."""
    size = {"64-true": 8, "32-true": 4}.get(precision, 2)
    return ACTIVATIONS * size * config.num_hidden_layers * config.hidden_size


def show_choice(asked: Settings, settings: Settings, layout: Layout) -> None:
    """One line with the values that `suited` has given, if it gave any."""
    if not (keys := asked.left_to_the_gpu()):
        return
    values = ", ".join(f"{key}={settings.value_of(key)}" for key in keys)
    if layout.card is None:
        log.warning(f"there is no CUDA GPU for speed=gpu, so this runs with {values}.")
    else:
        log.info(f"On {'these GPUs' if layout.world_size > 1 else 'this GPU'}, speed=gpu runs with {values}.")
