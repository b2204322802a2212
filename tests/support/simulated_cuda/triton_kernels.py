"""Triton's kernels on the simulated device: its interpreter runs them, and is taught bfloat16."""

from functools import partial

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from lockstep.addons.kernels import launching
from tests.support.simulated_cuda import device
from tests.support.simulated_cuda.graphs import Graph

interpret, cast, dot = InterpretedFunction.run, InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot


def _launch(kernel, *args, **kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    assert all(isinstance(each, device.OnDevice) for each in tensors), "a kernel was given the host's memory"
    device.operators[f"triton {kernel.__name__}"] += 1
    args, kwargs = tree_map_only(device.OnDevice, lambda each: each.host, (args, kwargs))
    if Graph.capturing is None:
        return interpret(kernel, *args, **kwargs)
    Graph.capturing.uses(tensors)
    Graph.capturing.work.append(partial(interpret, kernel, *args, **kwargs))


def _widened(values):
    """The interpreter keeps bfloat16 as whole numbers, and would multiply those."""
    if values.dtype != tl.bfloat16:
        return values
    return TensorHandle((values.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def cast_rounding(builder, values, wanted):
    """The interpreter would cut the last bits off, where a GPU rounds to the nearest."""
    if (values.dtype.scalar, wanted.scalar) != (tl.float32, tl.bfloat16):
        return cast(builder, _widened(values), wanted)
    bits = np.ascontiguousarray(values.data).view(np.uint32)
    return TensorHandle(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), tl.bfloat16)


def dot_widening(builder, first, second, *others):
    return dot(builder, _widened(first), _widened(second), *others)


def install():
    InterpretedFunction.run = _launch
    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = cast_rounding, dot_widening
    launching.GPU_TILES = launching.GPU_FLOAT32_TILES = launching.INTERPRETER_TILES
