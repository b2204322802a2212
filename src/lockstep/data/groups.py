"""Which rows of a source belong together, and so must stay on one side of any split."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lockstep.data.screening import as_one_text
from lockstep.data.selection import Selection
from lockstep.readers import read
from lockstep.readers.cells import as_label
from lockstep.readers.rows import Field, Row, Shape
from lockstep.seeds import seed_for
from lockstep.tasks.base import Task
from lockstep.tasks.survey import folded

Reading = tuple[Task, Selection]  # a task, and all the rows of its `train`

SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)  # an odd factor, which undoes the bias of taking a minimum


@dataclass(frozen=True)
class Groups:
    """The rows of one source in groups, which are numbered from 0.

    Attributes:
        of_row: Each row's group. Rows without a label have one too.
        sizes: For each group, how many of its rows have a label.
        order: All groups, shuffled by their content and the seed. More rows in the source leave the others in order.
        strata: Each distinct pair of a group and a stratum that it has a row of, as two rows. Strata are numbered
            from the one with the fewest groups.
    """

    of_row: np.ndarray
    sizes: np.ndarray
    order: np.ndarray
    strata: np.ndarray

    def having(self, rows: np.ndarray) -> np.ndarray:
        """For each group, whether it has one of the rows that are true in `rows`."""
        return np.bincount(self.of_row[rows], minlength=len(self.sizes)) > 0

    def rarest_strata(self) -> np.ndarray:
        """Each group's rarest stratum. A group with no labels has a number beyond them all."""
        rarest = np.full(len(self.sizes), self.strata.shape[1])
        np.minimum.at(rarest, *self.strata)
        return rarest


def text_keys(task: Task, row: Row) -> list[str]:
    """The row's `Task.group_keys`, in a form that case, spacing and the order of a key's texts do not change."""
    keys = (sorted(folded(as_one_text(value)) for value in key) for key in task.group_keys(row))
    return ["\0".join(texts) for texts in keys if any(texts)]


def split_by_keys(task: Task, rows: Selection) -> Iterator[list[str]]:
    """For each row, labelled or not, its values in the task's `split_by` column. An empty cell joins no rows."""
    if task.spec.split_by is None:
        yield from repeat([], task.survey.rows + task.survey.skipped)
        return
    for row in read(rows.source, (*rows.fields, Field("split_by", Shape.CELL, task.spec.split_by))):
        cell = row.values[-1]
        values = (as_label(as_one_text(each)) for each in (cell if isinstance(cell, list) else [cell]))
        yield [f"\0{task.spec.split_by}\0{folded(value)}" for value in values if value]


def find_groups(readings: Sequence[Reading], seed: int, by_text: bool = True) -> Groups:
    """Join the rows that share a key for any of the tasks, directly or through other rows.

    Args:
        readings: Tasks that read the same rows.
        seed: Decides the groups' order.
        by_text: If false, texts join only the rows that have no value in `split_by`.
    """
    count = readings[0][0].survey.rows + readings[0][0].survey.skipped
    keyed_rows, keys, labelled_rows, strata = (array("q") for _ in range(4))
    has_value = np.zeros(count, bool)
    for task, rows in sorted(readings, key=lambda reading: reading[0].spec.split_by is None):
        for number, (row, own) in enumerate(zip(rows.with_unlabelled(), split_by_keys(task, rows), strict=True)):
            if own:
                has_value[number] = True
            for key in own + text_keys(task, row) if by_text or not has_value[number] else own:
                keyed_rows.append(number)
                keys.append(seed_for(seed, key))
            if row.values[-1] is not None:
                for stratum in {*task.strata(row.values[-1])} or {""}:
                    labelled_rows.append(number)
                    strata.append(seed_for(seed, str(task.spec.label), stratum))

    of_row = _components(count, np.asarray(keyed_rows), np.asarray(keys))
    sizes = np.bincount(of_row[np.unique(labelled_rows)], minlength=of_row.max() + 1)
    lowest_keys = np.full(len(sizes), np.iinfo(np.int64).max)
    np.minimum.at(lowest_keys, of_row[np.asarray(keyed_rows)], keys)
    order = np.argsort(lowest_keys.astype(np.uint64) * SCRAMBLE, kind="stable")
    return Groups(of_row, sizes, order, _by_rarity(of_row[np.asarray(labelled_rows)], np.asarray(strata)))


def _components(count: int, rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each of `count` rows' group, given that `rows[i]` has `keys[i]`."""
    _, first, which = np.unique(keys, return_index=True, return_inverse=True)
    links = coo_array((np.ones(len(rows), bool), (rows, rows[first][which])), shape=(count, count))
    return connected_components(links, directed=False)[1].astype(np.int64)


def _by_rarity(groups: np.ndarray, strata: np.ndarray) -> np.ndarray:
    names, numbers = np.unique(strata, return_inverse=True)
    groups, numbers = np.divmod(np.unique(groups * len(names) + numbers), len(names))
    places = np.argsort(np.argsort(np.bincount(numbers), kind="stable"))
    return np.stack([groups, places[numbers]])


def shared_rows(task: Task, scored: Iterable[Row], trained: Iterable[Row]) -> list[int]:
    """The numbers of those of the `scored` rows that belong with one of the `trained` ones."""
    by_key = defaultdict(list)
    for number, row in enumerate(scored):
        for key in text_keys(task, row):
            by_key[seed_for(key)].append(number)
    shared: set[int] = set()
    for row in trained:
        for key in text_keys(task, row):
            shared.update(by_key.pop(seed_for(key), ()))
    return sorted(shared)
