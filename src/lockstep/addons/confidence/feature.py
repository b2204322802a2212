"""In a run: check the data that abstaining needs, calibrate the saved model, and report what it rejects."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lockstep.addons.confidence.calibration import has_confidence, lacks_threshold
from lockstep.addons.confidence.fitting import fit_calibrations, rows_needed, unseen_rows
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
from lockstep.scoring import Observer, task_of
from lockstep.tasks.base import Task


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
        for name, task in data.tasks.items():
            _check_validation_rows(task, data.splits["val"], is_kept=name in data.frozen)

    def fingerprints(self) -> dict[str, str]:
        return {
            f"content of tasks.{name}.out_of_scope": feed.docs.fingerprint for name, feed in self.out_of_scope.items()
        }

    def start(self, module: MultiTaskModule) -> None:
        for task in module.data.tasks.values():
            if lacks_threshold(task) and not callbacks_of(module.trainer, RunFolder):
                raise task.error("options.abstain", "the RunFolder callback fits its threshold. Add it to the Trainer.")

    def before_scoring(self, run: ScoredRun) -> Sequence[Observer]:
        data = run.data
        train, rows_trained = data.splits["train"] | self.calibration_rows, run.plan.steps * data.loading.batch_size
        fit_calibrations(run.scorer, train, data.splits["val"], self.out_of_scope, data.frozen, rows_trained)
        self._rejection = Rejection(run.scorer, run.splits, self.out_of_scope)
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


def _check_validation_rows(task: Task, val: Mapping[str, TaskFeed], is_kept: bool) -> None:
    """Refuse a task that is to abstain, and has too few validation rows to fit its threshold."""
    if not lacks_threshold(task):
        return
    if not has_confidence(task):
        raise task.error("options.abstain", f"the kind {task.spec.kind} gives no `confidence`. Remove the key.")
    rows = unseen_rows(feed for name, feed in val.items() if task_of(name) == task.name)
    if rows < (needed := rows_needed(task.options.abstain)):
        remedy = "Give it a larger `val`, such as a share of `train`."
        if is_kept:
            remedy = "This update moves the encoder, so put its validation data back, or set model.freeze=true."
        problem = (
            f"a threshold for {task.options.abstain:g} takes {needed:,} unseen validation rows, and it has {rows:,}"
        )
        raise task.error("options.abstain", f"{problem}. {remedy}")
