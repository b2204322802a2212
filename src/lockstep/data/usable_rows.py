"""The rows of one task's set that another task, such as that of an earlier model, can read."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

from lockstep.data.feeds import CachedFeed, TaskFeed
from lockstep.data.prepare import Preparer
from lockstep.data.selection import Selection
from lockstep.readers.rows import Row
from lockstep.seeds import digest, seed_for
from lockstep.tasks.base import Task
from lockstep.tasks.survey import folded


def text_key(task: Task, row: Row) -> int:
    """Equal for rows whose inputs differ at most in case and spacing."""
    inputs = row.values[: len(task.input_fields(task.spec))]
    texts = [" ".join(value) if isinstance(value, list) else str(value) for value in inputs]
    return seed_for(*map(folded, texts))


@dataclass(frozen=True)
class UsableRows(Selection):
    """Those rows of one task's set that another task can read: with none but its labels, and with a new text."""

    owner: Any = None
    reader: Any = None
    known_texts: frozenset[int] = frozenset()
    left_out: frozenset[int] = frozenset()  # further rows, by their numbers in the owner's set

    @classmethod
    def of(cls, feed: TaskFeed, reader: Task, known_texts: frozenset[int] = frozenset()) -> "UsableRows":
        keys: dict[str, Any] = {field.name: getattr(feed.rows, field.name) for field in fields(feed.rows)}
        keys.update(streaming=False, owner=feed.task, reader=reader, known_texts=known_texts)
        return cls(**keys)

    def with_unlabelled(self) -> Iterator[Row]:
        labelled = (row for row in super().with_unlabelled() if row.values[-1] is not None)
        for number, row in enumerate(labelled):
            *inputs, label = row.values
            if number in self.left_out or text_key(self.owner, row) in self.known_texts:
                continue
            given = list(self.owner.labels_in(label)) if self.owner.labels else []
            names = list(map(self.owner.label_name, given))
            if not all(name in self.reader.label_ids for name in names):
                continue
            if names != given:  # the file holds the labels' numbers, which the reader counts in another way
                label = names[0] if isinstance(label, str) else names
            yield row._replace(values=(*inputs, label))

    @property
    def key(self) -> str:
        skipped = digest([sorted(self.known_texts), sorted(self.left_out)])
        return repr((super().key, self.owner.labels, self.reader.labels, skipped))


def feed_of(rows: UsableRows, task: Task, preparer: Preparer) -> CachedFeed | None:
    """`rows` as `task` encodes them, or None if there are none."""
    if next(iter(rows), None) is None:
        return None
    return CachedFeed(task, rows, preparer.cache.survey(rows, type(task)), preparer.cache.tokens(rows, task))
