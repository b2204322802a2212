"""Train only a part of the encoder: freeze its lower layers, or add low-rank adapters (LoRA) with `peft`."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lockstep.errors import InputError
from lockstep.imports import require_extra
from lockstep.model.encoder import Encoder
from lockstep.seeds import seed_for


def freeze(encoder: Encoder, layers: bool | int) -> None:
    """True freezes the whole encoder. A number freezes the embeddings and that many of the lower layers."""
    if isinstance(layers, bool):
        encoder.requires_grad_(not layers)
        return
    depth = encoder.model.config.num_hidden_layers
    stacks = [each for each in encoder.modules() if isinstance(each, nn.ModuleList) and len(each) == depth]
    if not stacks or (encoder.family == "albert" and layers):
        raise InputError(f"model.freeze: the {encoder.family} family shares its layers. Use true or false.")
    if not 0 <= layers <= depth:
        raise InputError(f"model.freeze is {layers}, and the encoder has {depth} layers.")
    first = next(stacks[0].parameters())
    for parameter in takewhile(lambda each: each is not first, encoder.parameters()):
        parameter.requires_grad_(False)
    for stack in stacks:
        stack[:layers].requires_grad_(False)


def add_adapters(encoder: Encoder, rank: int, alpha: float, seed: int) -> None:
    """Give each linear layer that is not frozen an adapter, and freeze the rest of the encoder."""
    require_extra("lora", "peft")
    from peft import LoraConfig, inject_adapter_in_model

    layers = {name: each for name, each in encoder.model.named_modules() if isinstance(each, nn.Linear | Conv1D)}
    if not (targets := [name for name, layer in layers.items() if layer.weight.requires_grad]):
        raise InputError("model.lora.rank: model.freeze leaves no layer to adapt. Set one of them, or freeze fewer.")
    transposed = isinstance(layers[targets[0]], Conv1D)
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets, fan_in_fan_out=transposed)  # type: ignore[arg-type]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed_for(seed, "lora"))
        inject_adapter_in_model(config, encoder.model)


def merged(network: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`weights` as a network with no adapters would name them, with each adapter added to its layer."""
    plain = dict(weights)
    adapted: dict[str, Any] = {name: each for name, each in network.named_modules() if hasattr(each, "lora_A")}
    for name, layer in adapted.items():
        down, up = (plain.pop(f"{name}.lora_{side}.default.weight") for side in "AB")
        if down.numel():  # under ZeRO, only rank 0 has values
            change = up @ down * layer.scaling["default"]
            key = f"{name}.base_layer.weight"
            plain[key] = plain[key] + (change.T if layer.fan_in_fan_out else change)
    return {name.replace(".base_layer.", "."): weight for name, weight in plain.items()}
