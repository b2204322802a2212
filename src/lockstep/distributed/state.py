"""Weights and Adam's moments by parameter name. They are the same on every layout, so any can resume them."""

from typing import Any

from torch import Tensor, nn

MOMENTS = ("exp_avg", "exp_avg_sq")


class TrainingState:
    """For a model that every rank holds whole. All ranks call every method; only rank 0 gets tensors."""

    def __init__(self, network: nn.Module, optimizer: Any, first: bool) -> None:
        self.parameters = dict(network.named_parameters())
        self.optimizer, self.first = optimizer, first

    def weights(self) -> dict[str, Tensor]:
        return {name: weight.detach().cpu() for name, weight in self.parameters.items() if self.first}

    def moments(self) -> dict[str, dict[str, Tensor]]:
        states = {name: self.optimizer.state.get(weight) for name, weight in self.parameters.items()}
        return {name: {k: v.cpu() for k, v in state.items()} for name, state in states.items() if state and self.first}

    def restore(self, weights: dict[str, Tensor], moments: dict[str, dict[str, Tensor]]) -> None:
        """The network has its `weights` already. They are here for optimizers that keep a copy."""
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        ordered = [names[id(weight)] for group in self.optimizer.param_groups for weight in group["params"]]
        state = {
            index: {key: value.clone() for key, value in moments[name].items()}
            for index, name in enumerate(ordered)
            if name in moments
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
