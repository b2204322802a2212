"""Which rows of a source belong together, and so must stay on one side of any split."""

from array import array
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import regex
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lockstep.data.code_hash import code_of
from lockstep.data.doc_set import DocSet, as_one_text
from lockstep.doc import Doc
from lockstep.readers.cells import as_label
from lockstep.seeds import seed_for
from lockstep.tasks.base import Task
from lockstep.tasks.labels import folded

TaskDocs = tuple[Task, DocSet]  # a task, and all the documents of its `train` or of another set
SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)  # an odd factor, which undoes the bias of taking a minimum
LONG_CELL = 40  # bytes. Two rows seldom share so long a text by chance.
PUNCTUATION = regex.compile(r"[\p{Punctuation}\p{Format}`]+")


@dataclass(frozen=True)
class Groups:
    """The rows of one source in groups, which are numbered from 0.

    Attributes:
        of_row: Each row's group. Rows without a label have one too.
        labelled: The numbers of the rows that have a label.
        sizes: For each group, how many of its rows have a label.
        order: All groups, shuffled by their content and the seed. More rows in the source leave the others in order.
        strata: Each distinct pair of a group and a stratum that it has a row of, as two rows. Strata are numbered
            from the one with the fewest groups.
    """

    of_row: np.ndarray
    labelled: np.ndarray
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


@runtime_checkable
class HasGroups(Protocol):
    """A kind whose rows belong together for a reason of its own, which an attribute `grouped_by` may name."""

    def group_keys(self, doc: Doc) -> list[Sequence[str]]:
        """Rows with a key in common stay on one side of a split. The document may have no label.

        A key is a sequence of texts, whose case, spacing, punctuation and order do not count.
        """


@runtime_checkable
class HasStrata(Protocol):
    """A kind whose rows fall into other classes than their labels."""

    def strata(self, doc: Doc) -> Iterable[str]:
        """The classes that a labelled document counts in. A split gives each side its share of every one."""


def grouped_by(task: Task) -> str:
    """What the rows of a group share, for messages."""
    return getattr(task, "grouped_by", "text")


def strata_of(task: Task) -> Callable[[Doc], Iterable[str]]:
    return task.strata if isinstance(task, HasStrata) else Doc.label_names


def kind_key(task: Task) -> tuple[Any, ...]:
    """For the keys of the cache: what decides a task's groups and strata, besides the documents."""
    return type(task).__qualname__, code_of(type(task)), task.decided.options, task.survey.categories


def bare(text: str) -> str:
    """What is left of a text if case, spacing and punctuation do not count. One of only punctuation keeps that."""
    text = folded(text)
    return PUNCTUATION.sub("", text) or text


def long_cells(cells: Sequence[str]) -> dict[int, str]:
    """By column, those that are long enough to tell their row from others."""
    return {column: cell for column, cell in enumerate(cells) if len(cell.encode()) >= LONG_CELL}


def keys_of_texts(texts: Sequence[str], categories: Container[int] = ()) -> list[Sequence[str]]:
    """The usual `group_keys`. Rows of many columns also belong together if their long cells outside `categories` agree.

    Such a row has all its long cells as a further key, by which a model whose data had other `categories` knows it.
    """
    if len(texts) <= 2:
        return [texts]
    long, whole_row = long_cells(texts), ["\0".join(texts)]
    telling = [cell for column, cell in long.items() if column not in categories]
    return [telling, whole_row, list(long.values())] if 0 < len(telling) < len(long) else [telling, whole_row]


def text_keys_of(task: Task) -> Callable[[Doc], list[str]]:
    """Gives a document's group keys, with their texts `bare` and in order."""
    categories = task.survey.categories
    group_keys = task.group_keys if isinstance(task, HasGroups) else lambda doc: keys_of_texts(doc.texts, categories)

    def text_keys(doc: Doc) -> list[str]:
        keys = (sorted(map(bare, key)) for key in group_keys(doc))
        return ["\0".join(texts) for texts in keys if any(texts)]

    return text_keys


def split_by_keys(task: Task, doc: Doc) -> list[str]:
    """The document's values in the task's `split_by` column. An empty cell joins no rows."""
    if task.spec.split_by is None:
        return []
    cell = doc.meta.columns.get(str(task.spec.split_by))
    values = (as_label(as_one_text(each)) for each in (cell if isinstance(cell, list) else [cell]))
    return [f"\0{task.spec.split_by}\0{folded(value)}" for value in values if value]


def find_groups(readings: Sequence[TaskDocs], seed: int, by_text: bool = True) -> Groups:
    """Join the rows that share a key for any of the tasks, directly or through other rows.

    Without `by_text`, texts join only the rows that have no value in `split_by`.
    """
    keyed_rows, keys, labelled_rows, strata = (array("q") for _ in range(4))
    has_value = bytearray()  # for each row, whether it has one in `split_by`
    for task, docs in sorted(readings, key=lambda reading: reading[0].spec.split_by is None):
        text_keys, strata_in = text_keys_of(task), strata_of(task)
        for number, doc in enumerate(docs.with_unlabelled()):
            if number == len(has_value):
                has_value.append(False)
            if own := split_by_keys(task, doc):
                has_value[number] = True
            for key in own + text_keys(doc) if by_text or not has_value[number] else own:
                keyed_rows.append(number)
                keys.append(seed_for(seed, key))
            if doc.meta.labelled:
                for stratum in {*strata_in(doc)} or {""}:
                    labelled_rows.append(number)
                    strata.append(seed_for(seed, str(task.spec.label), stratum))

    of_row = _components(len(has_value), np.asarray(keyed_rows), np.asarray(keys))
    labelled = np.unique(labelled_rows)
    sizes = np.bincount(of_row[labelled], minlength=of_row.max() + 1)
    lowest_keys = np.full(len(sizes), np.iinfo(np.int64).max)
    np.minimum.at(lowest_keys, of_row[np.asarray(keyed_rows)], keys)
    order = np.argsort(lowest_keys.astype(np.uint64) * SCRAMBLE, kind="stable")
    return Groups(of_row, labelled, sizes, order, _by_rarity(of_row[np.asarray(labelled_rows)], np.asarray(strata)))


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
