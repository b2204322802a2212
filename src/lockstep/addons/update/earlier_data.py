"""The data of an earlier model's task: where it is now, and which of its rows an update can use."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice, repeat
from pathlib import Path
from typing import Any

import numpy as np

from lockstep import registry
from lockstep.addons.analysis.usable_docs import feed_of, text_key, usable_docs
from lockstep.addons.saved_runs.recorded import SOURCES, each_text
from lockstep.addons.update.unmarked import labels_never_marked
from lockstep.data.cache import code_of
from lockstep.data.doc_set import DocSet, Spellings
from lockstep.data.feeds import TaskFeed
from lockstep.data.prepare import Preparer, Splits
from lockstep.data.seen import RowHashes, cached_hashes
from lockstep.datamodule import MultiTaskDataModule
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.readers.sources import files_at
from lockstep.row_mask import RowMask
from lockstep.schema import validated
from lockstep.scoring import task_of
from lockstep.storage.saved_model import task_from
from lockstep.tasks.base import Task
from lockstep.tasks.kinds import needed_task
from lockstep.tasks.labels import surveyed_rows
from lockstep.tasks.spec import TaskSpec

log = logging.getLogger(__name__)

# Task keys that a kept task loses.
OF_THE_EARLIER_RUN = ("prob", "joins", "teacher", "teacher_weight", "teacher_temperature", "unlabelled")


def with_absolute_paths(source: Any, root: Path) -> Any:
    return each_text(source, lambda text: str(root / text) if files_at(text, root) else text)


def restore_keys(task: Task, recorded: dict[str, Any], root: Path) -> None:
    """Give a saved task the keys that it was trained with. Its paths become absolute, as this run's root differs."""
    keys = {key: value for key, value in recorded["tasks"][task.name].items() if key not in OF_THE_EARLIER_RUN}
    if joined := needed_task(task):  # it has steps of its own now, but still needs that task's answers
        keys["joins"] = joined
    for split in keys.keys() & set(SOURCES):
        keys[split] = with_absolute_paths(keys[split], root)
    task.spec = validated(TaskSpec, keys, f"tasks.{task.name}.")


def found_sets(task: Task, preparer: Preparer, split: str) -> dict[str, TaskFeed] | None:
    """A saved task's sets of one split. If they are gone, or the training data has changed, it says so."""
    try:
        feeds = preparer.splits({task.name: task}, (split,))[split]
        if split == "train" and not feeds[task.name].docs.has_content(task.survey.fingerprint):
            raise InputError(f"{feeds[task.name].docs.source} has changed since that model was trained.")
    except InputError as error:
        reason = str(error).partition(". ")[0].rstrip(".")
        log.info(f"{task.name} is kept without its {split} set ({reason}).")
        return None
    return feeds


def previous_tasks(task: Task) -> Iterator[Task]:
    """The tasks whose labels `task` took over, from the latest update back to the first."""
    while task.survey.previous_task:
        record = task.survey.previous_task
        spec = record["spec"] | {"kind": task.spec.kind}  # only this kind's import has been checked
        task = task_from(task.name, record | {"spec": spec}, task.tokenizer)
        yield task


def add_previous_sets(task: Task, splits: Splits, preparer: Preparer) -> None:
    """Add their validation and test sets as "task/earlier", without the texts that `task` trains on."""
    train = splits["train"].get(task.name)
    trained_on = _text_keys(train.docs, surveyed_rows(task.spec, task.survey)) if train else set()
    for number, old in enumerate(previous_tasks(task), 1):
        suffix = "earlier" if number == 1 else f"earlier-{number}"
        for split in ("val", "test"):
            known = [_content(feed) for name, feed in splits[split].items() if task_of(name) == task.name]
            for name, feed in (found_sets(old, preparer, split) or {}).items():
                added = feed_of(usable_docs(feed, task, preparer.cache, trained_on), task, preparer.cache)
                if added and _content(feed) not in known:
                    added.unmarked_labels = labels_never_marked(task, old)
                    splits[split][f"{name}/{suffix}"] = added


def _content(feed: TaskFeed) -> tuple[Any, ...]:
    return feed.docs.fingerprint, feed.docs.is_share and feed.docs.selected


def _text_keys(docs: DocSet, limit: int | None = None) -> set[int]:
    return {text_key(docs, doc) for doc in islice(docs, limit)}


