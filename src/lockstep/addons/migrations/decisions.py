"""Those `Decisions` of a resumed run that release 3 did not record, and that follow from the run's data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lockstep.data.doc_set import DocSet
from lockstep.data.feeds import TaskFeed
from lockstep.datamodule import MultiTaskDataModule
from lockstep.doc import Doc
from lockstep.row_mask import RowMask
from lockstep.scoring import task_of
from lockstep.seeds import seed_for
from lockstep.tasks.base import Task
from lockstep.tasks.labels import folded


def name_rows(task: Task, data: MultiTaskDataModule) -> bool:
    return _took_further_rows(task, data) and not getattr(data.settings, "teacher", None)


def filled_in(task: Task, data: MultiTaskDataModule) -> bool:
    return not _is_taught(task, data)


def rehearsed(task: Task, data: MultiTaskDataModule, earlier: Sequence[TaskFeed | None]) -> list[dict[str, Any]]:
    """Only the task's own texts were left out, and old rows counted as having none of the new labels."""
    if not _took_further_rows(task, data):
        return []
    sets = [feed.docs for feeds in data.splits.values() for name, feed in feeds.items() if task_of(name) == task.name]
    known, choices = {_text_key(docs, doc) for docs in sets for doc in docs}, list[dict[str, Any]]()
    for feed in earlier:
        if feed is None:
            choices.append({})
            continue
        docs, labels = data.preparer.cache.with_table(feed.docs), feed.task.labels
        assert docs.table is not None
        usable, taken = np.zeros(len(docs.table), bool), set()
        for row, doc in zip(docs.rows, docs, strict=True):
            key = _text_key(docs, doc)
            if key not in known and all(labels.name(name) in task.labels.ids for name in doc.label_names()):
                usable[row] = True
                taken.add(key)
        known |= taken
        choices.append({"file": docs.fingerprint, "rows": RowMask.of(usable).text, "unmarked": []} if taken else {})
    return choices


def _took_further_rows(task: Task, data: MultiTaskDataModule) -> bool:
    is_joined = len(data.groups.get(task.name, ())) != 1 and task.name not in data.frozen
    return not (is_joined or data.splits["train"][task.name].parts[0].is_stream or _is_taught(task, data))


def _is_taught(task: Task, data: MultiTaskDataModule) -> bool:
    feed = data.splits["train"][task.name].parts[0]
    return not feed.is_stream and feed.file[0].soft_targets is not None


def _text_key(docs: DocSet, doc: Doc) -> int:
    inputs = docs.reader.inputs(doc)
    return seed_for(*(folded(" ".join(each) if isinstance(each, list) else str(each)) for each in inputs))
