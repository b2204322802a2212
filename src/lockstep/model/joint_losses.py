"""The losses of joined tasks, from one pass of the encoder."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from lockstep.model.network import Network
from lockstep.tasks.batch import Batch


def joint_losses(network: Network, tasks: Sequence[str], inputs: Batch) -> dict[str, Tensor]:
    """Each task's summed loss over those of `inputs` whose `shared_by` has an example for it.

    A task with no example runs its head on a stand-in and gets a loss of 0, since under DeepSpeed all ranks must run
    the same layers.
    """
    edges = np.cumsum([0, *(len(example.ids) for example in inputs.examples)])
    batches, reads = {}, {}
    for task in tasks:
        own = {index: each.shared_by[task] for index, each in enumerate(inputs.examples) if task in each.shared_by}
        own = own or {0: replace(inputs.examples[0], picks=[0])}
        batches[task] = Batch(list(own.values())).to(inputs.device)
        places = np.concatenate([np.arange(edges[index], edges[index + 1]) for index in own])
        reads[task] = places[network.head(task).reads(batches[task])]
    all_logits = network.forward_shared(inputs, list(batches.items()), list(reads.values()))
    return {
        task: network.tasks[task].loss(logits, batches[task]) if inputs.examples_of(task) else logits.sum() * 0.0
        for task, logits in zip(tasks, all_logits, strict=True)
    }
