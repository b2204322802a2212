"""The trial at start-up: the fused kernels must give what torch gives, on this device, before a run may use them."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lockstep.addons.kernels import families
from lockstep.addons.kernels.adamw import AdamW
from lockstep.addons.kernels.flat import Flat
from lockstep.addons.kernels.passes import FusedPasses
from lockstep.model.encoder import Encoder, float32_rounding
from lockstep.tasks.batch import Batch, forward_passes

Results = dict[str, Tensor]  # by what a message calls them

# In bfloat16, a result may be this many times as far from float32's as torch's own bfloat16 is, and this share more.
TIMES_TORCHS_ERROR, BFLOAT16_SHARE = 2.0, 5e-3
GRADIENT_FACTOR = 10  # in float32, a gradient may differ this many times as much as the hidden states
OPTIMIZER_LIMIT = 1e-3
TORCHS_TOKENS = 1024  # at once, since in float32 torch takes four times the memory that the kernels do


class Difference(NamedTuple):
    """How far a result is from torch's in float32, and how far it may be. Both are shares of its norm."""

    name: str
    found: float
    limit: float


def fault(encoder: Encoder, batches: Mapping[str, Batch], dtype: torch.dtype, training: bool) -> str | None:
    """What the kernels get wrong, or None. It leaves `encoder` and the global random generators as they are.

    `batches` are on the encoder's device, under what a message calls them. Each is judged alone, so that the right
    results of one cannot hide the wrong ones of another.
    """
    for name, found, limit in differences(encoder, batches, dtype, training):
        if not found <= limit:
            return f"{name} is off by {found:.1e}, and the limit is {limit:.1e}"
    return None


def differences(
    encoder: Encoder, batches: Mapping[str, Batch], dtype: torch.dtype, training: bool
) -> Iterator[Difference]:
    """Of the hidden states, and with `training` also of each gradient and of the optimizer's steps."""
    twin, device = copy.deepcopy(encoder, {id(encoder.pretrained): encoder.pretrained}), encoder.model.device
    twin.kernel = "grouped"  # flash attention draws its own dropout masks
    learning = [each for each in twin.parameters() if each.requires_grad and training]
    flat = Flat(sorted(learning, key=Tensor.dim)) if learning else None  # grouped as for weight decay
    twin.zero_grad()
    passes, rounding = FusedPasses(twin, dtype), float32_rounding(device)
    for inputs, batch in batches.items():
        truth = _results(twin, batch, torch.float32, training)
        limits = {name: rounding * (GRADIENT_FACTOR if "gradient" in name else 1) for name in truth}
        if dtype != torch.float32:
            errors = _errors(_results(twin, batch, dtype, training), truth)
            limits = {name: TIMES_TORCHS_ERROR * error + BFLOAT16_SHARE for name, error in errors.items()}
        if flat:
            passes.begin_step(flat)
        for name, error in _errors(_results(twin, batch, dtype, training, passes), truth).items():
            yield Difference(f"on {inputs}, {name}", error, limits[name])
    if training:
        changes = {kind: _optimizer_change(kind, device) for kind in (AdamW, torch.optim.AdamW)}
        yield Difference("AdamW's step", _error(changes[AdamW], changes[torch.optim.AdamW]), OPTIMIZER_LIMIT)


def _results(
    encoder: Encoder, batch: Batch, dtype: torch.dtype, training: bool, passes: FusedPasses | None = None
) -> Results:
    """Run `batch` with dropout, then without, and then the first pass backwards, as in a step with several passes."""
    encoder.runner = passes
    learning = {name: each for name, each in encoder.model.named_parameters() if each.requires_grad and training}
    parts = [batch] if passes else [part.to(batch.device) for part in forward_passes(batch, TORCHS_TOKENS)]
    gradients = _random((len(batch.ids), encoder.model.config.hidden_size), batch.device)
    outputs = defaultdict(list)
    for part, gradient in zip(parts, gradients.split([len(part.ids) for part in parts]), strict=True):
        wanted = np.arange(len(part.ids))
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            with torch.no_grad():
                assert passes is None or passes.takes(part), "they do not take the batch"
            if training:
                hidden = encoder.train()(part, wanted)
                outputs["the output with dropout"].append(hidden.detach())
            with torch.no_grad():
                outputs["the output"].append(encoder.eval()(part, wanted))
        if learning:
            encoder.train()  # a checkpointed layer runs again
            hidden.backward(gradient)
            if passes:
                passes.backward()
    results = {name: torch.cat(each) for name, each in outputs.items()}
    if learning:
        # Softmax ignores a key's bias, so all that its gradient holds is rounding.
        ignored = {layer.key.bias for layer in families.layer_modules(encoder.model)}
        for name, parameter in reversed(learning.items()):  # the first wrong one is the nearest to the cause
            if parameter not in ignored and parameter.grad is not None:
                results[f"the gradient of {name}"] = parameter.grad
            parameter.grad = None
    return {name: value.detach() for name, value in results.items()}


def _optimizer_change(kind: type[torch.optim.AdamW], device: torch.device) -> Tensor:
    """What two steps add to a matrix and a vector. Clipping shortens only the second step's gradient."""
    before = [_random((67, 33), device), _random((129,), device)]
    matrix, vector = parameters = [nn.Parameter(each.clone()) for each in before]
    groups = [{"params": [matrix], "weight_decay": 0.5}, {"params": [vector], "weight_decay": 0.0, "lr": 0.2}]
    optimizer, max_norm = kind(groups, lr=0.1, betas=(0.8, 0.9), eps=1e-2), 1.0
    for step, size in enumerate((1e-2, 1.0), 1):
        for parameter in parameters:
            parameter.grad = _random(parameter.shape, device, seed=step) * size
        if isinstance(optimizer, AdamW):
            optimizer.max_norm = max_norm
        else:
            nn.utils.clip_grad_norm_(parameters, max_norm)
        optimizer.step()
    return torch.cat([(now.detach() - then).flatten() for now, then in zip(parameters, before, strict=True)])


def _random(shape: tuple[int, ...], device: torch.device, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def _errors(results: Results, truth: Results) -> dict[str, float]:
    return {name: _error(results[name], truth[name]) for name in truth}


def _error(found: Tensor, truth: Tensor) -> float:
    return float((found - truth).norm() / truth.norm().clamp(min=1e-30))
