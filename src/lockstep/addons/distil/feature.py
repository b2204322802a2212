"""Distillation: a teacher's logits are computed once, into the cache, and then become part of the loss."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pyarrow as pa
import torch
from pyarrow.compute import list_value_length
from torch import Tensor

from lockstep.addons.distil.losses import distillation_losses_of
from lockstep.addons.distil.settings import RunTeacher, TeacherKeys
from lockstep.data.cache import Cache, TokenFile, chunks
from lockstep.data.code_hash import code_of
from lockstep.data.doc_set import DocSet
from lockstep.data.feeds import CachedFeed, TaskFeed
from lockstep.data.prepare import Preparer, about, unlabelled_docs
from lockstep.datamodule import MultiTaskDataModule
from lockstep.distributed.exact import reproducible_kernels
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.feature import Feature
from lockstep.files import replacing
from lockstep.model.heads import output_scale
from lockstep.model.inference import run_heads
from lockstep.model.network import Network
from lockstep.settings import MICRO_BATCH_TOKENS
from lockstep.storage.manifest import find_model, read_manifest
from lockstep.storage.saved_model import load_network, read_weights, weights_sha256
from lockstep.tasks.base import Task, refuse_keys
from lockstep.tasks.batch import Batch, Example, fitting
from lockstep.tasks.regression import Regression

log = logging.getLogger(__name__)

LOGITS = pa.schema({"logits": pa.list_(pa.float32())})


@runtime_checkable
class PreparesTeacherInput(Protocol):
    def teacher_input(self, doc: Doc) -> Doc:
        """`doc` without its label, in a form for which a teacher gives as many rows of logits as this task does."""


def _teacher_input(task: Task) -> Callable[[Doc], Doc]:
    return task.teacher_input if isinstance(task, PreparesTeacherInput) else Doc.unlabelled


class Distillation(Feature):
    """A task's own `teacher` must fit it. The run's `teacher` teaches those of the other tasks that it can."""

    def __init__(self) -> None:
        self._fingerprints: dict[str, str] = {}
        self._later_features: Sequence[Feature] = ()

    def earlier_models(self, data: MultiTaskDataModule) -> Sequence[Path]:
        teachers = _teachers(data).items()
        return sorted({teacher.folder for name, teacher in teachers if not teacher.obstacle(data.tasks[name])})

    def prepare(self, data: MultiTaskDataModule) -> None:
        self._later_features = data.features[data.features.index(self) + 1 :]
        feeds, untaught = data.splits["train"], []
        teachers = _teachers(data)
        for name, feed in feeds.items():
            if isinstance(feed.task, Regression):
                refuse_keys(feed.task, "teacher_temperature")
            teacher = teachers.get(name)
            obstacle = teacher.obstacle(feed.task) if teacher else "there is no `teacher`"
            if teacher and not obstacle:
                feeds[name] = self._taught(feed, teacher, data.preparer)
                continue
            for key, field in TeacherKeys.model_fields.items():
                if getattr(feed.task.spec, key) != field.default:
                    raise feed.task.error(key, f"{obstacle}.")
            if teacher:
                untaught.append(f"{name} has no teacher: {obstacle}.")
        without_their_own = [name for name, feed in feeds.items() if not TeacherKeys.of(feed.task.spec).teacher]
        if RunTeacher.of(data.settings).teacher and len(untaught) == len(without_their_own):
            raise InputError(f"teacher: it teaches no task. {untaught[0] if untaught else 'Each has its own.'}")
        for message in untaught:
            log.warning(message)

    def _taught(self, feed: TaskFeed, teacher: "Teacher", preparer: Preparer) -> TaskFeed:
        """`feed` with the teacher's logits, and with any unlabelled rows."""
        task, sources, cache = feed.task, [(feed.docs, feed.survey)], preparer.cache
        if (unlabelled := TeacherKeys.of(task.spec).unlabelled) is not None:
            with about(f"tasks.{task.name}.unlabelled"):
                docs = cache.with_table(unlabelled_docs(task, unlabelled, preparer.root))
                sources.append((docs, cache.survey(docs, type(task))))  # finds any fault before the teacher runs
            self._fingerprints[f"content of tasks.{task.name}.unlabelled"] = docs.fingerprint
        self._fingerprints[f"content of tasks.{task.name}.teacher"] = teacher.fingerprint
        with about(f"tasks.{task.name}.teacher"):
            parts = []
            for docs, survey in sources:
                tokens = cache.tokens(docs, task, None if docs.reader.labelled else _teacher_input(task))
                examples = TaughtExamples(task, tokens, teacher.cached_logits(task, tokens.docs, cache))
                parts.append(CachedFeed(task, docs, survey, examples))
        return parts[0].with_rows(*parts[1:])

    def fingerprints(self) -> dict[str, str]:
        return self._fingerprints

    def task_loss(self, task: Task, logits: Tensor, batch: Batch) -> Tensor | None:
        """`teacher_weight` of a row's loss is the distance from the teacher's logits, and the rest is for its label.

        A row that a later feature has added, such as a rehearsed one, has only its label, which then counts in full.
        """
        is_taught = np.array([example.soft_targets is not None for example in batch.examples])
        if not is_taught.any() or (losses := distillation_losses_of(task)) is None:
            return None
        share, sizes = TeacherKeys.of(task.spec).teacher_weight, batch.rows_per_example(task.head)

        def only(chosen: np.ndarray) -> tuple[Tensor, Batch]:
            if chosen.all():
                return logits, batch
            rows = batch.tensor(np.flatnonzero(np.repeat(chosen, sizes)))
            return logits.index_select(0, rows), Batch(list(compress(batch.examples, chosen))).to(batch.device)

        own, taught = only(is_taught)
        teacher = batch.tensor(np.concatenate([example.soft_targets for example in taught.examples]), logits.dtype)
        loss = share * taught.weighted_sum(losses(own, teacher, taught), taught.rows_per_example(task.head))
        has_label = np.array([example.doc.meta.labelled for example in batch.examples])
        for factor, chosen in ((1 - share, is_taught & has_label), (1.0, ~is_taught)):
            if chosen.any():
                loss = loss + factor * self._loss_of_labels(task, *only(chosen))
        return loss

    def _loss_of_labels(self, task: Task, logits: Tensor, batch: Batch) -> Tensor:
        """The loss as it would be without a teacher."""
        for feature in self._later_features:
            if (loss := feature.task_loss(task, logits, batch)) is not None:
                return loss
        return task.loss(logits, batch)


