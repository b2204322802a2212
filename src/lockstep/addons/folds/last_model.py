"""The run that follows the folds. It trains on all rows, and the folds' scores take the place of its `val`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lockstep import registry
from lockstep.addons.analysis.table import PREDICTIONS, Table
from lockstep.addons.tables.writing import Record, SpooledTable
from lockstep.data.feeds import TaskFeed
from lockstep.data.loading import Feeds
from lockstep.data.seen import seen_rows
from lockstep.datamodule import MultiTaskDataModule
from lockstep.feature import Feature, ScoredRun
from lockstep.model.network import Network
from lockstep.row_mask import RowMask
from lockstep.scoring import Scorer
from lockstep.storage.checkpoints import LAST, load_checkpoint
from lockstep.storage.run_folder import Run
from lockstep.storage.saved_model import load_network


@dataclass
class LastModel(Feature):
    """It is the `OutOfFold` of the add-on confidence, which fits the model to the folds' answers."""

    run_dir: Path
    runs: list[Run]
    feeds: Feeds  # each task's training rows
    metrics: dict[str, Any]  # of those rows
    suspects: list[Record]

    def prepare(self, data: MultiTaskDataModule) -> None:
        self._preparer, self._packed = data.preparer, data.settings.model.packed
        for name, task in data.tasks.items():
            if task.survey.fingerprint != self.feeds[name].task.survey.fingerprint:
                raise task.error("train", "it has changed since the folds began. Restore it, and repeat the command.")
            # The intervals of a test set keep these groups whole.
            task.spec = task.spec.model_copy(update={"split_by": self.feeds[name].task.spec.split_by})

    def folds(self, scorer: Scorer, task: str) -> Iterator[tuple[Scorer, Feeds]]:
        for run in self.runs:
            network, feed = scorer.ranks.rank_zero_first(partial(self._open, run.dir / "model", task))
            network.to(scorer.network.device)
            if self._packed:
                network.encoder.pack()
            yield replace(scorer, network=network), {task: feed}

    def _open(self, model: Path, name: str) -> tuple[Network, TaskFeed]:
        network, preparer = load_network(model), self._preparer
        task = network.tasks[name]
        docs = replace(self.feeds[name].docs, selected=RowMask(task.decided.held_out), is_share=True)
        feed = preparer.tokenised(task, docs, preparer.cache.survey(docs, type(task)))
        feed.shared = seen_rows(task, docs, preparer.seen_by(model, [task]), preparer.cache)
        return network, feed

    def row_numbers(self, task: str) -> np.ndarray:
        return np.fromiter(Table(self.run_dir / PREDICTIONS, "val", task).cells("fold"), int).argsort(kind="stable")

    def record_confidence(self, task: str, confidence: np.ndarray) -> None:
        """So the report's curve shows the values that a threshold is fitted on."""
        table, by_row = Table(self.run_dir / PREDICTIONS, "val", task), confidence[self.row_numbers(task).argsort()]
        with SpooledTable() as rows:
            rows.extend(row | {"confidence": own} for row, own in zip(table.rows(), by_row.tolist(), strict=True))
            table.write(rows)

    def after_scoring(self, run: ScoredRun) -> dict[str, Any]:
        return {"folds": len(self.runs)} | {key: own | run.metrics[key] for key, own in self.metrics.items()}

    def finish(self, run: ScoredRun) -> str:
        if "report" in registry.addons():
            run.scorer.ranks.on_rank_zero(lambda: self._write_report(run))
        return "suspects.csv"

    def _write_report(self, run: ScoredRun) -> None:
        from lockstep.addons.report.page import write_report

        checkpoints = [fold.dir / LAST for fold in self.runs]
        histories = [load_checkpoint(path)["history"] for path in checkpoints if path.exists()]
        write_report(run.dir, run.metrics, run.splits | {"val": self.feeds}, run, self.suspects, histories)
