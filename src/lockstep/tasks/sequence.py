"""The encoding shared by kinds that give one answer for a text or a pair."""

from abc import abstractmethod
from collections.abc import Sequence

from lockstep.readers.rows import Row
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Example


class SequenceTask(Task):
    """The head returns one row of logits per example, however many windows it fills."""

    can_truncate = True

    @abstractmethod
    def target(self, row: Row) -> tuple[list[float], float]:
        """A labelled row's target and weight."""

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        texts = len(self.spec.text_columns)
        columns = [self.tokenizer.pieces([row.values[column] for row in rows]) for column in range(texts)]
        examples = []
        for row, *pieces in zip(rows, *columns, strict=True):
            target, weight = ([], 1.0) if row.values[-1] is None else self.target(row)
            examples.append(Example.of_texts([self.windows(*pieces)], target, weight).weighted(row.weight))
        return examples
