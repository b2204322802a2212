"""One buffer for all weights and one for their gradients, so that one launch or one message handles them all."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from lockstep.addons.kernels.watch import Watch

# Each parameter starts at a multiple of this many numbers, as cuBLAS's fastest kernels need. Any covered width is a
# multiple of that for vectors, so the biases of query, key and value follow each other.
MATRIX_ALIGNMENT, VECTOR_ALIGNMENT = 64, 8


class Flat:
    """Moves `parameters` into `weights`, in order. Each keeps a view of it, and its `.grad` one of `gradients`."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self.parameters = list(parameters)
        self._places: dict[Tensor, slice] = {}
        size = 0
        for parameter, following in pairwise([*self.parameters, self.parameters[0]]):
            alignment = MATRIX_ALIGNMENT if following.dim() > 1 else VECTOR_ALIGNMENT
            start, size = size, -(-(size + parameter.numel()) // alignment) * alignment
            self._places[parameter] = slice(start, size)
        self.weights = self.parameters[0].new_zeros(size)
        self.gradients = torch.zeros_like(self.weights)
        self._views = [(self.view(self.weights, each), self.view(self.gradients, each)) for each in self.parameters]
        self.watch = Watch(self.parameters)
        self.attach()

    def attach(self) -> None:
        """Take back in any weight or gradient that was given other memory, as `Module.zero_grad` does."""
        if self.watch.untouched:
            return
        for parameter, (weight, gradient) in zip(self.parameters, self._views, strict=True):
            if parameter.data_ptr() != weight.data_ptr():
                parameter.data = weight.copy_(parameter.detach())
            found = parameter.grad
            if found is None or found.data_ptr() != gradient.data_ptr():
                # Each time it gets a new view, since its `data` may be set too.
                parameter.grad = (gradient.zero_() if found is None else gradient.copy_(found.detach())).detach()
        self.watch.reset()

    def place(self, parameters: Sequence[Tensor]) -> slice | None:
        """Where in `weights` these parameters now lie, one straight after the other. None if they do not."""
        if parameters[0] not in self._places:
            return None
        start = stop = self._places[parameters[0]].start
        for parameter in parameters:
            if parameter.data_ptr() != self.weights[stop:].data_ptr():
                return None
            stop += parameter.numel()
        return slice(start, stop)

    def view(self, buffer: Tensor, first: Tensor, *following: Tensor) -> Tensor:
        """A parameter's part of `buffer`. Parameters that follow each other are joined along their first dimension."""
        start = stop = self._places[first].start
        for parameter in (first, *following):
            if self._places[parameter].start != stop:
                raise ValueError("The query, key and value weights do not follow each other in the optimizer.")
            stop += parameter.numel()
        return buffer[start:stop].view((-1, *first.shape[1:]) if following else first.shape)

    def spans(self, parameters: Sequence[Tensor]) -> list[slice]:
        """The fewest slices of a buffer that hold these parameters and no others."""
        spans: list[slice] = []
        for place in sorted((self._places[each] for each in parameters), key=lambda place: place.start):
            if spans and spans[-1].stop == place.start:
                spans[-1] = slice(spans[-1].start, place.stop)
            else:
                spans.append(place)
        return spans
