"""What the model of `init_from` has trained on, so that a new run does not validate on it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.data.cache import Cache
from lockstep.data.groups import TaskDocs
from lockstep.data.holdout import Earlier
from lockstep.errors import InputError
from lockstep.row_mask import RowMask
from lockstep.storage.manifest import read_manifest
from lockstep.tasks.survey import Survey

log = logging.getLogger(__name__)


def earlier_holdouts(model: Path, readings: Sequence[TaskDocs], cache: Cache) -> Iterator[Earlier]:
    """One for each task of the saved `model` that read the source of `readings`, or the rows that it begins with."""
    for name, saved in read_manifest(model)["tasks"].items():
        spec, survey = saved["spec"], Survey(**saved["survey"])
        count = survey.all_rows
        if not any(_begins_with(survey, reading, cache) for reading in readings):
            if any(task.name == name and task.spec.train == spec["train"] for task, _ in readings):
                log.warning(
                    f"{name}: its file has changed since init_from was trained, so validation may have rows that "
                    "that model has seen. Add new rows only at the end, or give `val` a file of its own."
                )
        elif held_out := saved["decided"]["held_out"]:
            yield Earlier(count, RowMask(held_out))
        elif any(_learnt_its_labels(spec, reading) for reading in readings):
            yield Earlier(count, RowMask.of(np.zeros(count, bool)))
        else:
            log.warning(f"the task {name} of init_from has trained on the texts that {readings[0][0].name} holds out.")


def _begins_with(earlier: Survey, reading: TaskDocs, cache: Cache) -> bool:
    task, docs = reading
    count, own_count = earlier.all_rows, task.survey.all_rows
    if count == own_count and docs.has_content(earlier.fingerprint):
        return True
    if earlier.texts and count <= own_count:
        with suppress(InputError):  # none of those rows has a label for this task
            return cache.survey(docs, type(task), count).texts == earlier.texts
    return False


def _learnt_its_labels(earlier: dict[str, Any], reading: TaskDocs) -> bool:
    spec = reading[0].spec
    return (earlier["kind"], earlier.get("label")) == (spec.kind, spec.label)
