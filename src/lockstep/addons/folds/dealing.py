"""The rows of each fold of a cross-validation. As in a holdout, groups stay whole and strata are spread evenly."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lockstep.data.groups import Groups, TaskDocs
from lockstep.data.holdout import MOST_GROUPED_ROWS, Earlier, groups_to_split, hashes_of, what_joins_rows
from lockstep.errors import InputError
from lockstep.row_mask import RowMask
from lockstep.settings import Settings


class Fold(NamedTuple):
    number: int  # from 0
    of: int


def fold_of(settings: Settings) -> Fold | None:
    """The fold that `settings` hold out. Before one is chosen, the first stands for all."""
    if settings.fold is not None and settings.fold >= (settings.folds or 0):
        raise InputError(f"fold={settings.fold} counts from 0, so it needs folds={max(2, settings.fold + 1)} or more.")
    return Fold(settings.fold or 0, settings.folds) if settings.folds else None


def with_folds_as_shares(settings: Settings) -> Settings:
    """`settings`, where each task's `val` is a share of its training rows. Refuses what a fold cannot be made with."""
    assert settings.folds
    if settings.keep_tasks:
        raise InputError("folds: it cannot be combined with keep_tasks, whose earlier rows belong to no fold.")
    for name, spec in settings.tasks.items():
        if spec.rows:
            raise InputError(f"tasks.{name}.rows: it cannot be combined with folds. Remove the key.")
    return settings.changed(tasks={name: {"val": 1 / settings.folds} for name in settings.tasks})


def choose_fold(
    readings: Sequence[TaskDocs], fold: Fold, seed: int, earlier: Sequence[Earlier]
) -> tuple[str, list[str]]:
    """As `choose_holdout`, for the rows of one fold. The other folds are checked too."""
    task, _ = readings[0]
    if earlier:
        raise InputError("the model of init_from has trained on these rows, so `folds` cannot score it on them.")
    if task.spec.streaming and task.survey.all_rows > MOST_GROUPED_ROWS:
        return RowMask.of((hashes_of(readings[0], seed) * fold.of).astype(int) == fold.number).text, []

    groups, warnings = groups_to_split(readings, seed)
    of_group = _deal(groups, fold.of)
    of_row = of_group[groups.of_row]
    for task, docs in readings:
        labelled = np.fromiter((doc.meta.labelled for doc in docs.with_unlabelled()), bool)
        if (filled := len(np.unique(of_row[labelled]))) < fold.of:
            raise task.error(
                "train",
                f"its {labelled.sum():,} labelled rows fill only {filled} of {fold.of} folds. "
                f"Rows with {what_joins_rows(task)} stay in one fold. Set fewer `folds`.",
            )
    members, strata = groups.strata
    elsewhere = np.bincount(strata, of_group[members] != fold.number)
    if unlearnt := int((elsewhere == 0).sum()):
        warnings.append(
            f"fold {fold.number} holds all rows of {unlearnt:,} label(s), so its model has none to learn from."
        )
    return RowMask.of(of_row == fold.number).text, warnings


def _deal(groups: Groups, folds: int) -> np.ndarray:
    """Each group's fold. From the largest group on, each goes to the fold with the fewest rows of its stratum."""
    strata, sizes = groups.rarest_strata(), groups.sizes
    order = groups.order[np.lexsort((-sizes[groups.order], strata[groups.order]))]
    of_group, in_all = np.zeros(len(sizes), int), [0] * folds
    for members in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        in_stratum = [0] * folds
        for group, size in zip(members.tolist(), sizes[members].tolist(), strict=True):
            *_, fold = min(zip(in_stratum, in_all, range(folds), strict=True))
            of_group[group] = fold
            in_stratum[fold] += size
            in_all[fold] += size
    return of_group
