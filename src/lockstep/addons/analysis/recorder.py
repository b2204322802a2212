"""Fills a set's table of rows while the set is scored, a batch at a time."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path, PurePath
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from lockstep.addons.analysis.explainer import explainer_of
from lockstep.addons.analysis.slices import slice_columns, slice_of
from lockstep.addons.analysis.statistics import RowStatistics, Statistic, mean_statistic
from lockstep.addons.analysis.summary import summary
from lockstep.addons.analysis.table import ANSWER, Table, slice_column
from lockstep.addons.tables.writing import Record, SpooledTable, as_json
from lockstep.data.loading import Feeds, Loading
from lockstep.distributed.allocator import collecting_only_new_objects
from lockstep.distributed.ranks import Ranks
from lockstep.mixing import MicroBatch
from lockstep.model.inference import ScoredBatch
from lockstep.scoring import FinalOutput, Scorer, Scores, gather
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch

STEPS_AT_ONCE = 64  # that a rank scores before it sends their rows to rank 0
PLAIN = (str, float, int, bool, type(None))


@runtime_checkable
class ScoresTogether(Protocol):
    """A kind with `loss_over = "batch"`, whose examples cannot be scored one at a time."""

    def scores_by_example(self, logits: Tensor, batch: Batch) -> list[dict[str, float]] | None:
        """Each example's own scores, given the whole set. A set's score must be the mean of its examples'."""