def _teachers(data: MultiTaskDataModule) -> dict[str, "Teacher"]:
    """By task, for those that have one. Tasks that name the same folder share it."""
    by_path: dict[Path, Teacher] = {}
    by_task = {}
    for name, spec in data.settings.tasks.items():
        own = TeacherKeys.of(spec).teacher
        path = Path(own).expanduser() if own else RunTeacher.of(data.settings).teacher
        if path is None:
            continue
        if path not in by_path:
            with about(f"tasks.{name}.teacher" if own else "teacher"):
                by_path[path] = Teacher(path, data.settings.trust_code, data.teacher_device)
        by_task[name] = by_path[path]
    return by_task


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
        if distillation_losses_of(task) is None:
            return f"the kind {task.spec.kind} cannot be distilled"
        if task.spec.streaming:
            return "a stream has no cache for a teacher's logits"
        saved = self.saved.get(task.name)
        if saved is None or saved["spec"]["kind"] != task.spec.kind:
            return f"{self.path} has no {task.spec.kind} task called {task.name}"
        if unknown := set(task.labels) - set(saved["labels"]):
            return f"{self.path} lacks the label {min(unknown)!r}"
        if task.outputs == 1 and not task.labels and len(saved["survey"].get("means", ())) > 1:
            return f"{self.path} has several targets, and this task has one"
        return None

    def cached_logits(self, task: Task, docs: DocSet, cache: Cache) -> Path:
        """An Arrow file with each row's logits."""

        def build(path: Path) -> None:
            with replacing(path) as partial, pa.ipc.new_file(str(partial), LOGITS) as writer:
                for chunk in self._logits(task, docs):
                    writer.write_batch(pa.record_batch([[each.ravel() for each in chunk]], schema=LOGITS))

        saved = self.saved[task.name]
        teacher = (self.fingerprint, saved["decided"], self.device.type)
        scale = [each.tolist() for each in output_scale(task)]
        student = (task.name, task.labels, scale, task.decided.of_kind, code_of(type(task)))
        return cache.entry((docs.key, teacher, student), ".logits", build)

    def _logits(self, task: Task, docs: DocSet) -> Iterator[list[np.ndarray]]:
        """For each chunk of `docs`, each row's logits, in the labels and the units of the student's `task`."""
        log.info(f"Running the teacher {self.path} on {docs.source}")
        own = self._network.tasks[task.name]
        if not own.reader(own.spec).reads_like(docs.reader):
            raise InputError(f"{self.path} was trained on another number of text columns, or another order.")
        columns = [own.labels.ids[label] for label in task.labels] if task.outputs > 1 else [0]
        factor, offset = (each.float() for each in output_scale(task))
        own_factor, own_offset = (each[columns].float() for each in output_scale(own))

        def run(batch: Batch) -> Sequence[Tensor]:
            found = run_heads(self._network, [(task.name, batch)], "32-true", MICRO_BATCH_TOKENS)[0].logits
            found = found[:, columns].to(next(self._network.parameters()).dtype)
            return ((found * own_factor + own_offset - offset) / factor).split(batch.rows_per_example(own.head))

        # A batch runs on one core, so that its bits do not depend on how many there are.
        with (
            reproducible_kernels(self.device.type == "cuda") as threads,
            ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool,
        ):
            run_all = pool.map if self.device.type == "cpu" else map  # only this thread has chosen its GPU
            for chunk in chunks(docs):
                examples = own.encode(list(map(_teacher_input(task), chunk)))
                batches = [batch for _, batch in fitting(list(enumerate(examples)), MICRO_BATCH_TOKENS // 2)]
                yield [each.float().numpy() for part in run_all(run, batches) for each in part]


class TaughtExamples:
    """The rows of `file`, each with the teacher's logits from the file at `path` as its soft targets."""

    def __init__(self, task: Task, file: TokenFile, path: Path) -> None:
        self.file, self.path, self.outputs = file, path, task.outputs
        self.tokens, self.truncated, self.weights = file.tokens, file.truncated, file.weights
        if not file.docs.reader.labelled:  # a row counts as a labelled one would: once, or once for each word
            words = list_value_length(self._logits).to_numpy() / self.outputs
            self.weights = words if task.targets_per == "pick" else np.ones(len(words))

    @cached_property
    def _logits(self) -> pa.ChunkedArray:
        return pa.ipc.open_file(pa.memory_map(str(self.path))).read_all().column(0)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_logits"}

    def __getitem__(self, index: int) -> Example:
        logits = self._logits[index].values.to_numpy().reshape(-1, self.outputs)
        return replace(self.file[index], soft_targets=logits, weight=float(self.weights[index]))
