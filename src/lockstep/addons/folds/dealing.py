"""The rows of each fold of a cross-validation. As in a holdout, groups stay whole and strata are spread evenly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.addons.folds.settings import FoldKeys
from lockstep.data.groups import Groups, TaskDocs
from lockstep.data.holdout import MOST_GROUPED_ROWS, earlier_sides, groups_to_split, hashes_of, what_joins_rows
from lockstep.data.prepare import Preparer
from lockstep.data.seen import Seen
from lockstep.errors import InputError
from lockstep.files import RUN_RECORD
from lockstep.row_mask import RowMask
from lockstep.settings import Settings
from lockstep.storage.manifest import MANIFEST, read_manifest

MOST_SEEN = 0.01  # the share of rows that an earlier model may have trained on. No score gains more than that.


@dataclass(frozen=True)
class Fold:
    """It takes the place of `choose_holdout`."""

    number: int  # from 0
    of: int
    begun: Mapping[int, Mapping[str, str]] = field(default_factory=dict)  # `held_out_by` each other fold that has begun

    def __call__(self, readings: Sequence[TaskDocs], share: float, seed: int, seen: Seen) -> tuple[str, list[str]]:
        return _choose_fold(readings, self, seed, seen)


def hold_out_a_fold(settings: Settings, preparer: Preparer) -> tuple[Settings, Preparer]:
    """Make each task's `val` a fold of its training rows. Before one is chosen, the first stands for all."""
    keys = FoldKeys.of(settings)
    assert keys.folds
    if getattr(settings, "keep_tasks", False):
        raise InputError("folds: it cannot be combined with keep_tasks, whose earlier rows belong to no fold.")
    for name, spec in settings.tasks.items():
        if spec.rows:
            raise InputError(f"tasks.{name}.rows: it cannot be combined with folds. Remove the key.")
    shares: dict[str, dict[str, Any]] = {name: {"val": 1 / keys.folds} for name in settings.tasks}
    for name, spec in settings.tasks.items():
        if keys.fold is not None and spec.options.get("abstain"):  # it is fitted once, on the rows of all folds
            shares[name]["options"] = {"abstain": None}
    fold = Fold(keys.fold or 0, keys.folds, _other_folds(settings.run_dir, keys.fold, keys.folds))
    return settings.changed(tasks=shares), replace(preparer, choose=fold)


def folder_of(run_dir: Path, fold: int) -> Path:
    return run_dir / f"fold-{fold}"


def held_out_by(folder: Path) -> dict[str, str]:
    """The rows that each task of a fold's run holds out, as `RowMask.text`."""
    return {name: task["decided"]["held_out"] for name, task in read_manifest(folder / "model")["tasks"].items()}


def _other_folds(own: Path | None, number: int | None, folds: int) -> dict[int, dict[str, str]]:
    """`Fold.begun`. There are none unless the folder `own` is that of a fold in a cross-validation's folder."""
    if own is None or number is None or own != folder_of(own.parent, number) or not (own.parent / RUN_RECORD).is_file():
        return {}
    others = {fold: folder_of(own.parent, fold) for fold in range(folds) if fold != number}
    return {fold: held_out_by(folder) for fold, folder in others.items() if (folder / "model" / MANIFEST).is_file()}


def _choose_fold(readings: Sequence[TaskDocs], fold: Fold, seed: int, seen: Seen) -> tuple[str, list[str]]:
    """As `choose_holdout`, for the rows of one fold. The other folds are checked too."""
    task, _ = readings[0]
    trained, _ = earlier_sides(readings, seen)
    if trained.mean() > MOST_SEEN:
        raise InputError(
            f"a model that this run learns from has trained on {trained.sum():,} of these {len(trained):,} rows, so "
            "`folds` cannot score on them. Start from the encoder, or give only rows that are new to that model."
        )
    if task.spec.streaming and task.survey.all_rows > MOST_GROUPED_ROWS:
        return RowMask.of((hashes_of(readings[0], seed) * fold.of).astype(int) == fold.number).text, []

    groups, warnings = groups_to_split(readings, seed)
    masks = {number: rows[task.name] for number, rows in fold.begun.items() if rows.get(task.name)}
    begun = {number: RowMask(text).mask(len(groups.of_row)) for number, text in masks.items()}
    of_group, of_row = _deal_around(groups, fold.of, begun)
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


def _deal_around(groups: Groups, folds: int, begun: Mapping[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each group's fold, and each row's. A fold that has `begun` keeps its rows, however they were dealt."""
    of_group = _deal(groups, folds)
    if any((rows != (of_group[groups.of_row] == number)).any() for number, rows in begun.items()):
        taken = np.bincount(groups.of_row, np.any(list(begun.values()), axis=0)).astype(int)
        others = np.setdiff1d(np.arange(folds), list(begun))
        of_group = others[_deal(replace(groups, sizes=(groups.sizes - taken).clip(0)), len(others))]
    of_row = of_group[groups.of_row]
    for number, rows in begun.items():
        of_row[rows] = number
    return of_group, of_row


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
