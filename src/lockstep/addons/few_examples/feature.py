"""Few examples: a classifier starts from each label's prototype, the mean vector of its rows, name and description."""

import logging
import re
from collections import Counter
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.addons.few_examples.head import PrototypeHead, has_export
from lockstep.data.feeds import CachedFeed, InMemory, TaskFeed
from lockstep.datamodule import MultiTaskDataModule
from lockstep.doc import Doc, Meta
from lockstep.errors import suggest
from lockstep.feature import Feature
from lockstep.model.inference import run_heads
from lockstep.model.model_files import gives_sentence_vectors
from lockstep.module import MultiTaskModule
from lockstep.storage.manifest import read_manifest
from lockstep.tasks.base import Task, examples_of
from lockstep.tasks.batch import Batch
from lockstep.tasks.labels import Survey, label_counts, surveyed_rows

log = logging.getLogger(__name__)

FEW_ROWS = 40  # per label, on average. A prototype reads no more than that either.
SMALL_SET = 500  # rows in all, whose few steps do not train a random head
MANY_LABELS = 10  # from which on a plain encoder gets prototypes too, and not only one trained for sentence vectors


class FewExamples(Feature):
    """It acts on the tasks whose kind has the option `prototypes`, and notes its choice in their `decided`."""

    def prepare(self, data: MultiTaskDataModule) -> None:
        for task in (data.tasks[name] for name in data.settings.tasks):
            if not hasattr(task.options, "prototypes"):
                continue
            _check_descriptions(task)
            if task.decided.prototypes is None:
                task.decided.prototypes = _wants_prototypes(task, data)
            if task.options.descriptions and not task.decided.prototypes:
                raise task.error("options.descriptions", "only prototypes read them. Set options.prototypes=true.")
            if task.decided.prototypes and data.decide(task, "name_rows", True):
                data.splits["train"][task.name] = _with_label_rows(data.splits["train"][task.name])

    def start(self, module: MultiTaskModule) -> None:
        for name, feed in module.data.splits["train"].items():
            head, task = module.network.head(name), feed.task
            if not isinstance(head, PrototypeHead) or name in module.data.frozen:
                continue
            rows, texts = _first_rows(feed), _label_rows(task)
            if not _is_taught(task, module.data):  # a teacher speaks for every label
                head.held = np.array([bool(text) and not own for own, text in zip(rows, texts, strict=True)])
                head.held &= [label not in task.survey.inherited for label in task.labels]
            if not head.empty_rows.any():
                continue
            head.start_from(_prototypes(module, task, [own + more for own, more in zip(rows, texts, strict=True)]))
            log.info(f"{name} starts from its labels' mean vectors and names (tasks.{name}.options.prototypes).")
            can_use_folds = not getattr(module.settings, "folds", True)
            if isinstance(task.spec.val, float) and can_use_folds and _has_few_rows(task):
                log.info(
                    "With so few rows, each one counts. With folds=5 the model trains on all, and is still scored."
                )


def label_texts(task: Task) -> list[list[str]]:
    """For each label, its name in words unless that says nothing, and any description.

    A name says nothing if it has no word, as in "3" or "B", or differs from another only in digits, as "LABEL_3" does.
    """
    names = [re.sub(r"(?<=[a-z])(?=[A-Z])|[\s_./:-]+", " ", label).strip() for label in task.labels]
    letters = ["".join(filter(str.isalpha, name)).casefold() for name in names]
    counts, described = Counter(letters), _descriptions(task)
    texts: list[list[str]] = []
    for label, name, own in zip(task.labels, names, letters, strict=True):
        is_a_word = len(own) > 1 or not own.isascii()
        texts.append([name] if is_a_word and counts[own] == 1 else [])
        if label in described:
            texts[-1].append(described[label])
    return texts


def _label_rows(task: Task) -> list[list[Doc]]:
    """Of many columns, the longest holds the text, and the others are empty."""
    order, meta = task.survey.shortest_first or [0], Meta(f"tasks.{task.name}.labels", labelled=True)

    def row(text: str, label: str) -> Doc:
        return Doc(tuple(text if at == order[-1] else "" for at in sorted(order)), labels=[label], meta=meta)

    return [[row(text, label) for text in texts] for label, texts in zip(task.labels, label_texts(task), strict=True)]


def _with_label_rows(feed: TaskFeed) -> TaskFeed:
    """Names and descriptions train too. Not so for a label with no other rows, which would shrink to its name."""
    task = feed.task
    rows = [row for own, count in zip(_label_rows(task), label_counts(task), strict=True) if count for row in own]
    if not rows:
        return feed
    log.info(f"{task.name} also trains on {len(rows):,} rows that are its labels' names and descriptions.")
    survey = Survey(f"tasks.{task.name}.labels", rows=len(rows))
    return feed.with_rows(CachedFeed(task, feed.docs, survey, InMemory(examples_of(task, rows))))


