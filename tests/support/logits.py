"""Logits for a kind whose head reads picks, with no encoder."""

import torch

from lockstep.tasks.batch import Batch


def task_and_batch(splits):
    feed = splits["train"]["t"]
    return feed.task, Batch([feed.file[number] for number in range(len(feed))])


def random_logits(task, batch):
    return torch.randn(len(batch.picks), task.outputs, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def learnt_logits(task, batch, steps=60):
    """What a head would give that has learnt these rows by heart."""
    logits = (random_logits(task, batch) / 10).requires_grad_()
    optimizer = torch.optim.Adam([logits], lr=0.3)
    for _ in range(steps):
        optimizer.zero_grad()
        task.loss(logits, batch).backward()
        optimizer.step()
    return logits.detach()
