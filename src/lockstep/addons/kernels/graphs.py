"""Replays a stack's passes as CUDA graphs, so that a pass costs the CPU a few launches and not hundreds.

A graph reads and writes fixed addresses. So inputs, outputs and gradients go through buffers that all graphs share,
and the activations lie in one memory pool, which holds nothing else. Any forward pass overwrites them.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from lockstep.addons.kernels.stack import INPUT_ROWS, Mode, Stack, fillers

MAX_TOKENS = 8192  # a larger pack keeps the device busy for longer than its launches take, so it is not captured


class Captured(NamedTuple):
    forward: torch.cuda.CUDAGraph
    backward: list[torch.cuda.CUDAGraph]  # one for each pause of `Stack.backward`


class Graphs:
    """Has the `forward` and `backward` of `stack`. It captures each size of pack, in each mode, on first use.

    No graph is dropped before the others: destroying one frees the cuBLAS workspace that all of them use.
    """

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self._inputs = torch.zeros(INPUT_ROWS * MAX_TOKENS, dtype=torch.int64, device=stack.device)
        self._hidden = torch.zeros(MAX_TOKENS, stack.hidden, device=stack.device)
        self._gradient = torch.zeros_like(self._hidden)
        # The allocator hands a freed block only to the stream that had it, so one stream captures them all.
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(stack.device)
        self._captured: dict[tuple[int, Mode], Captured] = {}
        self._latest: Captured | None = None

    def forward(self, inputs: Tensor, mode: Mode) -> Tensor:
        """The result is valid until the next call."""
        size = inputs.shape[1]
        if size > MAX_TOKENS:
            self._latest = None
            return self.stack.forward(inputs, mode)
        # A smaller pack fits into the blocks that a larger one has freed, but not the reverse. With the next power
        # of two captured first, the pool grows once per doubling and not with each new record.
        for each in (triton.next_power_of_2(size), size):
            if (each, mode) not in self._captured:
                self._captured[each, mode] = self._capture(each, mode)
        self._latest = self._captured[size, mode]
        self._inputs_of(size).copy_(inputs)
        self._latest.forward.replay()
        return self._hidden[:size]

    def backward(self, gradient: Tensor) -> Iterator[None]:
        if self._latest is None:
            yield from self.stack.backward(gradient)
            return
        self._gradient[: len(gradient)].copy_(gradient)
        for graph in self._latest.backward:
            graph.replay()
            yield

    def _inputs_of(self, size: int) -> Tensor:
        return self._inputs[: INPUT_ROWS * size].view(INPUT_ROWS, size)

    def _capture(self, size: int, mode: Mode) -> Captured:
        inputs, gradient = self._inputs_of(size), self._gradient[:size]
        # One ordinary pass first, which compiles and loads the kernels. It adds zero to the gradients. It stays off
        # the capturing stream, so that cuBLAS takes that stream's workspace from the pool.
        inputs.copy_(torch.from_numpy(fillers(size)), non_blocking=True)
        self.stack.forward(inputs, mode)
        pauses = len(list(self.stack.backward(gradient.zero_()))) if mode.backward else 0
        if size == triton.next_power_of_2(size):
            torch.cuda.empty_cache()  # the pool may grow, and during a capture the allocator cannot free its cache

        with self._capturing() as forward:
            self._hidden[:size].copy_(self.stack.forward(inputs, mode))
        backward, stages = [], self.stack.backward(gradient)
        for _ in range(pauses):
            with self._capturing() as graph:
                next(stages)
            backward.append(graph)
        return Captured(forward, backward)

    @contextmanager
    def _capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        """As `torch.cuda.graph`, which would wait for the device each time, and stay on its stream after a failure."""
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # the destructor of an unrelated graph would spoil the capture
        try:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                # Other threads may go on using the device, as the loader's and NCCL's do.
                graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
                try:
                    yield graph
                finally:
                    graph.capture_end()
            torch.cuda.current_stream().wait_stream(self._stream)
        finally:
            if collects:
                gc.enable()
