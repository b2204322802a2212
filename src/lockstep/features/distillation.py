"""Distillation: a teacher's logits are computed once, into the cache, and then become part of the loss."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lockstep.data.budget import fitting, forward_passes
from lockstep.data.cache import chunks
from lockstep.data.selection import Selection
from lockstep.defaults import MICRO_BATCH_TOKENS
from lockstep.distributed.exact import reproducible_kernels
from lockstep.errors import InputError
from lockstep.model.network import Network
from lockstep.storage.manifest import find_model, read_manifest
from lockstep.storage.saved_model import load_network, read_weights, weights_sha256
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch

log = logging.getLogger(__name__)


def distilled_loss(task: Task, logits: Tensor, batch: Batch) -> Tensor:
    """`task.loss`. If the examples have a teacher's logits, `teacher_weight` of it is the distance from those."""
    if batch.examples[0].teacher is None:
        return task.loss(logits, batch)
    share, sizes = task.spec.teacher_weight, task.rows_per_example(batch)
    teacher = batch.tensor(np.concatenate([example.teacher for example in batch.examples]), logits.dtype)
    loss = share * batch.weighted_sum(task.distillation_losses(logits, teacher, batch), sizes)
    if labelled := [example for example in batch.examples if example.labelled]:
        rows = np.flatnonzero(np.repeat([example.labelled for example in batch.examples], sizes))
        loss = loss + (1 - share) * task.loss(logits[batch.tensor(rows)], Batch(labelled).to(batch.device))
    return loss


class Teacher:
    """A saved model. It is loaded onto `device` only if some logits are not in the cache yet."""

    def __init__(self, path: Path, trust_code: bool, device: torch.device) -> None:
        self.folder, self.path, self.trust_code, self.device = find_model(path), path, trust_code, device
        self.saved = read_manifest(self.folder)["tasks"]

    @cached_property
    def fingerprint(self) -> str:
        return weights_sha256(read_weights(self.folder))

    @cached_property
    def _network(self) -> Network:
        network = load_network(self.path, self.trust_code).to(self.device)
        network.encoder.pack()
        return network

    def obstacle(self, task: Task) -> str | None:
        """Why it cannot teach `task`, or None."""
        if type(task).distillation_losses is Task.distillation_losses:
            return f"the kind {task.spec.kind} cannot be distilled"
        if task.spec.streaming:
            return "a stream has no cache for a teacher's logits"
        if (saved := self.saved.get(task.name)) is None or saved["spec"]["kind"] != task.spec.kind:
            return f"{self.path} has no {task.spec.kind} task called {task.name}"
        if unknown := set(task.labels) - set(saved["labels"]):
            return f"{self.path} lacks the label {min(unknown)!r}"
        return None

    def logits(self, task: Task, rows: Selection) -> Iterator[list[np.ndarray]]:
        """For each chunk of `rows`, each row's logits, in the labels and the units of the student's `task`."""
        log.info(f"Running the teacher {self.path} on {rows.source}")
        own = self._network.tasks[task.name]
        if len(own.input_fields(own.spec)) != len(task.input_fields(task.spec)):
            raise InputError(f"{self.path} was trained on another number of text columns.")
        columns = [own.label_ids[label] for label in task.labels] if task.outputs > 1 else [0]
        (factor, offset), (own_factor, own_offset) = task.output_scale, own.output_scale

        @torch.no_grad()
        def run(batch: Batch) -> Sequence[Tensor]:
            passes = forward_passes(batch, MICRO_BATCH_TOKENS)
            found = torch.cat([self._network(task.name, each.to(self.device)) for each in passes]).cpu()[:, columns]
            return ((found * own_factor + own_offset - offset) / factor).split(own.rows_per_example(batch))

        # A batch runs on one core, so that its bits do not depend on how many there are.
        with (
            reproducible_kernels(self.device.type == "cuda") as threads,
            ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool,
        ):
            run_all = pool.map if self.device.type == "cpu" else map  # only this thread has chosen its GPU
            for chunk in chunks(rows):
                examples = own.encode([task.teacher_input(row) for row in chunk])
                batches = [batch for _, batch in fitting(list(enumerate(examples)), MICRO_BATCH_TOKENS // 2)]
                yield [each.float().numpy() for part in run_all(run, batches) for each in part]
