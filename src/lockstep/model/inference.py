"""The one loop that runs a network outside training: for validation, scoring and prediction."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext

import torch
from torch import Tensor

from lockstep.data.budget import forward_passes
from lockstep.defaults import MICRO_BATCH_TOKENS
from lockstep.mixing import MicroBatch
from lockstep.model.network import Network
from lockstep.model.selection import task_of

AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def infer(
    network: Network,
    batches: Iterable[MicroBatch],
    precision: str = "32-true",
    max_tokens: int | None = MICRO_BATCH_TOKENS,
) -> Iterator[tuple[MicroBatch, Tensor]]:
    """Yield each micro-batch with its logits, in float64 on the CPU.

    Args:
        network: In evaluation mode, on its device.
        batches: Their `task` may name a set, as in "mnli/matched".
        precision: A mixed precision turns autocast on. Any other leaves autocast as the caller has it.
        max_tokens: A longer example runs in several forward passes.
    """
    device = next(network.parameters()).device
    for batch in batches:
        autocast = torch.autocast(device.type, AUTOCAST[precision]) if precision in AUTOCAST else nullcontext()
        with torch.no_grad(), autocast:
            passes = forward_passes(batch.data, max_tokens)
            logits = [network(task_of(batch.task), data.to(device)).to("cpu", torch.float64) for data in passes]
        batch.data.to(torch.device("cpu"))
        yield batch, logits[0] if len(logits) == 1 else torch.cat(logits)
