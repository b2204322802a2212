"""`exact=N`: gradient sums whose bits do not depend on the number of ranks.

Floating-point sums differ only because their order does. So the global batch is cut into the same N pieces on any
layout, and their gradients are always added as ((0 + g0) + g1) + ... Rank r of R computes pieces r, r + R, and so on.
After each round of R pieces, the ranks exchange slices, and each adds up one slice of the model in piece order.
A step sends one gradient per round and rank, and one more to share the result.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lockstep.distributed.allocator import trimming_heap
from lockstep.distributed.layout import restartable
from lockstep.distributed.reducer import Reducer

if TYPE_CHECKING:
    from lockstep.datamodule import MultiTaskDataModule
    from lockstep.mixing import MicroBatch, Step
    from lockstep.step.loss import StepLoss

Gradients = Sequence[Tensor | None]


class ExactReducer(Reducer):
    """Adds the gradients piece by piece, in place of an all-reduce."""

    @property
    def pieces(self) -> int:
        return self.module.settings.exact or 1

    def problems(self, data: MultiTaskDataModule) -> Iterator[str]:
        settings, pieces, ranks = self.module.settings, self.pieces, self.trainer.world_size
        largest, limit = max(data.plan().batch_size.values()), settings.data.micro_batch_size
        if limit and math.ceil(largest / pieces) > limit:  # a smaller micro-batch would change the order of the sums
            yield (
                f"exact={pieces} runs {math.ceil(largest / pieces)} examples at once, and micro_batch_size is {limit}. "
                f"Set exact={math.ceil(largest / limit)}, or limit memory with micro_batch_tokens."
            )
        if ranks > pieces and not restartable():  # a node that joins must not end the run
            yield f"exact={pieces} has work for {pieces} ranks, and there are {ranks}. Raise it."
        if self.trainer.precision == "16-mixed":
            yield "exact: 16-mixed is not supported, because its loss scaling skips steps. Use bf16-mixed."
        if settings.model.compile:
            yield "exact: model.compile picks kernels by timing them, so their bits can differ between runs."

    def setup(self, training: bool) -> None:
        self._shares_generator = False
        super().setup(training)
        device, table = self.module.device, self.module.network.encoder.model.get_input_embeddings()
        self._pinned = ExitStack()
        threads = self._pinned.enter_context(reproducible_kernels(device.type == "cuda"))
        self._pinned.enter_context(sparse_gradients(table))
        # Each piece runs on one core, so several can run at once. Not so if they share the global generator.
        self._threads = threads if device.type == "cpu" and not self._shares_generator else 1

    def check_dropout(self) -> None:
        """Masks that are not keyed by example are the same on any layout here, since the pieces are."""
        self._shares_generator = self.module.network.encoder.keyed_dropout_gap() is not None

    def teardown(self) -> None:
        self._pinned.close()

    def accumulate(self, step: Step, loss_of: StepLoss) -> Tensor:
        self.trainer.optimizers[0].zero_grad()
        loss_of.look_ahead(list(step), hold_first=False)
        parameters = [parameter for parameter in self.module.parameters() if parameter.requires_grad]

        def gradient(piece: list[MicroBatch]) -> Gradients:
            with self.trainer.precision_plugin.train_step_context():  # autocast is per thread
                return gradient_of([partial(loss_of, micro_batch) for micro_batch in piece], parameters)

        own_pieces = [partial(gradient, piece) for piece in step.pieces]
        totals = sum_over_pieces(parameters, own_pieces, self.pieces, self.trainer.world_size, self._threads)
        for parameter, total in zip(parameters, totals, strict=True):
            parameter.grad = total
        return self.for_lightning([loss for part in loss_of.parts.values() for loss in part.values()])

    def average_gradients(self) -> None:
        """A mean would depend on the number of ranks. A term of the weights alone is equal on all, and needs none."""


@contextmanager
def reproducible_kernels(cuda: bool) -> Iterator[int]:
    """Use kernels whose results do not depend on the cores at hand. Yields the threads that were in use before."""
    threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(1)  # another thread count would cut a matrix product in other places
    if cuda:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        yield threads
    finally:
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(deterministic)


@contextmanager
def sparse_gradients(table: nn.Module) -> Iterator[None]:
    """A piece reads few rows of the embedding table. On the CPU, its gradient then holds only those."""
    if not (isinstance(table, nn.Embedding) and table.weight.is_cpu):  # on a GPU, their number would be waited for
        yield
        return
    before, table.sparse = table.sparse, True
    try:
        yield
    finally:
        table.sparse = before


def gradient_of(losses: Sequence[Callable[[], Tensor]], parameters: Sequence[nn.Parameter]) -> Gradients:
    """The gradient of one piece: the sum over its micro-batches, in order. It leaves `.grad` alone."""
    total: list[Tensor | None] = [None] * len(parameters)
    for compute in trimming_heap(losses):
        loss = compute()
        with torch.autocast(loss.device.type, enabled=False):
            parts = torch.autograd.grad(loss, parameters, allow_unused=True)
        total = [_sum(before, part) for before, part in zip(total, parts, strict=True)]
    # Repeated rows are added up here, so that the piece's gradient is one term in the sum over pieces.
    return [part.coalesce() if part is not None and part.is_sparse else part for part in total]


def _sum(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return second + first if first.is_sparse else first + second  # torch adds a sparse tensor only on the right


def sum_over_pieces(
    parameters: Sequence[Tensor],
    own_pieces: Sequence[Callable[[], Gradients]],
    pieces: int,
    world_size: int,
    threads: int = 1,
) -> list[Tensor]:
    """Each parameter's gradient, summed over all ranks' pieces.

    Args:
        parameters: The same on all ranks.
        own_pieces: For each of this rank's pieces, a function that computes its gradient.
        pieces: The number of pieces over all ranks.
        world_size: The number of ranks.
        threads: How many of this rank's pieces to compute at once.
    """
    sizes = [parameter.numel() for parameter in parameters]
    flat = parameters[0].new_zeros(math.ceil(sum(sizes) / world_size) * world_size)
    views = [view.view_as(each) for view, each in zip(flat[: sum(sizes)].split(sizes), parameters, strict=True)]
    gradients = _computed(own_pieces, threads)
    if world_size == 1:
        for gradient in gradients:
            _add(views, gradient)
    else:
        own_slice, received = flat.new_zeros(len(flat) // world_size), torch.empty_like(flat)
        for _ in range(math.ceil(pieces / world_size)):
            flat.zero_()
            _add(views, next(gradients, ()))  # a rank with no piece in the last round sends zeros
            dist.all_to_all_single(received, flat)
            for piece in received.view(world_size, -1):
                own_slice += piece
        dist.all_gather(list(flat.chunk(world_size)), own_slice)
    return views


def _add(totals: Sequence[Tensor], gradient: Gradients) -> None:
    for total, part in zip(totals, gradient, strict=False):
        if part is not None:
            total += part


def _computed(pieces: Sequence[Callable[[], Gradients]], threads: int) -> Iterator[Gradients]:
    """Each piece's gradient, in order. At most `threads` are held at once."""
    if threads == 1:
        yield from (compute() for compute in pieces)
        return
    with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        running = [pool.submit(compute) for compute in pieces[:threads]]
        for compute in pieces[threads:]:
            gradient = running.pop(0).result()
            running.append(pool.submit(compute))
            yield gradient
        while running:
            yield running.pop(0).result()
