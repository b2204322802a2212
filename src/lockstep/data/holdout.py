"""Choose the rows that a `val` share holds out: whole groups, and the same share of each stratum."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lockstep.data.cache import Cache
from lockstep.data.groups import Groups, TaskDocs, find_groups, grouped_by, split_by_keys, text_keys_of
from lockstep.errors import InputError
from lockstep.row_mask import RowMask
from lockstep.seeds import seed_for
from lockstep.storage.manifest import read_manifest
from lockstep.tasks.base import Task
from lockstep.tasks.labels import Survey

log = logging.getLogger(__name__)

ENOUGH_GROUPS = 5  # a stratum with that many has one in validation, however small the share
MOST_GROUPED_ROWS = 2_000_000  # of a stream; grouping takes memory for each row


class Earlier(NamedTuple):
    """What the model that a run starts from did with a source's first rows."""

    rows: int
    held_out: RowMask


def choose_holdout(
    readings: Sequence[TaskDocs], share: float, seed: int, earlier: Sequence[Earlier]
) -> tuple[str, list[str]]:
    """The rows that all tasks of `readings` hold out, as `RowMask.text`, and warnings about them.

    An `earlier` model's validation rows are reused, and its training rows stay in training.
    """
    task, _ = readings[0]
    count = task.survey.all_rows
    known, trained = np.zeros(count, bool), np.zeros(count, bool)
    for each in earlier:
        known[: each.rows] = True
        trained[: each.rows] |= ~each.held_out.mask(each.rows)
    if task.spec.streaming and count > MOST_GROUPED_ROWS:
        return RowMask.of(np.where(known, ~trained, hashes_of(readings[0], seed) < share)).text, []

    groups, warnings = groups_to_split(readings, seed)
    new = ~groups.having(known)
    held = (~new & ~groups.having(trained)) | _pick(groups, new & (groups.sizes > 0), share)
    held_rows, all_rows = groups.sizes[held].sum(), groups.sizes.sum()

    together = what_joins_rows(task)
    if not held_rows:
        problem = f"all {all_rows:,} rows have {together}, or are linked by rows that do, so none can be held out"
        if all_rows == 1:
            problem = "a share cannot be held out of a single row"
        if earlier:
            problem = f"the model of init_from has trained on every row, or on one with {together}"
        raise task.error("val", f"{problem}. Give `val` a file of its own, or set it to null.")
    if not earlier and groups.sizes.max() > max(1, share * all_rows):
        warnings.append(
            f"{groups.sizes.max():,} of {all_rows:,} rows have {together}, and stay on one side. "
            f"Validation gets {held_rows:,} rows."
        )
    return RowMask.of(held[groups.of_row]).text, warnings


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
    """Each of the groups `members`, in turn, that brings the number of rows nearer to `quota`."""
    taken = []
    for group, size in zip(members.tolist(), sizes[members].tolist(), strict=True):
        if size <= 2 * quota:
            taken.append(group)
            quota -= size
    if at_least_one and len(members) and not taken:
        return [members[sizes[members].argmin()]]
    return taken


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
        elif any(task.spec.kind == spec["kind"] and task.spec.label == spec.get("label") for task, _ in readings):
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
