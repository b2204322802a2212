"""In a run: watch the final scoring, write the tables of rows, and add what follows from them to `metrics.json`."""

from collections.abc import Sequence
from typing import Any

from lockstep.addons.analysis.recorder import Recording
from lockstep.addons.analysis.slices import check_slices
from lockstep.addons.analysis.table import PREDICTIONS
from lockstep.datamodule import MultiTaskDataModule
from lockstep.feature import Feature, ScoredRun
from lockstep.scoring import Observer


class Analysis(Feature):
    def prepare(self, data: MultiTaskDataModule) -> None:
        check_slices(data.splits, data.preparer.cache)

    def before_scoring(self, run: ScoredRun) -> Sequence[Observer]:
        self._recording = Recording(run.scorer, run.splits, run.dir / PREDICTIONS)
        return [self._recording.observe]

    def after_scoring(self, run: ScoredRun) -> dict[str, Any]:
        recording = self._recording
        del self._recording  # it holds the saved network, which the module must not
        recording.write()
        return recording.summary(run.metrics)
