"""Decides whether an encoder gets the fused kernels. It imports Triton only once nothing else stands in the way."""

from __future__ import annotations

import gc
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
import torch

from lockstep.addons.kernels import families
from lockstep.addons.kernels.settings import KernelKeys
from lockstep.distributed.gpus import AMPERE
from lockstep.distributed.ranks import Ranks
from lockstep.errors import InputError
from lockstep.model.encoder import Encoder
from lockstep.settings import Model
from lockstep.tasks.batch import Batch, Example

if TYPE_CHECKING:
    from lockstep.addons.kernels.passes import FusedPasses

log = logging.getLogger(__name__)

DTYPES = {"bf16-mixed": torch.bfloat16, "32-true": torch.float32}
SHORT_TEXTS = (3, 128, 44, 11)  # their lengths cross the kernels' tiles
LONGEST_TEXT = 1024  # for an encoder that takes more, since torch's attention would need too much memory
LARGE_PACK = 4600  # above 4,096 tokens, a sum over them has no more parts, and each program of a kernel does more


def choose_kernels(
    encoder: Encoder,
    settings: Model,
    precision: str,
    ranks: Ranks,
    trial_batch: Callable[[], Batch] | None = None,
    training: bool = False,
    obstacle: str | None = None,
    max_tokens: int | None = None,
) -> FusedPasses | None:
    """Give `encoder` the fused kernels if they apply and pass their trial on every rank. All ranks must call it.

    Args:
        encoder: Packed, and on its device.
        settings: With `kernels="fused"`, anything that keeps the kernels out is an error.
        precision: As Lightning names it.
        ranks: They use the kernels together or not at all.
        trial_batch: Makes the trial's first input. The default is random tokens.
        training: Whether the trial covers dropout, the gradients and the optimizer too.
        obstacle: A reason against the kernels that the caller knows of.
        max_tokens: The token budget. The trial's large pack keeps to it.
    """
    encoder.runner = None
    if KernelKeys.of(settings).kernels == "torch":
        return None
    reason = _agreed(ranks, obstacle or next(_obstacles(encoder, settings, precision), None))
    if reason is None:
        batches = {"short texts": ranks.on_every_rank(trial_batch or (lambda: _random_texts(encoder, SHORT_TEXTS)))}
        if not _interprets():  # it would take minutes
            batches |= large_batches(encoder, max_tokens)
        reason = _agreed(ranks, _failure(encoder, batches, DTYPES[precision], training))
    if reason is None:
        passes = attach(encoder, DTYPES[precision])
        log.info(f"The encoder runs {encoder.mode}, which passed their trial against torch.")
        return passes
    if KernelKeys.of(settings).kernels == "fused":
        error = InputError(f"model.kernels=fused: {reason}. With model.kernels=auto, torch's kernels would run.")
        error.on_all_ranks = True
        raise error
    encoder.fallbacks.append(f"The fused kernels are off: {reason}")
    log.warning(f"{encoder.fallbacks[-1]}. The encoder runs {encoder.mode}.")
    return None


def attach(encoder: Encoder, dtype: torch.dtype) -> FusedPasses:
    """Make `encoder` use the fused kernels, with no trial."""
    from lockstep.addons.kernels.passes import FusedPasses

    encoder.runner = passes = FusedPasses(encoder, dtype)
    return passes


def _agreed(ranks: Ranks, own: str | None) -> str | None:
    """The reason of the first rank that has one."""
    for rank, reason in enumerate(ranks.all_gather(own)):
        if reason:
            return f"on rank {rank}, {reason}" if rank else reason
    return None


def _interprets() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _obstacles(encoder: Encoder, settings: Model, precision: str) -> Iterator[str]:
    device = encoder.model.device
    if device.type != "cuda" and not (device.type == "cpu" and _interprets()):
        yield "they need an NVIDIA GPU, or TRITON_INTERPRET=1 to run slowly on a CPU"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < AMPERE:
        yield "they need an Ampere GPU or a newer one"
    if not find_spec("triton"):
        yield "they need Triton (in Lockstep's folder, run: pip install '.[kernels]')"
    if precision not in DTYPES:
        yield f"they do not cover trainer.precision={precision}"
    if device.type == "cpu" and precision != "32-true":
        yield "Triton's interpreter needs trainer.precision=32-true"
    for uncovered in families.uncovered(encoder.model):
        yield f"they do not cover {uncovered}"
    if settings.compile:
        yield "they do not cover model.compile"
    if not (settings.packed and encoder.kernel):
        yield "they need packed input (model.packed)"


def _failure(encoder: Encoder, batches: dict[str, Batch], dtype: torch.dtype, training: bool) -> str | None:
    device = encoder.model.device
    try:
        from lockstep.addons.kernels import trial

        fault = trial.fault(encoder, {name: batch.to(device) for name, batch in batches.items()}, dtype, training)
    except Exception as error:  # Triton, its compilers and the driver each have their own
        fault = f"{type(error).__name__}: {' '.join(str(error).split())[:200].rstrip('.')}"
    if device.type == "cuda":  # the trial's graphs and its copy of the encoder
        gc.collect()
        torch.cuda.empty_cache()
    return fault and f"they failed their trial ({fault})"


def large_batches(encoder: Encoder, max_tokens: int | None) -> dict[str, Batch]:
    """For the kernels' paths that a few short texts do not take."""
    length = min(45, _longest(encoder))
    texts = max(1, min(LARGE_PACK, max_tokens or LARGE_PACK) // length)
    return {
        "a full-length text": _random_texts(encoder, [LONGEST_TEXT]),
        "a large pack": _random_texts(encoder, [length] * texts),
    }


def _longest(encoder: Encoder) -> int:
    return encoder.pretrained.positions or LONGEST_TEXT


def _random_texts(encoder: Encoder, lengths: Sequence[int]) -> Batch:
    """Of these lengths, or the most that the encoder takes."""
    tokenizer, generator = encoder.pretrained.tokenizer, np.random.default_rng(0)
    sizes = [max(1, min(length, _longest(encoder)) - 2) for length in lengths]  # two special tokens are added
    texts = [generator.integers(len(tokenizer.pretrained), size=size) for size in sizes]
    return keyed([Example.of([tokenizer.window(text.tolist())]) for text in texts])


def keyed(examples: Sequence[Example]) -> Batch:
    """With keys of their own, so that each pass over them gets the same dropout masks."""
    return Batch([replace(example, key=key) for key, example in enumerate(examples, 1)])
