"""The input of a prediction. It is read as a stream, so it may be of any size and leaves nothing in the cache."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lockstep.data.feeds import StreamFeed
from lockstep.data.prepare import source_for
from lockstep.data.selection import Selection
from lockstep.readers.rows import Field, Shape
from lockstep.tasks.base import Task
from lockstep.tasks.spec import LOOKUPS

log = logging.getLogger(__name__)

FORMAT_KEYS = ("format", "delimiter", "quoting", "header", "encoding")  # they describe one type of file


def unlabelled_rows(
    task: Task,
    location: Any,
    root: Path,
    typed: Collection[str] = (),
    keep: Sequence[str | int] = (),
    keep_blank_rows: bool = False,
) -> Selection:
    """The rows at `location`, below `root`. Each holds the task's inputs, then the kept cells, then None.

    Args:
        task: Its `text` and `group` name the columns. Its `FORMAT_KEYS` apply to a file of its training file's type.
        location: Anything that a task's `train` may be.
        root: The folder at which a relative path starts.
        typed: Those of `FORMAT_KEYS` that were given for this input, and so apply in any case.
        keep: Further columns to read.
        keep_blank_rows: Whether a row with nothing in it counts, as it must where each row gets a result.
    """
    alike = isinstance(task.spec.train, str) and Path(task.spec.train).suffix == Path(str(location)).suffix
    spec = task.spec.model_copy(update={key: None for key in FORMAT_KEYS if not alike and key not in typed})
    if spec.encoding and "encoding" not in typed:
        log.warning(
            f"reading the input as {spec.encoding}, as in training. To change that, set tasks.{task.name}.encoding."
        )
    fields = (*task.input_fields(spec), *(Field("keep", Shape.CELL, column) for column in keep))
    spec = spec.model_copy(update=dict.fromkeys(LOOKUPS))  # the input holds texts, and not their ids
    source = source_for(spec, location, root)
    options = replace(source.options, keep_blank_rows=keep_blank_rows)
    return Selection(replace(source, options=options), fields, unlabelled=True)


def unlabelled_feed(task: Task, location: Any, root: Path) -> StreamFeed:
    """The checked rows that `unlabelled_rows` finds, for a loader."""
    rows = unlabelled_rows(task, location, root, keep_blank_rows=True)
    return StreamFeed(task, rows, rows.survey(type(task)))
