"""Runs an `Encoder`'s passes on the fused kernels, between the heads' ordinary autograd and the flat gradients."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.addons.kernels.flat import Flat
from lockstep.addons.kernels.graphs import Graphs
from lockstep.addons.kernels.stack import Mode, Stack, pack, pack_size
from lockstep.addons.kernels.watch import Watch
from lockstep.model.encoder import Encoder
from lockstep.tasks.batch import Batch


@dataclass(frozen=True, eq=False)
class Call:
    """One forward pass, with all that it takes to repeat it."""

    inputs: Tensor
    wanted: Tensor
    mode: Mode


class FusedPasses:
    """An `Encoder.runner`.

    Gradients are computed only between `begin_step` and `end_step`, and in two parts. Autograd runs through the heads,
    and stops at the hidden states. `backward` then takes it from there. Outside a step, a pass that needs gradients
    is left to torch, and so is a pass in another precision.

    Args:
        encoder: One in which `families.uncovered` finds nothing.
        dtype: That of the matrix products: bfloat16 for passes under autocast, or float32.
    """

    def __init__(self, encoder: Encoder, dtype: torch.dtype) -> None:
        self.encoder, self.dtype, self.device = encoder, dtype, encoder.model.device
        self.mode = "packed, with fused kernels" + (" in CUDA graphs" if self.device.type == "cuda" else "")
        self._learns = any(parameter.requires_grad for parameter in encoder.parameters())
        self._anchor = torch.zeros((), device=self.device, requires_grad=True)  # makes autograd visit `_Hidden`
        self._slots = [(each, name) for each in encoder.modules() for name, _ in each.named_parameters(recurse=False)]
        self._addresses: list[int] = []
        self._flat: Flat | None = None
        self._watch: Watch | None = None  # from the first step on
        self._in_step = False
        self._latest: Call | None = None  # the one whose activations the stack holds
        self._due: list[tuple[Call, Tensor]] = []

    def takes(self, batch: Batch) -> bool:
        """Whether to run this batch, in the present modes of autograd and autocast."""
        kind = self.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        if batch.device.type != kind or dtype != self.dtype:
            return False
        if not self._in_step:
            if self._learns and torch.is_grad_enabled():
                return False
            self._follow_weights()
        return pack_size(len(batch.ids)) <= self.stack.max_tokens

    def __call__(self, batch: Batch, wanted: np.ndarray) -> Tensor:
        mode = Mode(dropout=self.encoder.training, backward=self._learns and torch.is_grad_enabled())
        inputs = pack(self.encoder.pretrained, self.encoder.uses_types, mode.dropout, batch)
        call = Call(batch.tensor(inputs), batch.tensor(wanted), mode)
        return _Hidden.apply(self._anchor, self, call) if mode.backward else self._forward(call)

    def begin_step(self, flat: Flat) -> None:
        """Until `end_step`, the weights must stay as they are. Their gradients are added to `flat`."""
        if flat is not self._flat:
            self._flat, self._addresses, self._watch = flat, [], Watch(self.encoder.parameters())
        flat.attach()
        self._follow_weights()
        self._in_step, self._due = True, []

    def end_step(self) -> None:
        self._in_step = False

    def close(self) -> None:
        """Leave the encoder and its parameters as they were."""
        self.encoder.runner = None
        if self._flat and self._watch:
            self._flat.watch.close()
            self._watch.close()

    def backward(self, after_stage: Callable[[int], None] | None = None) -> None:
        """Finish each pass that autograd has reached since the last call.

        Args:
            after_stage: Called with an index into `stack.stages`, once those layers' gradients are all added.
        """
        due, self._due = self._due, []
        for number, (call, d_wanted) in enumerate(due, 1):
            if call is not self._latest:  # a later pass has overwritten its activations
                self._forward(call)
            self._latest = None
            with self._by_hand():
                gradient = d_wanted.new_zeros(call.inputs.shape[1], self.stack.hidden)
                for stage, _ in enumerate(self._engine.backward(gradient.index_add_(0, call.wanted, d_wanted))):
                    if after_stage and number == len(due) and stage < len(self.stack.stages):
                        after_stage(stage)

    def _follow_weights(self) -> None:
        """Anything may have changed the weights, and torch keeps no record of a write through `.data`."""
        with self._by_hand():
            if not (self._watch and self._watch.untouched):
                self._follow_addresses()
            self.stack.refresh()

    def _follow_addresses(self) -> None:
        parameters = [getattr(module, name) for module, name in self._slots]
        if (addresses := [parameter.data_ptr() for parameter in parameters]) != self._addresses:
            self.stack = Stack(self.encoder, self.dtype, self._flat)
            self._engine: Stack | Graphs = Graphs(self.stack) if self.device.type == "cuda" else self.stack
            self._addresses = addresses
            if self._watch:  # some of them may be new
                self._watch = Watch(parameters)
        if self._watch:
            self._watch.reset()

    def _forward(self, call: Call) -> Tensor:
        with self._by_hand():
            hidden = self._engine.forward(call.inputs, call.mode)
        self._latest = call
        return hidden.index_select(0, call.wanted)

    @contextmanager
    def _by_hand(self) -> Iterator[None]:
        """A buffer that was made in inference mode could not be written in training."""
        with ExitStack() as modes:
            if torch.is_inference_mode_enabled():
                modes.enter_context(torch.inference_mode(False))
            if torch.is_grad_enabled():
                modes.enter_context(torch.no_grad())
            if torch.is_autocast_enabled(self.device.type):
                modes.enter_context(torch.autocast(self.device.type, enabled=False))
            yield


class _Hidden(torch.autograd.Function):
    """The hidden states of a call. Its backward pass only notes their gradient, for `FusedPasses.backward`."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, passes: FusedPasses, call: Call) -> Tensor:
        ctx.passes, ctx.call = passes, call
        return passes._forward(call)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.passes._due.append((ctx.call, gradient))
        return None, None, None
