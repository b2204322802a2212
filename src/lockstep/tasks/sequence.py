"""The encoding shared by kinds that give one answer for a text or a pair."""

from abc import abstractmethod
from collections.abc import Sequence

from lockstep.readers.rows import Row
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Example


class SequenceTask(Task):
    """The head returns one row of logits per example."""

    @abstractmethod
    def target(self, row: Row) -> tuple[list[float], float]:
        """A labelled row's target and weight."""

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        texts = len(self.spec.text_columns)
        room = self.max_length - self.tokenizer.special_tokens(texts)
        columns = [self.tokenizer.pieces([row.values[column] for row in rows]) for column in range(texts)]
        examples = []
        for row, *pieces in zip(rows, *columns, strict=True):
            target, weight = ([], 1.0) if row.values[-1] is None else self.target(row)
            truncated = sum(map(len, pieces)) > room
            window = self.tokenizer.window(*longest_first(pieces, room))
            examples.append(Example.of([window], target, weight, truncated).weighted(row.weight))
        return examples


def longest_first(pieces: list[list[int]], room: int) -> list[list[int]]:
    """Cut as `transformers` does, so that an exported model sees the same tokens."""
    if len(pieces) == 1:
        return [pieces[0][:room]]
    first, second = pieces
    if len(first) + len(second) <= room:
        return pieces
    kept = min(len(first), len(second), room // 2)
    if len(first) <= len(second):
        return [first[:kept], second[: room - kept]]
    return [first[: room - kept], second[:kept]]
