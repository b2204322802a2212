"""The score of predicted links."""

import torch
from torch import Tensor
from torchmetrics import Metric

from lockstep.tasks.relations.cells import Link


class LinkF1(Metric):
    """Micro F1 of the links on one `side`. A link is right if its type is, and the offsets and types of both ends."""

    higher_is_better = True
    plot_lower_bound, plot_upper_bound = 0.0, 1.0
    counts: Tensor

    def __init__(self, side: str) -> None:
        super().__init__()
        self.side = side
        self.add_state("counts", torch.zeros(3, dtype=torch.long), dist_reduce_fx="sum")  # right, predicted, true

    def update(self, sides: dict[str, list[set[Link]]]) -> None:
        for predicted, true in zip(sides[self.side], sides["true"], strict=True):
            self.counts += torch.tensor([len(predicted & true), len(predicted), len(true)])

    def compute(self) -> Tensor:
        right, predicted, true = self.counts.double()
        return 2 * right / (predicted + true)
