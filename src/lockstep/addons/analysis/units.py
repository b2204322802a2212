"""What an interval leaves out in turn: the groups that a holdout would keep together, whose rows fail together."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from lockstep.addons.analysis.statistics import LEFT_OUT
from lockstep.addons.analysis.usable_docs import text_key
from lockstep.data.doc_set import DocSet
from lockstep.data.feeds import TaskFeed
from lockstep.data.groups import TaskDocs
from lockstep.data.holdout import groups_of_docs, groups_of_rows
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.readers.columns import Column
from lockstep.seeds import generator_for
from lockstep.tasks.base import Task

MAX_UNITS = 400  # more groups are dealt at random into that many units, which estimates the same variance
LARGE_SET, UNITS_OF_LARGE_SET = 50_000, 50  # its interval is narrow, and each of its scores is slow


def effective_number(sizes: np.ndarray) -> float:
    """How many equal parts would give a mean as steady as that of parts with these `sizes` (Kish, 1965)."""
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


@dataclass(frozen=True)
class Units:
    """A set's rows in units, which are numbered from 0. A unit has whole groups.

    Attributes:
        of_row: Each row's unit, or `LEFT_OUT`.
        rows: For each unit, how many rows it has.
        texts: For each unit, how many of those are no copy of another.
        squared_copies: For each unit, the sum over its texts of the square of each one's number of rows.
        groups: The effective number of groups.
    """

    of_row: np.ndarray
    rows: np.ndarray
    texts: np.ndarray
    squared_copies: np.ndarray
    groups: float

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def are_grouped(self) -> bool:
        """Whether any group has several rows."""
        return bool(self.groups < self.rows.sum())

    def independent(self, cases: float) -> float:
        """How many of `cases` among the rows are independent, if all rows of a group fail together."""
        return max(1.0, min(self.groups, float(cases * self.rows.sum() / self.squared_copies.sum())))


@dataclass(frozen=True)
class Grouping:
    """For each row of a set, a number that it shares with its group, and one that it shares with its copies."""

    groups: np.ndarray
    texts: np.ndarray

    @classmethod
    def of(cls, feed: TaskFeed, tasks: Iterable[Task] = ()) -> "Grouping":
        """Tasks on one file share their holdout, so the `split_by` of one of `tasks` may be the feed's too."""
        groups, docs = _groups(feed, tasks), feed.docs
        texts, grouped = -1 - np.arange(len(groups)), np.bincount(groups)[groups] > 1  # a row on its own is no copy
        read: Iterable[Doc] = map(docs.__getitem__, np.flatnonzero(grouped).tolist())
        if docs.table is None:  # a stream cannot look up a row
            read = compress((doc for doc in docs.with_unlabelled() if doc.meta.labelled), grouped.data)
        texts[grouped] = np.fromiter((text_key(docs, doc) for doc in read), int)
        return cls(groups, texts)

    def units(self, counted: np.ndarray | None = None, merged: bool = True) -> Units:
        """Of all rows, or of those that are true in `counted`. Unless they are `merged`, each is one group."""
        counted = np.ones(len(self.groups), bool) if counted is None else counted
        _, groups, sizes = np.unique(self.groups[counted], return_inverse=True, return_counts=True)
        most = UNITS_OF_LARGE_SET if len(groups) > LARGE_SET else MAX_UNITS
        units = generator_for("units").permutation(len(sizes))[groups] % most if merged else groups
        _, texts = np.unique(self.texts[counted], return_inverse=True)
        pairs, copies = np.unique(units * len(texts) + texts, return_counts=True)
        owners, of_row = pairs // len(texts), np.full(len(counted), LEFT_OUT)
        of_row[counted] = units
        by_unit = np.bincount(units), np.bincount(owners), np.bincount(owners, np.square(copies))
        return Units(of_row, *by_unit, effective_number(sizes))


def _groups(feed: TaskFeed, tasks: Iterable[Task]) -> np.ndarray:
    for spec in (each.spec for each in (feed.task, *tasks)):
        if spec.split_by is not None and spec.train == feed.task.spec.train:
            if spec.split_by == feed.task.spec.split_by and _keeps(feed.docs, spec.split_by):
                break
            with suppress(InputError):  # a test file need not have the column
                return groups_of_docs(*_split_by(spec.split_by, feed))
    return groups_of_rows(feed)


def _keeps(docs: DocSet, column: int | str) -> bool:
    return any(kept.name == column for kept in docs.reader.kept)


def _split_by(column: int | str, feed: TaskFeed) -> TaskDocs:
    """The feed's task with that `split_by`, and its documents, which are read again if they lack the column."""
    task, docs, reader = copy.copy(feed.task), feed.docs, feed.docs.reader
    task.spec = task.spec.model_copy(update={"split_by": column})
    if not _keeps(docs, column):
        reader = replace(reader, kept=(*reader.kept, Column("split_by", column, is_incidental=True)))
        docs = replace(docs, reader=reader, table=None)
    return task, docs
