"""AdamW and gradient clipping in one pass over flat buffers."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from lockstep.addons.kernels.flat import Flat
from lockstep.addons.kernels.launching import OPTIONS, tiles_for
from lockstep.errors import InputError
from lockstep.settings import ADAM_DEFAULTS


@triton.jit
def update(
    weights: tl.tensor,
    gradients: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    norm: tl.tensor,
    limit: tl.tensor,
    decay: tl.tensor,
    mean_rate: tl.tensor,
    square_rate: tl.tensor,
    square_correction: tl.tensor,
    eps: tl.tensor,
    step_size: tl.tensor,
    size: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """AdamW's step, with the gradients scaled down if their `norm` is over `limit`. They are left as they were."""
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    real = at < size
    scale = limit / (tl.load(norm) + 1e-6)
    gradient = tl.load(gradients + at, real, 0.0) * tl.where(scale > 1.0, 1.0, scale)  # `tl.minimum` would hide a NaN
    mean, square = tl.load(means + at, real, 0.0), tl.load(squares + at, real, 0.0)
    mean += (gradient - mean) * mean_rate
    square += (gradient * gradient - square) * square_rate
    change = step_size * mean / (tl.sqrt_rn(square) / square_correction + eps)
    tl.store(weights + at, tl.load(weights + at, real, 0.0) * decay - change, real)
    tl.store(means + at, mean, real)
    tl.store(squares + at, square, real)


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW` with one launch per parameter group. Each loads the other's state dict.

    Its defaults are Lockstep's. A missing gradient counts as zero. `amsgrad` and `maximize` are not supported.

    Attributes:
        flat: Holds the parameters and their gradients.
        max_norm: The step clips the norm of all gradients together to this. 0 is no limit.
    """

    def __init__(self, params: Any, **arguments: Any) -> None:
        with_defaults: dict[str, Any] = ADAM_DEFAULTS | arguments
        super().__init__(params, **with_defaults)
        for key in ("amsgrad", "maximize"):
            if any(group[key] for group in self.param_groups):
                raise InputError(f"model.kernels: the fused AdamW has no {key}. Set model.kernels=torch.")
        self.flat = Flat(parameter for group in self.param_groups for parameter in group["params"])
        self.max_norm = 0.0
        self._means, self._squares = torch.zeros_like(self.flat.weights), torch.zeros_like(self.flat.weights)
        spans = [self.flat.spans(group["params"])[0] for group in self.param_groups]
        buffers = (self.flat.weights, self.flat.gradients, self._means, self._squares)
        self._by_group = [[buffer[span] for buffer in buffers] for span in spans]
        self._steps = torch.zeros(len(self.flat.parameters))  # all equal, but torch counts for each parameter
        self._gather_state()

    def _gather_state(self) -> None:
        """Move whatever `state` holds into the flat buffers, and leave views of them in its place."""
        steps = max((float(state["step"]) for state in self.state.values() if state), default=0.0)
        self._steps.fill_(steps)
        for parameter, step in zip(self.flat.parameters, self._steps, strict=True):
            state = self.state[parameter]
            for key, buffer in (("exp_avg", self._means), ("exp_avg_sq", self._squares)):
                view = self.flat.view(buffer, parameter)
                state[key] = view.copy_(state[key]) if key in state else view.zero_()
            state["step"] = step

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._gather_state()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The gradients keep their memory, whatever `set_to_none` says, since CUDA graphs write to it."""
        self.flat.attach()
        self.flat.gradients.zero_()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        flat = self.flat
        flat.attach()
        self._steps += 1
        steps, tile = float(self._steps[0]), tiles_for(flat.weights.device).optimizer
        norm = torch.linalg.vector_norm(flat.gradients) if self.max_norm else flat.gradients.new_zeros(())
        for group, buffers in zip(self.param_groups, self._by_group, strict=True):
            lr, (beta1, beta2), size = float(group["lr"]), map(float, group["betas"]), buffers[0].numel()
            update[(-(-size // tile),)](
                *buffers,
                norm,
                limit=float(self.max_norm or 1.0),
                decay=1.0 - lr * group["weight_decay"],
                mean_rate=1.0 - beta1,
                square_rate=1.0 - beta2,
                square_correction=(1.0 - beta2**steps) ** 0.5,
                eps=float(group["eps"]),
                step_size=lr / (1.0 - beta1**steps),
                size=size,
                TILE=tile,
                **OPTIONS,
            )
        return loss
