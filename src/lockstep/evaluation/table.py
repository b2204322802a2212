"""The table of a set's scored rows, `predictions/<split>/<set>.parquet`. The docs list its columns."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, repeat
from operator import itemgetter
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch
from torch import Tensor

from lockstep.data.feeds import TaskFeed
from lockstep.distributed.ranks import Ranks
from lockstep.evaluation.statistics import RowStatistics, Statistic, mean_statistic
from lockstep.files import replacing
from lockstep.mixing import MicroBatch
from lockstep.step.batch_loss import gather
from lockstep.storage.table_files import ROWS_AT_ONCE, Record, SpooledTable, as_json, write_parquet
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, Example

ANSWER = ("prediction", "score", "confidence")  # what the table keeps of a decoded result
OWN_COLUMNS = ("row", "file", "line", "truth", *ANSWER, "loss", "wrong", "statistics", "explanation", "fold")
STEPS_AT_ONCE = 64  # that a rank scores before it sends their rows to rank 0


def slice_column(name: int | str) -> str:
    """The table's column for one of a task's `slices`."""
    return f"slices.{name}" if name in OWN_COLUMNS else str(name)


class Table:
    """A set's table in `folder`. It is read some rows at a time."""

    def __init__(self, folder: Path, split: str, name: str) -> None:
        self.name = name
        task, _, own_name = name.partition("/")
        file = re.sub(r"[/\\%\0]", lambda found: f"%{ord(found[0]):02X}", own_name)  # a set's name is any text
        self.path = folder / split / task / f"{file}.parquet" if own_name else folder / split / f"{task}.parquet"

    def __len__(self) -> int:
        return pq.read_metadata(self.path).num_rows

    @property
    def columns(self) -> list[str]:
        return pq.read_schema(self.path).names

    def chunks(self, column: str) -> Iterator[list[Any]]:
        with pq.ParquetFile(self.path) as file:
            for chunk in file.iter_batches(ROWS_AT_ONCE, columns=[column]):
                yield chunk.column(column).to_pylist()

    def cells(self, column: str) -> Iterator[Any]:
        return chain.from_iterable(self.chunks(column))

    def rows(self, *columns: str) -> Iterator[Record]:
        """With the named columns, or else all."""
        with pq.ParquetFile(self.path) as file:
            for chunk in file.iter_batches(ROWS_AT_ONCE, columns=columns or None):
                yield from chunk.to_pylist(maps_as_pydicts="strict")

    def explained_rows(self) -> Iterator[Record]:
        """Each row's place, `loss` and `wrong`, and the content of its `explanation`."""
        for row in self.rows("row", "file", "line", "loss", "wrong", "explanation"):
            yield json.loads(row.pop("explanation")) | row

    def write(self, rows: SpooledTable) -> None:
        with replacing(self.path) as partial:
            write_parquet(rows, partial)


