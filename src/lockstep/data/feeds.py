"""A task's examples, from the token cache or from a stream."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from lockstep.data.cache import TokenFile
from lockstep.data.selection import Selection
from lockstep.errors import InputError
from lockstep.mixing.feeds import Feed, GlobalBatch
from lockstep.mixing.plan import Draw
from lockstep.readers.rows import Row
from lockstep.seeds import generator_for, seed_for
from lockstep.tasks.base import Survey, Task
from lockstep.tasks.batch import Batch, Example


class TaskFeed(Feed):
    def __init__(self, task: Task, rows: Selection, survey: Survey) -> None:
        self.task, self.rows, self.survey = task, rows, survey

    def __len__(self) -> int:
        return self.survey.rows

    @property
    @abstractmethod
    def truncated(self) -> float:
        """The share of rows that `max_length` cuts."""

    def _collator(
        self, draw: Draw, ids: list[int], example_at: Callable[[int], Example]
    ) -> Callable[[Sequence[int]], Batch]:
        # Evaluation has no seed, so what `augment` does there never changes.
        key = ("evaluation",) if draw.seed is None else (draw.seed, self.task.name, draw.pass_index)

        def drawn(position: int) -> Example:
            example = self.task.augment(example_at(position), (*key, ids[position]))
            return replace(example, key=seed_for("dropout", *key, ids[position]))

        return lambda positions: Batch([drawn(position) for position in positions])


class CachedFeed(TaskFeed):
    def __init__(self, task: Task, rows: Selection, survey: Survey, file: TokenFile) -> None:
        super().__init__(task, rows, survey)
        self.file = file

    @property
    def truncated(self) -> float:
        return self.file.truncated / len(self)

    def load(self, draw: Draw) -> GlobalBatch:
        ids = draw.ids.tolist()
        collate = self._collator(draw, ids, lambda position: self.file[ids[position]])
        return GlobalBatch(ids, self.file.tokens[ids].tolist(), math.fsum(self.file.weights[ids]), collate)


class StreamFeed(TaskFeed):
    """Reads forwards, one shuffle buffer at a time, and tokenises only the steps that it is asked for.

    Every process follows the same order and takes its own part, as with cached data. So no rank runs
    dry, and the position in the stream follows from the step.
    """

    def __init__(self, task: Task, rows: Selection, survey: Survey) -> None:
        super().__init__(task, rows, survey)
        self._size = task.spec.shuffle_buffer
        self._at: tuple[float, int] = (math.inf, 0)  # the pass and the number of the buffer that is held
        self._buffer: list[tuple[int, Row]] = []
        self._reader: Iterator[tuple[int, Row]] = iter(())

    @property
    def truncated(self) -> float:
        sample = self.task.encode(list(islice(self.rows, 256)))
        return sum(example.truncated for example in sample) / len(sample)

    def load(self, draw: Draw) -> GlobalBatch:
        drawn = [self._fill(draw, place // self._size)[place % self._size] for place in range(draw.start, draw.stop)]
        ids, rows = [index for index, _ in drawn], [row for _, row in drawn]
        examples = self.task.encode(rows)
        for example, row in zip(examples, rows, strict=True):
            example.file, example.line = row.file, row.line
        costs, count = [len(example.ids) for example in examples], math.fsum(e.weight for e in examples)
        return GlobalBatch(ids, costs, count, self._collator(draw, ids, examples.__getitem__))

    def _fill(self, draw: Draw, number: int) -> list[tuple[int, Row]]:
        held_pass, held = self._at
        if (draw.pass_index, number) == self._at:
            return self._buffer
        if draw.pass_index != held_pass or number < held:
            self._reader, held = enumerate(self.rows), -1
        skip, size = (number - held - 1) * self._size, min(self._size, len(self) - number * self._size)
        buffer = list(islice(self._reader, skip, skip + size))
        if len(buffer) < size:
            raise InputError(
                f"{self.rows.source} ended before row {len(self):,}: it has changed, "
                f"or tasks.{self.task.name}.rows is too high."
            )
        if draw.seed is not None:
            generator_for(draw.seed, "order", draw.task, draw.pass_index, number).shuffle(buffer)
        self._at, self._buffer = (draw.pass_index, number), buffer
        return buffer
