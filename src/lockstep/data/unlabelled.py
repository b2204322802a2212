"""The input of a prediction. It is read as a stream, so it may be of any size and leaves nothing in the cache."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lockstep.data.doc_set import DocSet
from lockstep.data.feeds import StreamFeed
from lockstep.data.surveying import take_survey
from lockstep.readers.columns import Column
from lockstep.tasks.base import Task

log = logging.getLogger(__name__)

FORMAT_KEYS = ("format", "delimiter", "quoting", "header", "encoding")  # they describe one type of file


def unlabelled_docs(
    task: Task,
    location: Any,
    root: Path,
    typed: Collection[str] = (),
    keep: Sequence[str | int] = (),
    keep_blank_rows: bool = False,
) -> DocSet:
    """The task's inputs at `location`, with the further columns `keep`. `keep_blank_rows` gives each row a result.

    The task's `FORMAT_KEYS` apply only to a file of its training file's type, unless they were `typed` for this input.
    """
    alike = isinstance(task.spec.train, str) and Path(task.spec.train).suffix == Path(str(location)).suffix
    spec = task.spec.model_copy(update={key: None for key in FORMAT_KEYS if not alike and key not in typed})
    if spec.encoding and "encoding" not in typed:
        log.warning(
            f"reading the input as {spec.encoding}, as in training. To change that, set tasks.{task.name}.encoding."
        )
    reader = replace(task.reader(spec).for_prediction(), kept=tuple(Column("keep", column) for column in keep))
    source = reader.locate(location, root)
    source = replace(source, options=replace(source.options, keep_blank_rows=keep_blank_rows))
    return DocSet(source, reader, source.fingerprint())


def stream_of(task: Task, docs: DocSet) -> StreamFeed:
    """`docs` for a loader, after they have been checked."""
    return StreamFeed(task, docs, take_survey(docs, type(task)))
