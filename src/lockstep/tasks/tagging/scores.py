"""Scores over sentences of tags. They take names, so that a tag outside the model's own still counts."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics import Metric

from lockstep.readers.rows import Tags
from lockstep.tasks.scores import Mean
from lockstep.tasks.tagging.schemes import entities

Sentences = Sequence[Sequence[str]]


class TagAccuracy(Mean):
    def update(self, predicted: Sentences, true: Sentences) -> None:  # type: ignore[override]
        pairs = zip(predicted, true, strict=True)
        super().update(torch.tensor([a == b for pair in pairs for a, b in zip(*pair, strict=True)]).double())


class TagF1(Metric):
    """Over whole entities if `by_entity`, in characters where the data has spans. Otherwise over words.

    Over words with two tags, it is the `positive` one's.
    """

    higher_is_better = True
    plot_lower_bound, plot_upper_bound = 0.0, 1.0
    counts: Tensor

    def __init__(self, tags: Sequence[str], by_entity: bool, positive: int = 1) -> None:
        super().__init__()
        self.by_entity, self.positive = by_entity, positive
        self.columns = {tag: column for column, tag in enumerate(tags)}
        # Rows: right, predicted, true. Columns: one per tag, then one for all unseen tags.
        self.add_state("counts", torch.zeros(3, len(tags) + 1, dtype=torch.long), dist_reduce_fx="sum")

    def _items(self, tags: Sequence[str]) -> set[tuple[int, object]]:
        """What has to be found in a sentence, each with the column that it counts in."""
        if self.by_entity:
            return {(0, entity) for entity in (tags.spans if isinstance(tags, Tags) else entities(tags))}
        return {(self.columns.get(tag, -1), position) for position, tag in enumerate(tags)}

    def update(self, predicted: Sentences, true: Sentences) -> None:
        tally: Counter[tuple[int, int]] = Counter()
        for found, wanted in zip(map(self._items, predicted), map(self._items, true), strict=True):
            for row, items in enumerate((found & wanted, found, wanted)):
                tally.update((row, column) for column, _ in items)
        for cell, count in tally.items():
            self.counts[cell] += count

    def compute(self) -> Tensor:
        right, predicted, true = self.counts.double()
        scores = 2 * right / (predicted + true)
        return scores[self.positive] if len(self.columns) == 2 and not self.by_entity else scores.nanmean()
