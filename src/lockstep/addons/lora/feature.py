"""`model.lora`: train low-rank adapters in place of the encoder's weights, with `peft`."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lockstep.addons.lora.settings import LoraKeys
from lockstep.errors import InputError
from lockstep.feature import Feature
from lockstep.model.network import Network
from lockstep.registry import require_extra
from lockstep.seeds import seed_for
from lockstep.settings import Settings


class Lora(Feature):
    def adapt(self, network: Network, settings: Settings) -> None:
        """Give each linear layer that is not frozen an adapter, and freeze the rest of the encoder."""
        require_extra("lora", "peft")
        from peft import LoraConfig, inject_adapter_in_model

        model, lora = network.encoder.model, LoraKeys.of(settings.model).lora
        layers = {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear | Conv1D)}
        targets = [name for name, layer in layers.items() if layer.weight.requires_grad]
        if not targets:
            raise InputError(
                "model.lora.rank: model.freeze leaves no layer to adapt. Set one of them, or freeze fewer."
            )
        transposed = isinstance(layers[targets[0]], Conv1D)
        config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets, fan_in_fan_out=transposed)  # type: ignore[arg-type]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed_for(settings.seed, "lora"))
            inject_adapter_in_model(config, model)
        network.added |= {name for name, _ in network.named_parameters() if ".lora_" in name}

    def saved_weights(self, network: Network, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """`weights` as a network with no adapters would name them, with each adapter added to its layer."""
        plain = dict(weights)
        adapted: dict[str, Any] = {name: each for name, each in network.named_modules() if hasattr(each, "lora_A")}
        for name, layer in adapted.items():
            down, up = plain.pop(f"{name}.lora_A.default.weight"), plain.pop(f"{name}.lora_B.default.weight")
            if down.numel():  # under ZeRO, only rank 0 has values
                change = up @ down * layer.scaling["default"]
                key = f"{name}.base_layer.weight"
                plain[key] = plain[key] + (change.T if layer.fan_in_fan_out else change)
        return {name.replace(".base_layer.", "."): weight for name, weight in plain.items()}
