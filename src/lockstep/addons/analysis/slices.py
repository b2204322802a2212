"""The values of the columns that a task's `slices` name."""

from collections.abc import Mapping
from functools import partial

from lockstep.addons.analysis.settings import SliceKeys
from lockstep.data.cache import Cache
from lockstep.data.doc_set import DocSet, as_one_text
from lockstep.data.loading import Feeds
from lockstep.data.prepare import about
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.readers.cells import as_label
from lockstep.tasks.base import Task

MAX_SLICES = 1000  # different values in one column
EMPTY_SLICE = "(empty)"


def slice_columns(task: Task) -> tuple[int | str, ...]:
    return SliceKeys.of(task.spec).slice_columns


def slice_of(doc: Doc, column: int | str) -> str:
    """The document's value in one of its task's `slices`."""
    return as_label(as_one_text(doc.meta.columns[str(column)])) or EMPTY_SLICE


def check_slices(splits: Mapping[str, Feeds], cache: Cache) -> None:
    """Refuse a validation or test set that has too many different values in one of its task's `slices`."""
    for split in ("val", "test"):
        for feed in splits.get(split, {}).values():
            if columns := slice_columns(feed.task):
                with about(f"tasks.{feed.task.name}.{split}"):
                    cache.plain(("slices", feed.docs.key), partial(_check_values, feed.docs, columns))


def _check_values(docs: DocSet, columns: tuple[int | str, ...]) -> None:
    found: list[set[str]] = [set() for _ in columns]
    for doc in docs:
        for column, values in zip(columns, found, strict=True):
            values.add(slice_of(doc, column))
            if len(values) > MAX_SLICES:
                raise InputError(
                    f"{doc.meta.where}: the column {column!r} of `slices` has more than {MAX_SLICES:,} different "
                    "values, which is the limit. Slice by a column with a few values, such as a channel."
                )
