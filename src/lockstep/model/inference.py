"""Run a network outside training: for validation, scoring and prediction."""

from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

from lockstep.data.budget import forward_passes
from lockstep.distributed.allocator import trim_heap
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch

AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
LARGE_LOGITS_BYTES = 2**25


class AnyNetwork(Protocol):
    """A `Network`, or something that stands for one outside training, as an ONNX export does."""

    tasks: dict[str, Task]

    @property
    def device(self) -> torch.device: ...

    def forward_each(self, batches: Sequence[tuple[str, Batch]], with_vectors: Container[str] = ()) -> list[Tensor]: ...


def infer_together(
    network: AnyNetwork,
    batches: Sequence[tuple[str, Batch]],
    precision: str,
    max_tokens: int | None,
    before_pass: Callable[[], None] = lambda: None,
) -> list[Tensor]:
    """The logits of each (task, batch) pair, in float64 on the CPU.

    The examples of a task whose `confidence` needs it also get their `vector`.

    Args:
        network: In evaluation mode, on its device.
        batches: They hold the same tokens, which the encoder reads once.
        precision: A mixed precision turns autocast on. Any other leaves autocast as the caller has it.
        max_tokens: A longer example runs in several forward passes.
        before_pass: It may raise an exception, to give up the passes that are left.
    """
    device, tasks, by_pass = network.device, [task for task, _ in batches], []
    with_vectors = {task for task in tasks if network.tasks[task].needs_vectors}
    with torch.no_grad(), _autocast(device, precision):
        for parts in zip(*(forward_passes(batch, max_tokens) for _, batch in batches), strict=True):
            before_pass()
            on_device = [(task, part.to(device)) for task, part in zip(tasks, parts, strict=True)]
            by_pass.append([each.cpu().double() for each in _with_hosts(network, on_device, with_vectors)])
    for _, batch in batches:
        batch.to(torch.device("cpu"))
    if sum(each.nbytes for logits in by_pass for each in logits) > LARGE_LOGITS_BYTES:
        trim_heap()
    joined = [_joined(parts) for parts in zip(*by_pass, strict=True)]
    for number, (task, batch) in enumerate(batches):
        if task in with_vectors:
            joined[number] = _without_vectors(joined[number], network.tasks[task].outputs, batch)
    return [network.tasks[task].pooled(own, batch.examples) for (task, batch), own in zip(batches, joined, strict=True)]


def _without_vectors(rows: Tensor, outputs: int, batch: Batch) -> Tensor:
    """The logits in each window's row. The rest goes to its example, which gets the mean of its windows' vectors."""
    windows = [len(example.lengths) for example in batch.examples]
    for example, vectors in zip(batch.examples, rows[:, outputs:].split(windows), strict=True):
        example.vector = vectors.mean(0)
    return rows[:, :outputs].contiguous()


def _with_hosts(network: AnyNetwork, batches: list[tuple[str, Batch]], with_vectors: Container[str]) -> list[Tensor]:
    """One pass of the encoder. The rows of a task with a `host` in `network` go on with that host's outputs."""
    hosts = {
        number: (host.name, batch)
        for number, (task, batch) in enumerate(batches)
        if (host := network.tasks[task].host) and host.name in network.tasks
    }
    logits = network.forward_each([*batches, *hosts.values()], with_vectors)
    for number, of_host in zip(hosts, logits[len(batches) :], strict=True):
        logits[number] = torch.cat([logits[number], of_host], 1)
    return logits[: len(batches)]


def _autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, AUTOCAST[precision]) if precision in AUTOCAST else nullcontext()


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
