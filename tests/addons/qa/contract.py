from functools import partial

import torch
from torch.nn.functional import cross_entropy

from tests.support.contract import WITH_BF16, case
from tests.support.reference import forward, one_task


def mean_loss(model, task, examples):
    output, picks, target = forward(model, examples)
    sides = [
        cross_entropy(logits[window, picks[window]], answer.long())
        for window, answers in enumerate(target.view(-1, 2))
        for logits, answer in zip((output.start_logits, output.end_logits), answers, strict=True)
    ]
    return torch.stack(sides).mean()


@case(step_loss=partial(one_task, loss=mean_loss), layouts=tuple(WITH_BF16))
def qa(lockstep, folder):
    return [lockstep.tasks("where")]