def _is_taught(task: Task, data: MultiTaskDataModule) -> bool:
    return bool(getattr(task.spec, "teacher", None) or getattr(data.settings, "teacher", None))


def _descriptions(task: Task) -> dict[str, Any]:
    """YAML reads some names as numbers or truth values."""
    labels, given = task.labels, {str(key): text for key, text in (task.options.descriptions or {}).items()}
    return {labels.name(key) if key in labels.ids else key: text for key, text in given.items()}


def _check_descriptions(task: Task) -> None:
    for label, text in _descriptions(task).items():
        if label not in task.labels.ids:
            hint = f"{suggest(label, task.labels)} List a label that has no rows in tasks.{task.name}.labels."
            raise task.error("options.descriptions", f"{label[:80]!r} is no label. {hint.strip()}")
        if not (isinstance(text, str) and text.strip()):
            raise task.error("options.descriptions", f"{label[:80]!r} has {text!r:.60}, which is no text.")


def _wants_prototypes(task: Task, data: MultiTaskDataModule) -> bool:
    wanted, spec = task.options.prototypes, task.spec
    if spec.head or task.reader(spec).input_count == 2:
        if wanted or task.options.descriptions:
            key = "options.prototypes" if wanted else "options.descriptions"
            raise task.error(key, "it does not work on pairs of texts, or with a `head` of your own.")
        return False
    earlier = read_manifest(data.init_from)["tasks"].get(task.name) if data.init_from else None
    if earlier and earlier["spec"]["kind"] == spec.kind:
        had = bool(earlier["decided"]["prototypes"])
        if getattr(data.settings, "keep_tasks", False) and wanted not in (None, had):
            raise task.error("options.prototypes", f"under keep_tasks it stays {str(had).lower()}, as in init_from.")
        return had if wanted is None else wanted
    if wanted is not None:
        return wanted
    return bool(task.options.descriptions) or _gains_by_prototypes(task, data.pretrained.config)


def _gains_by_prototypes(task: Task, config: Any) -> bool:
    """The default. It never takes away an export, or the head of an encoder that is a classifier already."""
    is_a_classifier = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    if task.spec.kind != "classification" or task.spec.streaming or is_a_classifier:
        return False
    if gives_sentence_vectors(config):
        has_few = _has_few_rows(task) or task.survey.rows <= SMALL_SET
    else:
        has_few = _has_few_rows(task) and len(task.labels) >= MANY_LABELS
    has_only_a_name = any(texts and not rows for texts, rows in zip(label_texts(task), label_counts(task), strict=True))
    if (has_few or has_only_a_name) and not has_export(config):
        log.info(
            f"{task.name} has few rows for its labels, and tasks.{task.name}.options.prototypes=true may score far "
            f"higher. With the {config.model_type} family, such a model exports only to ONNX."
        )
        return False
    return has_few or has_only_a_name


def _has_few_rows(task: Task) -> bool:
    return task.survey.rows <= FEW_ROWS * len(task.labels)


def _first_rows(feed: TaskFeed) -> list[list[Doc]]:
    """Up to `FEW_ROWS` training rows of each label."""
    task = feed.task
    rows: list[list[Doc]] = [[] for _ in task.labels]
    for doc in islice(feed.docs, surveyed_rows(task.spec, task.survey)):
        own = rows[task.labels.id(doc.label_names()[0], doc)]
        if doc.meta.weight and len(own) < FEW_ROWS:
            own.append(doc)
    return rows


def _prototypes(module: MultiTaskModule, task: Task, rows: list[list[Doc]]) -> Tensor:
    """[labels, hidden size]: the direction of each label's `rows`, or zeros if it has none.

    One rank computes a label, in a batch of its own, so the bits are the same on any layout.
    """
    network, ranks, budget = module.network, module.ranks, module.settings.data.max_tokens
    unit_length = network.head(task.name).model.unit_length
    sums = torch.zeros(len(rows), network.encoder.pretrained.config.hidden_size, dtype=torch.float64)
    network.eval()
    for label in range(ranks.rank, len(rows), ranks.world_size):
        if rows[label]:
            batches = [(task.name, Batch(task.encode(rows[label])))]
            (output,) = run_heads(network, batches, module.trainer.precision, budget, with_vectors=[task.name])
            sums[label] = unit_length(output.vectors).sum(0)
    network.train()
    return torch.nn.functional.normalize(ranks.all_reduce_sum(sums))
