"""The one number that compares two models of a mix. It is logged as `val/score`."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any, NamedTuple

UNSEEN = "_unseen"  # ends the name of a split without the rows that it shares with training

Scores = dict[str, dict[str, Any]]  # "task" or "task/set" -> score name -> value


class ValScore(NamedTuple):
    """A higher tuple is a better model, so the loss only breaks ties."""

    score: float
    negative_loss: float


def task_of(set_name: str) -> str:
    return set_name.partition("/")[0]


def val_score(scores: Scores, main_metrics: Mapping[str, tuple[str, bool]]) -> ValScore | None:
    """The mean over tasks of their main scores, or None if no task has a validation set.

    A score where lower is better counts as 1 / (1 + score), and an undefined one as 0.
    `main_metrics` has, for each task that counts, its metric's name and whether higher is better.
    """
    merits, losses = [], []
    for task, (metric, higher_is_better) in main_metrics.items():
        if sets := [values for name, values in scores.items() if task_of(name) == task]:
            values = [each[metric] for each in sets if each[metric] is not None]
            merits.append(sum(value if higher_is_better else 1 / (1 + value) for value in values) / len(sets))
            losses.append(fmean(each["loss"] or 0.0 for each in sets))
    return ValScore(fmean(merits), -fmean(losses)) if merits else None
