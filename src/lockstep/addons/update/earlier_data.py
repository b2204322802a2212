"""The data of an earlier model's task: where it is now, and which of its rows an update can use."""

import logging
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from lockstep.addons.analysis.usable_docs import feed_of, text_key, usable_docs
from lockstep.addons.saved_runs.recorded import SOURCES, each_text
from lockstep.data.doc_set import DocSet
from lockstep.data.feeds import CachedFeed, TaskFeed
from lockstep.data.prepare import Preparer, Splits
from lockstep.errors import InputError
from lockstep.readers.sources import files_at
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


def restore_keys(task: Task, recorded: dict[str, Any], root: Path) -> None:
    """Give a saved task the keys that it was trained with. Its paths become absolute, as this run's root differs."""
    keys = {key: value for key, value in recorded["tasks"][task.name].items() if key not in OF_THE_EARLIER_RUN}
    if joined := needed_task(task):  # it has steps of its own now, but still needs that task's answers
        keys["joins"] = joined
    for split in keys.keys() & set(SOURCES):
        keys[split] = each_text(keys[split], lambda text: str(root / text) if files_at(text, root) else text)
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
                    splits[split][f"{name}/{suffix}"] = added


def _content(feed: TaskFeed) -> tuple[Any, ...]:
    return feed.docs.fingerprint, feed.docs.is_share and feed.docs.selected


def _text_keys(docs: DocSet, limit: int | None = None) -> set[int]:
    return {text_key(docs, doc) for doc in islice(docs, limit)}


def add_previous_rows(task: Task, splits: Splits, preparer: Preparer) -> list[str | None]:
    """Add their training rows, but for texts that `task` has already. Returns each file's fingerprint, or None."""
    own = splits["train"][task.name]
    assert isinstance(own, CachedFeed)
    sets = [feed for feeds in splits.values() for name, feed in feeds.items() if task_of(name) == task.name]
    known = set().union(*(_text_keys(feed.docs) for feed in sets))
    files, fingerprints = [own.file], list[str | None]()
    for old in previous_tasks(task):
        found = found_sets(old, preparer, "train")
        fingerprints.append(found[task.name].docs.fingerprint if found else None)
        added = found and feed_of(usable_docs(found[task.name], task, preparer.cache, known), task, preparer.cache)
        if added:
            log.info(f"{task.name} also trains on {len(added):,} rows of {added.docs.source}, to keep its old labels.")
            files.append(added.file)
            known |= _text_keys(added.docs)
    splits["train"][task.name] = own.with_examples(files)
    return fingerprints
