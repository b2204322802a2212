"""Which rows of a spans task are suspect."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from lockstep.addons.analysis.marked_text import MarkExplainer
from lockstep.addons.spans.pairs import Pairs
from lockstep.model.inference import ScoredBatch


class SpanExplainer(MarkExplainer):
    def suspicions(self, scored: ScoredBatch, logits: Tensor, places: Sequence[int]) -> list[float | None]:
        """That of the span which the model disagrees with most, whether the row has it or lacks it."""
        batch = scored.data
        owners, lowest = np.repeat(np.arange(batch.size), batch.windows_per_example), np.ones(batch.size)
        for group, true in batch.loss_inputs(self.task):
            windows = group.windows[true.ranges[true.types.nonzero()[0], 0]]
            np.minimum.at(lowest, owners[windows], Pairs(logits, group, batch).probabilities(true))
        of_extra = (self.probability(self.truth(batch.examples[at].doc), scored.docs[at], logits) for at in places)
        return [max(extra or 0.0, 1 - float(lowest[at])) for at, extra in zip(places, of_extra, strict=True)]
