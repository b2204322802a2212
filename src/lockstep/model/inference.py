"""Run a network outside training: for validation, scoring and prediction."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from lockstep.data.budget import forward_passes
from lockstep.defaults import MICRO_BATCH_TOKENS
from lockstep.distributed.allocator import trim_heap
from lockstep.evaluation.selection import task_of
from lockstep.export.onnx.network import OnnxNetwork
from lockstep.mixing import MicroBatch
from lockstep.model.network import Network
from lockstep.storage.manifest import find_model, is_onnx
from lockstep.storage.saved_model import load_network
from lockstep.tasks.batch import Batch

AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
LARGE_LOGITS_BYTES = 2**25

AnyNetwork = Network | OnnxNetwork


def open_network(path: str | PathLike[str], trust_code: bool = False) -> AnyNetwork:
    """The network of a run, a `model/` folder or an ONNX export, on the CPU. `trust_code` is `load_network`'s."""
    folder = find_model(path, onnx=True)
    return OnnxNetwork.load(folder, trust_code) if is_onnx(folder) else load_network(path, trust_code)


def infer(
    network: AnyNetwork,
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
    for batch in batches:
        (logits,) = infer_together(network, [(task_of(batch.task), batch.data)], precision, max_tokens)
        yield batch, logits


def infer_together(
    network: AnyNetwork, batches: Sequence[tuple[str, Batch]], precision: str, max_tokens: int | None
) -> list[Tensor]:
    """As `infer`, for (task, batch) pairs that hold the same tokens. The encoder reads those tokens once."""
    device, tasks, by_pass = network.device, [task for task, _ in batches], []
    with torch.no_grad(), _autocast(device, precision):
        for parts in zip(*(forward_passes(batch, max_tokens) for _, batch in batches), strict=True):
            logits = network.forward_each([(task, part.to(device)) for task, part in zip(tasks, parts, strict=True)])
            by_pass.append([each.cpu().double() for each in logits])
    for _, batch in batches:
        batch.to(torch.device("cpu"))
    if sum(each.nbytes for logits in by_pass for each in logits) > LARGE_LOGITS_BYTES:
        trim_heap()
    return [_joined(parts) for parts in zip(*by_pass, strict=True)]


def _autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, AUTOCAST[precision]) if precision in AUTOCAST else nullcontext()


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
