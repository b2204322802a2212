"""Choose the rows that a `val` share holds out: whole groups, and the same share of each stratum."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from lockstep.data.doc_set import DocSet
from lockstep.data.feeds import TaskFeed
from lockstep.data.groups import Groups, TaskDocs, find_groups, grouped_by, split_by_keys, text_keys_of
from lockstep.data.seen import RowHashes, Seen
from lockstep.row_mask import RowMask
from lockstep.seeds import seed_for
from lockstep.tasks.base import Task

ENOUGH_GROUPS = 5  # a stratum with that many has one in validation, however small the share
MOST_GROUPED_ROWS = 2_000_000  # of a stream; grouping takes memory for each row

_GROUPS: WeakKeyDictionary[TaskFeed, np.ndarray] = WeakKeyDictionary()


def choose_holdout(readings: Sequence[TaskDocs], share: float, seed: int, seen: Seen) -> tuple[str, list[str]]:
    """The rows that all tasks of `readings` hold out, as `RowMask.text`, and warnings about them.

    Rows that earlier models have `seen` stay on the side where those had them. The share is taken of the others.
    """
    task, _ = readings[0]
    trained, reused = earlier_sides(readings, seen)
    if task.spec.streaming and len(trained) > MOST_GROUPED_ROWS:
        return RowMask.of(~trained & (reused | (hashes_of(readings[0], seed) < share))).text, []

    groups, warnings = groups_to_split(readings, seed)
    free, reused = ~groups.having(trained), groups.having(reused)
    held = (free & reused) | _pick(groups, free & ~reused & (groups.sizes > 0), share)
    held_rows, all_rows = groups.sizes[held].sum(), groups.sizes.sum()

    together = what_joins_rows(task)
    if not held_rows:
        problem = f"all {all_rows:,} rows have {together}, or are linked by rows that do, so none can be held out"
        if all_rows == 1:
            problem = "a share cannot be held out of a single row"
        if trained.any():
            problem = f"a model that this run learns from has trained on every row, or on one with {together}"
        raise task.error("val", f"{problem}. Give `val` a file of its own, or set it to null.")
    if trained.any() and not 0.5 < held_rows / (share * all_rows) < 2:
        warnings.append(
            f"validation gets {held_rows:,} of {all_rows:,} rows, since a model that this run learns from has trained "
            f"on {trained.sum():,}. For another size, give `val` a file of its own."
        )
    elif not trained.any() and groups.sizes.max() > max(1, share * all_rows):
        warnings.append(
            f"{groups.sizes.max():,} of {all_rows:,} rows have {together}, and stay on one side. "
            f"Validation gets {held_rows:,} rows."
        )
    return RowMask.of(held[groups.of_row]).text, warnings


def earlier_sides(readings: Sequence[TaskDocs], seen: Seen) -> tuple[np.ndarray, np.ndarray]:
    """For each row, whether an earlier model has trained on it, and whether one has held it out.

    A file with no trained row is new data. It may be just the earlier validation rows, with better labels.
    """
    trained, held_out = np.zeros((2, readings[0][0].survey.all_rows), bool)
    for task, docs in readings if seen else ():
        own = RowHashes.of(task, docs.with_unlabelled())
        trained[own.rows_in(seen.trained)] = True
        held_out[own.rows_in(seen.held_out)] = True
    return trained, held_out & trained.any()


def groups_to_split(readings: Sequence[TaskDocs], seed: int) -> tuple[Groups, list[str]]:
    """The groups that stay on one side, and warnings about them."""
    groups = find_groups(readings, seed)
    if readings[0][0].spec.split_by is not None and groups.sizes.max() > groups.sizes.sum() / 2:
        by_column = find_groups(readings, seed, by_text=False)
        if by_column.sizes.max() < groups.sizes.max():
            return by_column, [
                "copies of texts link most values of `split_by`, so only those values are kept together."
            ]
    return groups, []


def groups_of_docs(task: Task, docs: DocSet) -> np.ndarray:
    """The group of each labelled document of a set that is scored."""
    groups, _ = groups_to_split([(task, docs)], seed=0)
    return groups.of_row[groups.labelled]


def groups_of_rows(feed: TaskFeed) -> np.ndarray:
    """As `groups_of_docs`. The choice of a model and the intervals both ask for them, and they are found once."""
    if feed not in _GROUPS:
        _GROUPS[feed] = groups_of_docs(feed.task, feed.docs)
    return _GROUPS[feed]


def what_joins_rows(task: Task) -> str:
    return f"the same {grouped_by(task)}" + ("" if task.spec.split_by is None else " or value in `split_by`")


def hashes_of(reading: TaskDocs, seed: int) -> np.ndarray:
    """A number from 0 to 1 for each row's first key. With very many rows, each stratum gets its share by chance."""
    task, docs = reading
    text_keys = text_keys_of(task)
    keys = (split_by_keys(task, doc) or text_keys(doc) for doc in docs.with_unlabelled())
    return np.fromiter((seed_for(seed, *each[:1]) / 2**63 for each in keys), float)


def _pick(groups: Groups, among: np.ndarray, share: float) -> np.ndarray:
    """For each group, whether it is held out. They come from those that are true in `among`, and one at least stays."""
    held, sizes = np.zeros(len(among), bool), groups.sizes
    if among.sum() < 2:
        return held
    rows_left = int(sizes[among].sum())
    wanted = max(1, round(share * rows_left))
    free = _candidates(groups, among, wanted)
    strata = groups.rarest_strata()
    ordered = groups.order[among[groups.order]]
    ordered = ordered[np.argsort(strata[ordered], kind="stable")]
    # From the rarest stratum on, so that the commonest makes up for the rounding in the others.
    for members in np.split(ordered, np.flatnonzero(np.diff(strata[ordered])) + 1):
        rows = int(sizes[members].sum())
        quota = rows * max(wanted / rows_left, share / 2)
        taken = _fill(members[free[members]], sizes, quota, at_least_one=len(members) >= ENOUGH_GROUPS)
        held[taken] = True
        wanted, rows_left = wanted - int(sizes[taken].sum()), rows_left - rows
    if not held.any():
        held[min(ordered[free[ordered]], key=lambda group: sizes[group])] = True
    return held


def _candidates(groups: Groups, among: np.ndarray, wanted: int) -> np.ndarray:
    """Those of `among` that may be held out, for a validation set of `wanted` rows."""
    places = np.argsort(groups.order)
    members, strata = groups.strata[:, among[groups.strata[0]]]
    last = np.full(strata.max() + 1, -1)
    np.maximum.at(last, strata, places[members])
    free = among.copy()
    free[groups.order[last[last >= 0]]] = False  # each stratum keeps a group in training
    if not free.any():
        free = among.copy()
        free[groups.order[last.max()]] = False
    small = free & (groups.sizes <= wanted / 2)  # a score should not rest on one group
    return small if groups.sizes[small].sum() >= 2 * wanted else free


def _fill(members: np.ndarray, sizes: np.ndarray, quota: float, at_least_one: bool) -> list[int]:
    """Each of the groups `members`, in turn, that fits into `quota`. Then one more, if that brings the rows nearer."""
    taken, passed_over = [], []
    for group, size in zip(members.tolist(), sizes[members].tolist(), strict=True):
        if size <= quota:
            taken.append(group)
            quota -= size
        elif size <= 2 * quota:
            passed_over.append(group)
    taken += [group for group in passed_over if sizes[group] <= 2 * quota][:1]
    if at_least_one and len(members) and not taken:
        return [members[sizes[members].argmin()]]
    return taken
