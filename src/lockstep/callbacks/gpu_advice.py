"""Says what keeps a run from the speed of its GPUs."""

import logging
import math
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Callback, Trainer

from lockstep.distributed.gpus import AMPERE
from lockstep.distributed.layout import Layout
from lockstep.mixing import Step
from lockstep.settings import Settings

log = logging.getLogger(__name__)

COUNTED_STEPS = 20
# With fewer tokens per GPU, a step's exchange takes longer than its arithmetic. This is reasoned, and not measured.
# bert-base needs 0.5 GFLOP per token, and each GPU sends its 440 MB of gradients twice over. Both grow alike with the
# encoder. At 300 TFLOP/s they are even at about 2,000 tokens in a node (300 GB/s), and 10,000 between nodes (50 GB/s).
TOKENS_IN_A_NODE, TOKENS_BETWEEN_NODES = 2_000, 10_000


def advice_on_settings(asked: Settings, settings: Settings, layout: Layout, resumes: bool = False) -> Iterator[str]:
    """`asked` are the settings before `gpus.suited`. A run that `resumes` cannot change its precision."""
    if layout.card is None:
        return
    precision = settings.trainer.precision
    if precision == "bf16-mixed" and layout.card.capability < AMPERE:
        yield "A GPU before Ampere only emulates bf16-mixed, which is slow. A new run takes 16-mixed with speed=gpu."
    # The `config.yaml` of a run with `speed=gpu` has values in place of "auto", and still has its `optim.fused`.
    elif not (resumes or asked.left_to_the_gpu() or asked.optim.fused is True or precision == "64-true"):
        yield 'Add speed=gpu (in Python, speed="gpu") for the precision, kernels and micro-batches that suit this GPU.'


def advice_on_tokens(tokens: float, batch_size: int, layout: Layout) -> Iterator[str]:
    """`tokens` is what one rank gets in a mean step."""
    needed = TOKENS_BETWEEN_NODES if layout.nodes > 1 else TOKENS_IN_A_NODE
    if layout.cuda and layout.world_size > 1 and 0 < tokens < needed:
        yield (
            f"Each GPU gets about {tokens:,.0f} tokens a step, and several GPUs gain little below about {needed:,}. "
            f"Raise data.batch_size from {batch_size} to {math.ceil(batch_size * needed / tokens)} and tune optim.lr "
            "again, or use fewer GPUs."
        )


class GpuAdvice(Callback):
    """Counts this rank's tokens in the first steps, since a stream's are not known before."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._tokens: list[int] = []

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Step, batch_idx: int) -> None:
        if len(self._tokens) == COUNTED_STEPS:
            return
        self._tokens.append(sum(len(micro_batch.data.ids) for micro_batch in batch))
        if len(self._tokens) == COUNTED_STEPS or trainer.global_step + 1 == trainer.max_steps:
            mean = sum(self._tokens) / len(self._tokens)
            for advice in advice_on_tokens(mean, module.settings.data.batch_size, self.layout):
                log.info(advice)