class Recorder:
    """Fills a table while its set is scored. All ranks must call each method, and rank 0 writes.

    Args:
        table: Where to write.
        task: With the calibration that the set is scored with.
        feed: The set.
        ranks: This rank and its peers.
        batch_size: As for a `Scoreboard`.
    """

    def __init__(self, table: Table, task: Task, feed: TaskFeed, ranks: Ranks, batch_size: int) -> None:
        self.table, self.task, self.ranks = table, task, ranks
        self.batch_size = task.spec.batch_size or batch_size
        self._statistics, self._explainer = RowStatistics(task), task.explainer()
        self._slices = _slices_of(feed)
        self._spool, self._own, self._steps = SpooledTable(), list[Record](), 0
        self._held: list[tuple[MicroBatch, Tensor]] = []

    def update(self, batch: MicroBatch, logits: Tensor) -> None:
        """Add a micro-batch, with the logits that the `Scorer` gave for it. That of another set is ignored."""
        if batch.task != self.table.name:
            return None
        if self.task.loss_over == "batch":
            return self._held.append((batch, logits))
        if batch.ids:
            self._own += self._rows(batch.ids, batch.data, logits)
        if batch.last:
            self._steps += 1
            if self._steps % STEPS_AT_ONCE == 0:
                self._send()

    def finish(self) -> None:
        if self.task.loss_over == "batch":
            whole = gather(self.task, self._held, self.ranks)
            self._own = self._rows_of_whole_set(Batch(whole.examples), whole.logits) if self.ranks.rank == 0 else []
        with self._spool:
            self._send()
            self.ranks.on_rank_zero(lambda: self.table.write(self._spool))

    def _send(self) -> None:
        """The ranks have scored the same steps, so their rows together are the next ones of the set."""
        parts, self._own = sorted(chain(*self.ranks.gather(self._own)), key=itemgetter("row")), []
        rows = (_joined(list(own), next(self._slices)) for _, own in groupby(parts, itemgetter("row")))
        self.ranks.on_rank_zero(lambda: self._spool.extend(rows))

    def _rows(self, ids: Sequence[int], batch: Batch, logits: Tensor) -> Iterator[Record]:
        by_example = logits.split(self.task.rows_per_example(batch))
        with torch.autocast("cpu", enabled=False):
            answers = self._answers(logits, batch)
            for number, example, own, answer in zip(ids, batch.examples, by_example, answers, strict=True):
                alone = Batch([example])
                statistics = [mean_statistic("loss", float(self.task.loss(own, alone)), example.weight)]
                statistics += self._statistics.of(own, alone)
                yield self._row(number, example, own, answer, statistics)

    def _rows_of_whole_set(self, batch: Batch, logits: Tensor) -> list[Record]:
        """A row has no loss of its own, so it gets its share of its batch's."""
        task, rows = self.task, []
        by_example, scores = logits.split(task.rows_per_example(batch)), task.scores_by_example(logits, batch)
        for start in range(0, len(by_example), self.batch_size):
            stop = start + self.batch_size
            data, own_logits = Batch(batch.examples[start:stop]), torch.cat(by_example[start:stop])
            loss = float(task.loss(own_logits, data)) / data.weight if data.weight else 0.0
            for number, answer in enumerate(self._answers(own_logits, data), start):
                example = batch.examples[number]
                statistics = [mean_statistic("loss", loss * example.weight, example.weight)]
                if scores is None:
                    statistics += self._statistics.of(by_example[number], Batch([example]))
                else:
                    statistics += [mean_statistic(name, value, 1) for name, value in scores[number].items()]
                    answer["score"] = scores[number].get(task.metric)
                rows.append(self._row(number, example, by_example[number], answer, statistics))
        return rows

    def _answers(self, logits: Tensor, batch: Batch) -> list[Record]:
        """Vectors would swell the table, and a masked example may come in parts."""
        if self.task.pools_only or self.task.head == "masked_lm":
            return [{} for _ in batch.examples]
        return self.task.decode(logits, batch)

    def _row(
        self, number: int, example: Example, logits: Tensor, answer: Record, statistics: list[Statistic]
    ) -> Record:
        task, explainer = self.task, self._explainer
        truth, prediction = task.truth(example), answer.get("prediction")
        row = {"row": number, "file": Path(example.file).name, "line": example.line, "truth": truth}
        row |= {"prediction": None, "score": None} | {key: answer[key] for key in ANSWER if key in answer}
        wrong, explanation = None, {}
        if truth is not None:
            wrong, explanation = bool(task.is_wrong(example, prediction)), {"truth": truth, "prediction": prediction}
            if task.labels:
                wanted, found = explainer.items(truth, prediction, example, logits)
                for side, items in (("found", wanted & found), ("missed", wanted - found), ("extra", found - wanted)):
                    explanation[side] = sorted(label for label, _ in items)
            if wrong:
                explanation["probability"] = explainer.confidence(truth, answer, logits)
                explanation["suspicion"] = explainer.suspicion(example, logits)
        row = json.loads(as_json(row))  # plain values, whatever a kind has returned
        return row | {"wrong": wrong, "statistics": statistics, "explanation": as_json(explanation)}


def _joined(parts: list[Record], slices: Record) -> Record:
    """An example's row, from those of its parts. Most have one part."""
    row = dict(parts[0])
    statistics = [each for part in parts for each in part["statistics"]]
    loss, weight = map(math.fsum, zip(*(each.values for each in statistics if each.score == "loss"), strict=True))
    wrong, _, explanation = (row.pop(key) for key in ("wrong", "statistics", "explanation"))
    row |= {"loss": loss / weight if weight else None, "wrong": wrong} | slices
    return row | {"statistics": json.dumps(statistics), "explanation": explanation}


def _slices_of(feed: TaskFeed) -> Iterator[Record]:
    """Each row's cells in its task's `slices`. The token cache does not hold them, so the file is read again."""
    columns = feed.task.spec.slice_columns
    if not columns:
        return repeat({})
    return (
        dict(zip(map(slice_column, columns), row.slices, strict=True)) for row in replace(feed.rows, slices=columns)
    )
