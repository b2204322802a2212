"""The section `rejection` of `metrics.json`: what a task answers, and how well it tells texts of no class apart."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np

from lockstep import registry
from lockstep.addons.confidence.calibration import Threshold, calibration_of, wanted_accuracy
from lockstep.addons.confidence.fitting import measure_confidence
from lockstep.data.feeds import TaskFeed
from lockstep.data.loading import Feeds
from lockstep.mixing import MicroBatch
from lockstep.scoring import FinalOutput, Scorer, task_of
from lockstep.tasks.base import Task


class Rejection:
    """Watches `scorer` score `splits`, for the tasks that abstain or have `out_of_scope` texts.

    A row whose label the model lacks counts with the `out_of_scope` texts. An answer to it is wrong.
    """

    def __init__(self, scorer: Scorer, splits: Mapping[str, Feeds], out_of_scope: Feeds) -> None:
        self.scorer, self.splits, self.out_of_scope = scorer, splits, out_of_scope
        self._thresholds = {name: calibration_of(task).abstain_up_to for name, task in scorer.network.tasks.items()}
        # By split and set, for each of this rank's rows: its number, its confidence, whether its answer is right, and
        # whether the model has its label.
        self._rows: dict[tuple[str, str], list[tuple[int, float, bool, bool]]] = defaultdict(list)

    def _applies_to(self, task: str) -> bool:
        abstains = self._thresholds[task] is not None or wanted_accuracy(self.scorer.network.tasks[task]) is not None
        return abstains or task in self.out_of_scope

    def observe(self, split: str, batch: MicroBatch, output: FinalOutput) -> None:
        """An `Observer`."""
        task = self.scorer.network.tasks[task_of(batch.task)]
        if batch.ids and self._applies_to(task.name):
            docs = output.scored[split].docs
            for number, example, doc in zip(batch.ids, batch.data.examples, docs, strict=True):
                truth = replace(example.doc, labels=list(map(task.labels.name, example.doc.label_names())))
                is_right = task.answer(doc) == task.answer(truth)
                is_known = all(map(task.labels.knows, truth.label_names()))
                self._rows[split, batch.task].append((number, doc.extras["confidence"], is_right, is_known))

    def add_out_of_fold(self, task: str, numbers: np.ndarray, rows: np.ndarray) -> None:
        """Take the `MEASURED` rows with these `numbers` as the task's `val`, which no scoring is to show."""
        if self.scorer.ranks.rank == 0:
            self._rows["val", task] = list(zip(numbers, rows["confidence"], rows["right"], repeat(True)))

    def section(self) -> dict[str, Any]:
        """By split and set, or nothing if no task is concerned. All ranks must call it, after the scoring."""
        scorer, tasks, found = self.scorer, self.scorer.network.tasks.values(), dict[str, Any]()
        measured = {name: measure_confidence(scorer, {name: feed}) for name, feed in self.out_of_scope.items()}
        of_no_class = {name: rows["confidence"][rows["new"]] for name, rows in measured.items()}
        for split, feeds in self.splits.items():
            for name, feed in feeds.items():
                if not self._applies_to(task := feed.task.name):
                    continue
                rows = np.concatenate(scorer.ranks.all_gather(np.array(self._rows[split, name]).reshape(-1, 4)))
                threshold = self._thresholds[task]
                figures = _figures(feed, tasks, rows, threshold, of_no_class.get(task, np.empty(0)))
                if threshold:
                    used = {"rows": feed, "out_of_scope": self.out_of_scope.get(task)}
                    is_held_out = split == "val" or (split == "test" and not feed.docs.is_share)
                    seen = [key for key, each in used.items() if each and each.docs.fingerprint in threshold.sources]
                    figures["fitted_on"] = [key for key in seen if key != "rows" or is_held_out]
                if figures:
                    found.setdefault(split, {})[name] = figures
        return {"rejection": found} if found else {}


def _figures(
    feed: TaskFeed, tasks: Iterable[Task], rows: np.ndarray, threshold: Threshold | None, of_no_class: np.ndarray
) -> dict[str, Any]:
    _, confidence, right, known = rows[rows[:, 0].argsort()].T
    of_no_class = np.concatenate([of_no_class, confidence[known == 0]])
    figures: dict[str, Any] = {}
    if threshold:
        answered = confidence > threshold.value
        figures = {"answered": float(answered.mean()), "accuracy": None, "interval": None}
        if answered.any():
            interval = _interval(feed, tasks, right > 0, answered)
            figures |= {"accuracy": float(right[answered].mean()), "interval": interval}
    if len(of_no_class):
        figures["out_of_scope"] = len(of_no_class)
        if threshold:
            figures["rejected"] = float(np.mean(of_no_class <= threshold.value))
        figures["auroc"] = _auroc(confidence[known > 0], of_no_class)
    return figures


def _interval(feed: TaskFeed, tasks: Iterable[Task], right: np.ndarray, answered: np.ndarray) -> list[float] | None:
    """Of the answers' accuracy. Like every interval, it comes from the add-on `analysis`."""
    if "analysis" not in registry.addons():
        return None
    from lockstep.addons.analysis.intervals import share_interval
    from lockstep.addons.analysis.units import Grouping

    return list(share_interval(right, Grouping.of(feed, tasks).units(answered, merged=False)))


def _auroc(higher: np.ndarray, lower: np.ndarray) -> float:
    """The chance that one of `higher` is above one of `lower`. A tie counts half."""
    from scipy import stats  # slow to import, and predicting loads this file

    ranks = stats.rankdata(np.concatenate([higher, lower]))[: len(higher)]
    return float((ranks.mean() - (len(higher) + 1) / 2) / len(lower))
