"""Keeps an earlier model's tasks as they are while the encoder learns, with no need for their data.

On each training text, the kept heads' logits are held to those of the earlier model (Li and Hoiem, 2016). Both models
get the same keyed dropout masks, so the difference is zero until the encoder moves. A task that has steps on its own
data is held only on those, which leaves the encoder more freedom on the new texts.
"""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lockstep.model.network import Network
from lockstep.tasks.batch import Batch

Probes = Sequence[tuple[str, Batch]]
MASKED_LM_STRIDE = 8  # its logits are as large as the vocabulary, so it is compared at every eighth token


@dataclass(frozen=True)
class Protection:
    """Measures how far the kept tasks have drifted from the earlier model.

    Args:
        earlier: It has the kept tasks, and is in training mode.
        weight: Multiplies their drift.
        rehearsed: The tasks that have steps of their own.
    """

    earlier: Network
    weight: float
    rehearsed: Collection[str] = ()

    def probes(self, step_task: str, inputs: Batch) -> list[tuple[str, Batch]]:
        """For each task that this step protects, `inputs` with the tokens picked at which its logits are compared."""
        places, probes = np.arange(len(inputs.ids)) - np.repeat(inputs.starts, inputs.lengths), []
        for name, task in self.earlier.tasks.items():
            if name in self.rehearsed and name != step_task:
                continue
            probe = copy.copy(inputs)
            probe.picks = np.flatnonzero(places % (MASKED_LM_STRIDE if task.head == "masked_lm" else 1) == 0)
            probes.append((name, probe))
        return probes

    @torch.no_grad()
    def earlier_logits(self, probes: Probes) -> list[Tensor]:
        return self.earlier.forward_each(probes)

    def drift(self, probes: Probes, logits: Sequence[Tensor], earlier: Sequence[Tensor]) -> Tensor:
        """The squared change of the logits, relative to their size. It is a mean within a window, and else a sum."""
        sums = []
        for (name, probe), now, before in zip(probes, logits, earlier, strict=True):
            changes = (now - before).square().sum(1) / (before.square().sum(1) + 1)
            if self.earlier.tasks[name].head != "sequence":
                windows = np.searchsorted(probe.starts, probe.picks, "right") - 1
                changes = changes / probe.tensor(np.bincount(windows)[windows], changes.dtype)
            sums.append(changes.sum())
        return torch.stack(sums).sum() * self.weight
