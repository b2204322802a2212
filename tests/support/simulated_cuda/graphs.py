"""Streams and CUDA graphs for the simulated device, with the rules that the real ones have.

A capture changes no existing tensor, and what it allocates holds NaN until a replay. A replay repeats the recorded
work on the same memory, with the same Python numbers. It also spoils every tensor of its pool whose memory it might
have been given, which is all but those that were alive when it was captured.
"""

import contextlib
import weakref
from collections import Counter
from functools import partial

import torch
from torch.utils._pytree import tree_leaves

counts = Counter()


class Stream:
    def __init__(self, *_, **__):
        pass

    def wait_stream(self, other):
        assert Graph.capturing is None, "a wait for another stream during a capture"


streams = [Stream()]  # the current one is the last


@contextlib.contextmanager
def on_stream(stream):
    streams.append(stream)
    try:
        yield
    finally:
        streams.pop()


class Pool:
    def __init__(self):
        self.blocks = []  # (the values, a weak reference to the tensor that holds them)


class Graph:
    capturing = None

    def capture_begin(self, pool, capture_error_mode):
        assert Graph.capturing is None and streams[-1] is not streams[0], "a capture needs a side stream to itself"
        assert not torch.is_inference_mode_enabled(), "the generator's state would become an inference tensor"
        self.pool, self.work, self.reads = pool, [], []
        self.spared = {id(values) for values, tensor in pool.blocks if tensor() is not None}
        Graph.capturing = self

    def capture_end(self):
        Graph.capturing = None
        assert self.work, "the graph is empty"
        counts["graph captures"] += 1

    def replay(self):
        assert Graph.capturing is None
        assert all(tensor() is not None for tensor in self.reads), "the graph reads memory that was freed"
        for values, _ in self.pool.blocks:
            if id(values) not in self.spared:
                _spoil(values)
        with torch._C._DisableAutocast(), torch.no_grad():
            for launch in self.work:
                launch()
        counts["graph replays"] += 1

    def uses(self, tensors):
        """Note the tensors from outside the pool, which must outlive the graph."""
        own = {values.untyped_storage().data_ptr() for values, _ in self.pool.blocks}
        for tensor in tensors:
            if tensor.host.untyped_storage().data_ptr() not in own:
                self.reads.append(weakref.ref(tensor if tensor._base is None else tensor._base))

    def record(self, operator, function, args, kwargs):
        """Take an operator's place during the capture. Its arguments are the host's tensors."""
        if operator.is_view:
            return function(*args, **kwargs)
        if operator._schema.is_mutable:
            self.work.append(partial(function, *args, **kwargs))
            return kwargs.get("out", args[0]) if operator._schema.returns else None
        result = function(*args, **kwargs)
        if "empty" not in operator.name():
            self.work.append(partial(_refill, result, partial(function, *args, **kwargs)))
        return result

    def allocated(self, tensors):
        for tensor in tensors:
            self.pool.blocks.append((_spoil(tensor.host), weakref.ref(tensor)))


def _spoil(values):
    return values.fill_(torch.nan) if values.is_floating_point() else values


def _refill(results, compute):
    for result, values in zip(tree_leaves(results), tree_leaves(compute()), strict=True):
        result.copy_(values)


def install():
    torch.cuda.Stream, torch.cuda.stream = Stream, on_stream
    torch.cuda.current_stream = lambda *_: streams[-1]
    torch.cuda.CUDAGraph, torch.cuda.graph_pool_handle = Graph, Pool
