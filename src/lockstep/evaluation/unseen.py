"""Scores without the rows that a set shares with training, from the logits of the whole set."""

from collections.abc import Callable

import torch
from torch import Tensor

from lockstep.data.loading import Feeds
from lockstep.evaluation.scoreboard import Scoreboard
from lockstep.evaluation.selection import Scores
from lockstep.mixing import MicroBatch
from lockstep.tasks.batch import Batch


class UnseenScoreboard:
    """Covers those of `feeds` that share rows with training. A task of an earlier release has no such scores.

    Args:
        feeds: The sets that are being scored.
        new_board: Makes a `Scoreboard` for some of their names.
    """

    def __init__(self, feeds: Feeds, new_board: Callable[[list[str]], Scoreboard]) -> None:
        self.shared = {name: feed.shared for name, feed in feeds.items() if feed.shared and not feed.task.spec.release}
        self.board = new_board([name for name, rows in self.shared.items() if len(rows) < len(feeds[name])])

    def update(self, batch: MicroBatch, logits: Tensor) -> None:
        if (task := self.board.tasks.get(batch.task)) is None:
            return
        kept = [place for place, row in enumerate(batch.ids) if row not in self.shared[batch.task]]
        if not kept:  # a stand-in, so that this rank stays in step
            return self.board.update(batch._replace(ids=[], scale=0.0), logits)
        by_example = logits.split(task.rows_per_example(batch.data))
        ids, data = [batch.ids[place] for place in kept], Batch([batch.data.examples[place] for place in kept])
        self.board.update(batch._replace(ids=ids, data=data), torch.cat([by_example[place] for place in kept]))

    def compute(self) -> Scores:
        return {name: {"examples": 0} for name in self.shared} | self.board.compute()
