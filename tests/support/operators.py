"""Counts what a training step asks of the device outside the encoder. On a GPU, the host pays for each operator."""

from collections import Counter
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lockstep.distributed.ranks import Ranks
from lockstep.mixing import Step
from lockstep.model.encoder import Encoder
from lockstep.step.loss import StepLoss
from lockstep.tasks.batch import Batch


class Operators(TorchDispatchMode):
    """Counts each operator once for each tensor that it takes or gives, since `stack` and `split` hide a loop."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.counts[str(operator)] += sum(isinstance(each, torch.Tensor) for each in tree_leaves((args, result)))
        return result


def repeated(step, times):
    """`step` as one micro-batch, which has each of its rows several `times`."""
    examples = [example for micro in step for example in micro.data.examples] * times
    micro = next(iter(step))._replace(data=Batch(examples), ids=list(range(len(examples))))
    return Step(step.step, step.size * times, [[micro]], step.weights)


def only_embeddings(encoder, batch, wanted):
    return encoder.model.get_input_embeddings()(batch.tensor(batch.ids[wanted]))


def operators_by_task(job, times):
    """The operators of the forward and backward pass of each task's first step, repeated each of `times`."""
    module, counts = job.model, {}
    module.trainer, job.trainer.datamodule, job.data.trainer = job.trainer, job.data, job.trainer
    module.setup("fit")
    with mock.patch.object(Encoder, "forward", only_embeddings):
        for step, *_ in job.data.train_dataloader():
            if step.task in counts:
                continue
            counts[step.task] = []
            for each in (repeated(step, number) for number in (1, *times)):  # the first fills what is cached
                module.zero_grad()
                with Operators() as operators:
                    loss_of = StepLoss(module.network, each, Ranks(), module.seed, features=module.features)
                    loss_of.look_ahead(list(each), hold_first=True)
                    loss_of(*each).backward()
                counts[step.task].append(operators.counts)
    module.teardown("fit")
    return {task: own[1:] for task, own in counts.items()}


def assert_no_loop_over_rows(job):
    """A step of the job's 8 rows must launch what one of 256 rows does."""
    by_task = operators_by_task(job, times=(1, 32))
    assert by_task.keys() == set(job.plan.active)
    for task, (few, many) in by_task.items():
        assert few and few == many, f"{task} launches more for more rows: {dict(many - few)}"
