"""In a run: check the data that abstaining needs, calibrate the saved model, and report what it rejects."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from lockstep.addons.confidence.answers import rows_needed
from lockstep.addons.confidence.calibration import has_confidence, lacks_threshold
from lockstep.addons.confidence.fitting import OutOfFold, fit_calibrations, unseen_texts
from lockstep.addons.confidence.rejection import Rejection
from lockstep.addons.confidence.settings import OutOfScopeKeys
from lockstep.callbacks import RunFolder
from lockstep.data.feeds import TaskFeed
from lockstep.data.prepare import about, stream_of, unlabelled_docs
from lockstep.datamodule import MultiTaskDataModule
from lockstep.distributed.lightning_internals import callbacks_of
from lockstep.errors import InputError
from lockstep.feature import Feature, ScoredRun
from lockstep.module import MultiTaskModule
from lockstep.scoring import Observer
from lockstep.tasks.base import Task
from lockstep.terminal import silenced


class Confidence(Feature):
    """It is on in every run.

    Attributes:
        out_of_scope: By task, the feed of its texts of no class.
        calibration_rows: Rows used only to fit `confidence`, by task. An earlier feature may add them.
    """

    def __init__(self) -> None:
        self.out_of_scope: dict[str, TaskFeed] = {}
        self.calibration_rows: dict[str, TaskFeed] = {}

    def prepare(self, data: MultiTaskDataModule) -> None:
        self.out_of_scope = out_of_scope_feeds(data.tasks, data.settings.data.root)
        self._out_of_fold = next((each for each in data.features if isinstance(each, OutOfFold)), None)
        self._has_folds = bool(self._out_of_fold or getattr(data.settings, "folds", None))
        scored = [*data.splits["val"].values(), *(data.splits["train"].values() if self._has_folds else ())]
        for name, task in data.tasks.items():
            remedy = "Give it a larger `val`, or use all rows of `train` with folds=5."
            if name in data.frozen:
                remedy = "This update moves the encoder, so put its validation data back, or set model.freeze=true."
            _check_validation_rows(task, scored, "Label more rows." if self._has_folds else remedy)

    def fingerprints(self) -> dict[str, str]:
        return {
            f"content of tasks.{name}.out_of_scope": feed.docs.fingerprint for name, feed in self.out_of_scope.items()
        }

    def start(self, module: MultiTaskModule) -> None:
        for task in module.data.tasks.values():
            if lacks_threshold(task) and not callbacks_of(module.trainer, RunFolder):
                raise task.error("options.abstain", "the RunFolder callback fits its threshold. Add it to the Trainer.")

    def before_scoring(self, run: ScoredRun) -> Sequence[Observer]:
        data, folds = run.data, self._out_of_fold
        train, val = data.splits["train"] | self.calibration_rows, folds.feeds if folds else data.splits["val"]
        # The folds' confidences stand for the last model's, so all of them read the most rows for their class vectors.
        trained = math.inf if self._has_folds else run.plan.steps * data.loading.batch_size
        with silenced() if self._has_folds and not folds else nullcontext():  # a fold's own fit is not the result
            measured = fit_calibrations(run.scorer, train, val, self.out_of_scope, data.frozen, trained, run.dir, folds)
        self._rejection = Rejection(run.scorer, run.splits | {"val": val}, self.out_of_scope)
        if folds:
            for name, rows in measured.items():
                self._rejection.add_out_of_fold(name, folds.row_numbers(name), rows)
                run.scorer.ranks.on_rank_zero(partial(folds.record_confidence, name, rows["confidence"]))
        return [self._rejection.observe]

    def after_scoring(self, run: ScoredRun) -> dict[str, Any]:
        rejection = self._rejection
        del self._rejection  # it holds the saved network, which the module must not
        return rejection.section()


def out_of_scope_feeds(tasks: Mapping[str, Task], root: Path) -> dict[str, TaskFeed]:
    """The checked `out_of_scope` texts of those of `tasks` that have the key."""
    feeds: dict[str, TaskFeed] = {}
    for name, task in tasks.items():
        if (location := OutOfScopeKeys.of(task.spec).out_of_scope) is None:
            continue
        if not has_confidence(task):
            raise task.error("out_of_scope", f"the kind {task.spec.kind} gives no `confidence`. Remove the key.")
        with about(f"tasks.{name}.out_of_scope"):
            docs = unlabelled_docs(task, location, root)
            if all(map(docs.reader.is_empty, docs)):
                raise InputError(f"{docs.source} has no texts.")
            feeds[name] = stream_of(task, docs)
    return feeds


def _check_validation_rows(task: Task, val: Sequence[TaskFeed], remedy: str) -> None:
    """Refuse a task that is to abstain, and has too few validation rows to fit its threshold."""
    if not lacks_threshold(task):
        return
    if not has_confidence(task):
        raise task.error("options.abstain", f"the kind {task.spec.kind} gives no `confidence`. Remove the key.")
    needed = rows_needed(task.options.abstain)
    if (rows := unseen_texts((feed for feed in val if feed.task.name == task.name), needed)) < needed:
        problem = (
            f"a threshold for {task.options.abstain:g} takes {needed:,} unseen validation rows, and it has {rows:,}"
        )
        raise task.error("options.abstain", f"{problem}. {remedy} Copies of a text count once.")
