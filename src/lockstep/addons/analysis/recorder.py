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
from lockstep.addons.analysis.statistics import (
    RowStatistics,
    Statistic,
    losses_by_example,
    mean_statistic,
)
from lockstep.addons.analysis.summary import summary
from lockstep.addons.analysis.table import ANSWER, Table, slice_column
from lockstep.addons.tables.writing import Record, SpooledTable, as_json
from lockstep.data.loading import Feeds, Loading
from lockstep.distributed.allocator import collecting_only_new_objects
from lockstep.distributed.ranks import Ranks
from lockstep.doc import Doc
from lockstep.mixing import MicroBatch
from lockstep.model.heads import HeadOutput
from lockstep.model.inference import predicted_docs
from lockstep.scoring import Scorer, Scores
from lockstep.step.loss import gather, in_batches
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, Example

STEPS_AT_ONCE = 64  # that a rank scores before it sends their rows to rank 0


@runtime_checkable
class ScoresTogether(Protocol):
    """A kind with `loss_over = "batch"`, whose examples cannot be scored one at a time."""

    def scores_by_example(self, logits: Tensor, batch: Batch) -> list[dict[str, float]] | None:
        """Each example's own scores, given the whole set. A set's score must be the mean of its examples'."""


class Recording:
    """Watches `scorer` score `splits`, and writes a table for each set to `folder`. All ranks must call each method."""

    def __init__(self, scorer: Scorer, splits: Mapping[str, Feeds], folder: Path) -> None:
        self.scorer, self.splits, self.folder = scorer, splits, folder
        self._recorders: dict[tuple[str, str], list[Recorder]] = {}  # by split and set

    def observe(self, split: str, batch: MicroBatch, output: HeadOutput) -> None:
        """An `Observer`. It asks for the tasks only now, when all that is to be fitted to them has been."""
        scorer, name = self.scorer, batch.task
        if (split, name) not in self._recorders:
            self._recorders[split, name] = [
                Recorder(Table(self.folder, part, name), task, scorer.ranks, scorer.loading)
                for part, task in scorer.versions(split, self.splits[split][name]).items()
            ]
        for recorder in self._recorders[split, name]:
            recorder.update(batch, output)

    @collecting_only_new_objects()
    def write(self) -> None:
        """Write the tables, after the scoring."""
        for recorder in chain(*self._recorders.values()):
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
        self._held: list[tuple[MicroBatch, HeadOutput]] = []

    def update(self, batch: MicroBatch, output: HeadOutput) -> None:
        """Add a micro-batch, with the output that the `Scorer` gave for it."""
        if self.task.loss_over == "batch":
            return self._held.append((batch, output))
        if batch.ids:
            with torch.autocast("cpu", enabled=False):
                losses = losses_by_example(self.task, output.logits, batch.data)
                statistics = self._statistics.of(output.logits, batch.data)
                self._own += self._rows(batch.ids, batch.data, output, losses, statistics)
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
        task, start = self.task, 0
        whole = gather(task, [(batch, output.logits) for batch, output in self._held], self.ranks)
        vectors = None
        if task.needs_vectors:
            vectors = gather(task, [(batch, output.vectors) for batch, output in self._held], self.ranks).logits  # type: ignore[misc]
        if self.ranks.rank:
            return
        scores = None
        if isinstance(task, ScoresTogether):
            scores = task.scores_by_example(whole.logits, Batch(whole.examples))
        for data, logits in in_batches(task, whole, self.batch_size):
            ids, start = range(start, start + len(data.examples)), start + len(data.examples)
            loss = float(task.loss(logits, data)) / data.weight if data.weight else 0.0
            if scores is None:
                statistics = self._statistics.of(logits, data)
            else:
                statistics = [[mean_statistic(name, value, 1) for name, value in scores[row].items()] for row in ids]
            output = HeadOutput(logits, None if vectors is None else vectors[ids.start : ids.stop])
            for row in self._rows(ids, data, output, [loss * each.weight for each in data.examples], statistics):
                yield row if scores is None else row | {"score": scores[row["row"]].get(task.metric)}

    def _rows(
        self,
        ids: Sequence[int],
        batch: Batch,
        output: HeadOutput,
        losses: Sequence[float],
        statistics: Sequence[list[Statistic]],
    ) -> Iterator[Record]:
        answers, slices = self._answers(batch, output), slice_columns(self.task)
        for number, example, answer, loss, own in zip(ids, batch.examples, answers, losses, statistics, strict=True):
            meta, wrong, explanation = example.doc.meta, answer.pop("wrong"), answer.pop("explanation")
            row = {"row": number, "file": _file_name(meta.file), "line": meta.line}
            row |= answer | {"loss": None, "wrong": wrong}
            row |= {slice_column(column): slice_of(example.doc, column) for column in slices}
            own = [mean_statistic("loss", loss, example.weight), *own]
            yield row | {"statistics": own, "explanation": json.dumps(explanation)}

    def _answers(self, batch: Batch, output: HeadOutput) -> list[Record]:
        """For each example, its truth and its prediction, and how they differ."""
        task = self.task
        blank: Record = {"truth": None, "prediction": None, "score": None, "wrong": None, "explanation": {}}
        # Vectors would swell the table, and a masked example may come in parts.
        if task.head in ("vector", "masked_lm"):
            return [dict(blank) for _ in batch.examples]
        by_example = task.postprocess_logits(output.logits).split(batch.rows_per_example(task.head))
        docs, answers = predicted_docs(task, output, batch), []
        for example, predicted, logits in zip(batch.examples, docs, by_example, strict=True):
            truth, result = self._explainer.truth(example.doc), task.result(predicted) | predicted.extras
            answer = blank | {"truth": task.answer(truth)} | {key: result[key] for key in ANSWER if key in result}
            if answer["truth"] is not None:
                answer["wrong"] = bool(self._explainer.is_wrong(truth, predicted))
                answer["explanation"] = {"truth": answer["truth"], "prediction": answer["prediction"]}
                answer["explanation"] |= self._explanation(example, logits, truth, predicted, answer["wrong"])
                if any(map(task.is_out_of_scope, truth.labels or ())):  # it is right to give no answer
                    answer["wrong"] = task.postprocess_result(result)["prediction"] is not None
                    answer["explanation"] |= {"missed": [], "extra": []}
            answers.append(answer)
        return json.loads(as_json(answers))  # plain values, whatever a kind has returned

    def _explanation(self, example: Example, logits: Tensor, truth: Doc, predicted: Doc, wrong: bool) -> Record:
        explainer, explanation = self._explainer, Record()
        if self.task.labels:
            wanted, found = explainer.items(truth), explainer.items(predicted)
            for side, items in (("found", wanted & found), ("missed", wanted - found), ("extra", found - wanted)):
                explanation[side] = sorted(label for label, _ in items)
        if wrong:
            explanation["probability"] = explainer.probability(truth, predicted, logits)
            explanation["suspicion"] = explainer.suspicion(example, logits, predicted)
        return explanation


@lru_cache
def _file_name(path: str) -> str:
    return PurePath(path).name


def _joined(parts: list[Record]) -> Record:
    """An example's row, from those of its parts. Most have one part."""
    statistics = [each for part in parts for each in part["statistics"]]
    loss, weight = map(math.fsum, zip(*(each.values for each in statistics if each.score == "loss"), strict=True))
    return parts[0] | {"loss": loss / weight if weight else None, "statistics": json.dumps(statistics)}