def hashes_of(feeds: Iterable[TaskFeed], preparer: Preparer, is_training: bool = False) -> np.ndarray:
    """Those of all their texts, as the record of seen texts has them."""
    by_feed = [cached_hashes(feed.task, feed.docs, preparer.cache, is_training).hashes for feed in feeds]
    return np.concatenate([np.zeros(0, np.int64), *by_feed])


def rows_to_rehearse(feed: TaskFeed, task: Task, left_out: np.ndarray, preparer: Preparer) -> str | None:
    """The rows of a saved task's training `feed` that `task` can rehearse, as `RowMask.text`. None if none is left.

    It leaves out the texts that have one of the hashes `left_out`, and the rows with a label that `task` lacks. Of a
    stream that states its length, it takes only the start, as the rest is not read before training.
    """
    old, docs, left_out = feed.task, feed.docs, np.sort(left_out)
    limit = surveyed_rows(old.spec, old.survey) + old.survey.skipped if old.spec.rows else None

    def can_learn(doc: Doc) -> bool:
        return old is task or all(old.labels.name(name) in task.labels.ids for name in doc.label_names())

    def select() -> str | None:
        # Rows with no label stay selected, so that joined tasks get the same selection, and share a pass.
        verdicts = ((can_learn(doc), doc.meta.labelled) for doc in islice(docs.with_unlabelled(), limit))
        usable, labelled = np.fromiter(verdicts, np.dtype((bool, 2))).T
        usable[RowHashes.of(old, islice(docs.with_unlabelled(), limit)).rows_in(left_out)] = False
        selected = docs.selected.mask().copy() if docs.selected else np.ones(len(usable), bool)
        selected[np.flatnonzero(selected)] = usable
        return RowMask.of(selected).text if (usable & (labelled | (not docs.reader.labelled))).any() else None

    key = (docs.key, code_of(type(old)), old.labels, task.labels, limit, hashlib.sha256(left_out.tobytes()).hexdigest())
    return preparer.cache.plain(("rehearsed", *key), select)


def feed_of_rows(feed: TaskFeed, rows: str, task: Task, preparer: Preparer) -> TaskFeed:
    """Those `rows` of a saved task's `feed`, as `task` encodes them. A stream stays one."""
    old = feed.task
    spellings = Spellings(tuple(old.labels), old.labels.by_number)  # `task` may number its labels in another way
    docs = replace(feed.docs, selected=RowMask(rows), spellings=spellings)
    survey = preparer.cache.survey(docs, type(task))
    return feed if old is task and survey.rows == len(feed) else preparer.tokenised(task, docs, survey)


def add_previous_rows(
    task: Task, data: MultiTaskDataModule, scored: np.ndarray, preparer: Preparer
) -> list[str | None]:
    """Add their training rows, but for `scored` texts and those that `task` has. Returns each file's hash, or None.

    A resumed run takes the rows that it began with, which may be those of no file.
    """
    train, begun = data.splits["train"], data.begun and data.begun.decided(task.name, task.spec.kind)
    feeds = [(found_sets(old, preparer, "train") or {}).get(task.name) for old in previous_tasks(task)]
    choices = begun.get("rehearsed") if begun else None
    if begun and choices is None:
        choices = registry.migrate("run's rehearsed", task, data, feeds)
    task.decided.rehearsed, fingerprints = [], list[str | None]()
    choice: dict[str, Any]
    for feed, choice in zip(feeds, repeat({}) if choices is None else choices, strict=False):
        own = train[task.name]
        if feed and choices is None:
            known = hashes_of((part for part in own.parts if part.docs.reader.labelled), preparer, is_training=True)
            if rows := rows_to_rehearse(feed, task, np.concatenate([scored, known]), preparer):
                choice = {"file": feed.docs.fingerprint, "rows": rows, "unmarked": labels_never_marked(task, feed.task)}
        if feed and choice.get("file") == feed.docs.fingerprint:
            added = feed_of_rows(feed, choice["rows"], task, preparer)
            log.info(f"{task.name} also trains on {len(added):,} rows of {added.docs.source}, to keep its old labels.")
            added.unmarked_labels, train[task.name] = choice["unmarked"], own.with_rows(added)
        task.decided.rehearsed.append(choice)
        fingerprints.append(feed.docs.fingerprint if feed else None)
    return fingerprints
