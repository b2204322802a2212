from functools import partial

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from tests.support.contract import WITH_BF16, case
from tests.support.reference import forward, one_task


def mean_loss(model, task, examples):
    output, _, _ = forward(model, examples)
    marks = torch.tensor([[label in example.target for label in range(task.outputs)] for example in examples])
    return binary_cross_entropy_with_logits(output.logits, marks.double()) * task.outputs


@case(step_loss=partial(one_task, loss=mean_loss), layouts=tuple(WITH_BF16))
def multilabel(lockstep, folder):
    return [lockstep.tasks("colours")]