class Recording:
    """Watches `scorer` score `splits`, and writes a table for each set to `folder`. All ranks must call each method."""

    def __init__(self, scorer: Scorer, splits: Mapping[str, Feeds], folder: Path) -> None:
        self.scorer, self.splits, self.folder = scorer, splits, folder
        self._recorders: dict[tuple[str, str], Recorder] = {}  # by the split of the scores, and set

    def observe(self, split: str, batch: MicroBatch, output: FinalOutput) -> None:
        """An `Observer`."""
        for part, scored in output.scored.items():
            if (key := (part, batch.task)) not in self._recorders:
                table = Table(self.folder, *key)
                self._recorders[key] = Recorder(table, scored.task, self.scorer.ranks, self.scorer.loading)
            self._recorders[key].update(batch, scored)

    @collecting_only_new_objects()
    def write(self) -> None:
        """Write the tables, after the scoring."""
        for recorder in self._recorders.values():
            self.scorer.beat(f"writing the rows of {recorder.table.name}", True)
            recorder.finish()

    @collecting_only_new_objects()
    def summary(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        """The sections of `metrics.json` that follow from the written tables and their `scores`."""
        self.scorer.beat("computing intervals", True)
        tasks = self.scorer.network.tasks.values()
        return self.scorer.ranks.on_rank_zero(lambda: summary(self.folder, self.splits, scores, tasks))


class Recorder:
    """Records one set. All ranks must call each method."""

    def __init__(self, table: Table, task: Task, ranks: Ranks, loading: Loading) -> None:
        self.table, self.task, self.ranks = table, task, ranks
        self.batch_size = task.spec.batch_size or loading.batch_size
        self._statistics, self._explainer = RowStatistics(task), explainer_of(task)
        self._spool, self._own, self._steps = SpooledTable(), list[Record](), 0
        self._held: list[tuple[MicroBatch, ScoredBatch]] = []

    def update(self, batch: MicroBatch, scored: ScoredBatch) -> None:
        """Add a micro-batch."""
        if self.task.loss_over == "batch":
            return self._held.append((batch, scored))
        if batch.ids:
            with torch.autocast(scored.logits.device.type, enabled=False):
                losses = [scored.loss([place]) for place in range(scored.data.size)]
                self._own += self._rows(batch.ids, scored, losses, self._statistics.of(scored))
        if batch.last:
            self._steps += 1
            if self._steps % STEPS_AT_ONCE == 0:
                self._send()

    def finish(self) -> None:
        """Write the table."""
        if self.task.loss_over == "batch":
            self._own = list(self._rows_of_whole_set())
        with self._spool:
            self._send()
            self.ranks.on_rank_zero(lambda: self.table.write(self._spool))

    def _send(self) -> None:
        """The ranks have scored the same steps, so their rows together are the next ones of the set."""
        parts, self._own = sorted(chain(*self.ranks.gather(self._own)), key=itemgetter("row")), []
        rows = (_joined(list(own)) for _, own in groupby(parts, itemgetter("row")))
        self.ranks.on_rank_zero(lambda: self._spool.extend(rows))

    def _rows_of_whole_set(self) -> Iterator[Record]:
        """A row has no loss of its own, so it gets its share of its batch's."""
        task, whole = self.task, gather(self.task, self._held, self.ranks)
        if self.ranks.rank:
            return
        scores = task.scores_by_example(whole.logits, whole.data) if isinstance(task, ScoresTogether) else None
        for start in range(0, whole.data.size, self.batch_size):
            ids = range(start, min(start + self.batch_size, whole.data.size))
            scored = whole.part(ids)
            data = scored.data
            loss = scored.loss(range(data.size)) / data.weight if data.weight else 0.0
            if scores is None:
                statistics = self._statistics.of(scored)
            else:
                statistics = [[mean_statistic(name, value, 1) for name, value in scores[row].items()] for row in ids]
            for row in self._rows(ids, scored, [loss * each.weight for each in data.examples], statistics):
                yield row if scores is None else row | {"score": scores[row["row"]].get(task.metric)}

    def _rows(
        self, ids: Sequence[int], scored: ScoredBatch, losses: Sequence[float], statistics: Sequence[list[Statistic]]
    ) -> Iterator[Record]:
        examples, slices = scored.data.examples, slice_columns(self.task)
        for number, example, (answer, wrong, explanation), loss, own in zip(
            ids, examples, self._answers(scored), losses, statistics, strict=True
        ):
            meta, weight = example.doc.meta, example.weight
            row = {"row": number, "file": _file_name(meta.file), "line": meta.line, **answer}
            row["loss"], row["wrong"] = loss / weight if weight else None, wrong
            for column in slices:
                row[slice_column(column)] = slice_of(example.doc, column)
            row["statistics"] = json.dumps([mean_statistic("loss", loss, weight), *own])
            row["explanation"] = as_json(explanation)
            yield row

    def _answers(self, scored: ScoredBatch) -> list[tuple[Record, bool | None, Record]]:
        """For each example: its truth and its prediction, whether that is wrong, and how the two differ."""
        task, explainer, examples = self.task, self._explainer, scored.data.examples
        blank: Record = {"truth": None, "prediction": None, "score": None}
        # Vectors would swell the table, and a masked example may come in parts.
        if task.head in ("vector", "masked_lm"):
            return [(blank, None, {})] * len(examples)
        answers, mistakes = [], {}
        for place, (example, predicted) in enumerate(zip(examples, scored.docs, strict=True)):
            truth, result = explainer.truth(example.doc), task.result(predicted) | predicted.extras
            answer = blank | {key: _plain(result[key]) for key in ANSWER if key in result}
            answer["truth"], wrong, explanation = _plain(task.answer(truth)), None, {}
            if answer["truth"] is not None:
                explanation = {"truth": answer["truth"], "prediction": answer["prediction"]}
                if task.labels:
                    wanted, found = explainer.items(truth), explainer.items(predicted)
                    for side, items in (
                        ("found", wanted & found),
                        ("missed", wanted - found),
                        ("extra", found - wanted),
                    ):
                        explanation[side] = sorted([label for label, _ in items]) if items else []
                if wrong := bool(explainer.is_wrong(truth, predicted)):
                    mistakes[place] = truth
                if any(map(task.is_out_of_scope, truth.labels or ())):  # it is right to give no answer
                    wrong = task.postprocess_result(result)["prediction"] is not None
                    explanation |= {"missed": [], "extra": []}
            answers.append((answer, wrong, explanation))
        if mistakes:
            logits, edges = task.postprocess_logits(scored.logits), scored.edges
            for (at, truth), suspicion in zip(
                mistakes.items(), explainer.suspicions(scored, logits, [*mistakes]), strict=True
            ):
                probability = explainer.probability(truth, scored.docs[at], logits[edges[at] : edges[at + 1]])
                answers[at][2].update(probability=probability, suspicion=suspicion)
        return answers


def _plain(value: Any) -> Any:
    """As JSON gives it back, whatever a kind has returned."""
    return value if type(value) in PLAIN else json.loads(as_json(value))


@lru_cache
def _file_name(path: str) -> str:
    return PurePath(path).name


def _joined(parts: list[Record]) -> Record:
    """An example's row, from those of its parts. Most have one part."""
    if len(parts) == 1:
        return parts[0]
    statistics = [each for part in parts for each in json.loads(part["statistics"])]
    loss, weight = map(math.fsum, zip(*(values for score, *_, values in statistics if score == "loss"), strict=True))
    return parts[0] | {"loss": loss / weight if weight else None, "statistics": json.dumps(statistics)}
