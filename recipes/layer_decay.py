"""Layer-wise decay of the learning rate. Use it as `features.decay._target_=recipes.layer_decay.LayerDecay`."""

from typing import Any

from lockstep import Feature, InputError
from lockstep.model.network import Network


class LayerDecay(Feature):
    """The heads and the top layer keep their rates. Each layer below has `decay` times the rate of the one above.

    The embeddings count as the lowest layer. The default `decay` is ELECTRA's (Clark et al., 2020).
    """

    def __init__(self, decay: float = 0.8) -> None:
        self.decay = decay

    def parameter_groups(self, network: Network, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        layer_of = network.encoder.layer_numbers()
        if not layer_of:
            raise InputError(f"LayerDecay: the {network.encoder.family} family has no separate layers.")
        top = max(layer_of.values())
        return [
            group
            | {
                "name": f"{group['name']}_{layer}",
                "lr": group["lr"] * self.decay ** (top - layer),
                "params": [parameter for parameter in group["params"] if layer_of.get(parameter, top) == layer],
            }
            for layer in range(top, -1, -1)  # the run logs the first group's rate
            for group in groups
        ]
