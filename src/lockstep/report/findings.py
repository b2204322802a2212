"""Score a saved model, and note on the way what it confuses and where it is most wrong."""

import heapq
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from lockstep.data.loading import Loading
from lockstep.data.prepare import Splits
from lockstep.distributed.ranks import Ranks
from lockstep.mixing import MicroBatch
from lockstep.model.inference import infer
from lockstep.model.network import Network
from lockstep.model.scoreboard import Scoreboard
from lockstep.model.selection import Scores
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch

WORST = 10


class Mistake(NamedTuple):
    loss: float
    row: int
    truth: Any
    prediction: Any


@dataclass
class Findings:
    confusions: Counter[tuple[str, str]] = field(default_factory=Counter)  # (true, predicted)
    worst: list[Mistake] = field(default_factory=list)

    def add(self, task: Task, batch: MicroBatch, logits: Tensor) -> None:
        examples = batch.data.examples
        truths = [task.truth(example) for example in examples] if batch.ids else []
        if not truths or None in truths:
            return
        sizes = [len(example.lengths if task.head == "sequence" else example.picks) for example in examples]
        predictions = [decoded["prediction"] for decoded in task.decode(logits, batch.data)]
        for row, example, own, truth, prediction in zip(
            batch.ids, examples, logits.split(sizes), truths, predictions, strict=True
        ):
            if task.head == "token" and task.labels:
                self.confusions.update(zip(truth, prediction, strict=True))
            elif task.labels and isinstance(truth, str):
                self.confusions[truth, prediction] += 1
            if truth != prediction:
                self.worst.append(Mistake(float(task.loss(own, Batch([example]))), row, truth, prediction))
        self.worst = heapq.nlargest(WORST, self.worst)

    @classmethod
    def merged(cls, parts: list["Findings"]) -> "Findings":
        worst = heapq.nlargest(WORST, (mistake for part in parts for mistake in part.worst))
        return cls(sum((part.confusions for part in parts), Counter()), worst)


def examine(
    network: Network, splits: Splits, loading: Loading, precision: str, ranks: Ranks, beat: Callable[[str], None]
) -> tuple[dict[str, Scores], Mapping[str, Findings]]:
    """The scores of each split, and on rank 0 the findings of each validation set. `beat` hears of each batch."""
    scores, findings = {}, {name: Findings() for name in splits.get("val", {})}
    for split, feeds in splits.items():
        board = Scoreboard(network.tasks, feeds, ranks, bool(loading.exact))
        for batch, logits in infer(network, loading.in_order(feeds), precision, loading.micro_batch_tokens):
            beat(f"scoring {split}, task {batch.task!r}")
            board.update(batch, logits)
            if split == "val":
                findings[batch.task].add(board.tasks[batch.task], batch, logits)
        scores[split] = board.compute()
    by_rank = ranks.gather(findings)
    return scores, {name: Findings.merged([each[name] for each in by_rank]) for name in findings}
