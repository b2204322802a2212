"""The record of seen texts, for a model that was saved without one. It is rebuilt from the training files."""

import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from lockstep import registry
from lockstep.data.doc_set import DocSet, as_one_text
from lockstep.data.groups import TaskDocs
from lockstep.data.prepare import Preparer
from lockstep.data.seen import Seen, record_of_file
from lockstep.errors import InputError
from lockstep.storage.manifest import read_manifest
from lockstep.storage.saved_model import task_from
from lockstep.tasks.base import Task
from lockstep.tasks.labels import Survey

log = logging.getLogger(__name__)


def rebuilt_record(model: Path, tasks: Sequence[Task], preparer: Preparer) -> Seen:
    """A training file is looked for in its old place, and among those of `tasks`. It may have grown at its end."""
    seen, lost = Seen(), []
    for name, saved in read_manifest(model)["tasks"].items():
        survey, held_out = Survey(**saved["survey"]), saved["decided"]["held_out"]
        readings = _readings(model, name, saved, tasks, preparer)
        if found := next((each for each in readings if _begins_with(each[1], survey)), None):
            seen |= record_of_file(*found, survey.all_rows, held_out, preparer.cache)
        else:
            lost.append(name)
    if lost:
        log.warning(
            f"{model} has no record of the texts that it trained on, and the training data of {', '.join(lost)} has "
            "moved or changed. A score on any of those texts flatters the model."
        )
    return seen


def _readings(
    model: Path, name: str, saved: Mapping[str, Any], tasks: Sequence[Task], preparer: Preparer
) -> Iterator[TaskDocs]:
    """The training data of those tasks that are of the saved one's kind, and then as the saved task read it."""
    for task in tasks:
        if (task.spec.kind, task.spec.label) == (saved["spec"]["kind"], saved["spec"].get("label", task.spec.label)):
            with suppress(InputError):
                yield task, preparer.docs_at(task, task.spec.train, "train")
    if saved["spec"]["kind"].isidentifier() and "saved_runs" in registry.addons():  # a user's kind is not imported
        from lockstep.addons.saved_runs.recorded import recorded_settings

        with suppress(InputError):
            recorded, task = recorded_settings(model), task_from(name, saved, tasks[0].tokenizer)
            then = replace(preparer, root=Path(recorded["data"].get("root", preparer.root)))
            yield task, then.docs_at(task, recorded["tasks"][name]["train"], "train")


def _begins_with(docs: DocSet, earlier: Survey) -> bool:
    if docs.has_content(earlier.fingerprint):
        return True
    texts = hashlib.sha256()
    for doc in islice(docs.with_unlabelled(), earlier.all_rows if earlier.texts else 0):
        texts.update(f"{as_one_text(docs.reader.inputs(doc)[0])}\0".encode(errors="replace"))
    return texts.hexdigest()[:16] == earlier.texts
