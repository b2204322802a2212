"""Which rows of a spans task are suspect."""

from torch import Tensor

from lockstep.addons.analysis.marked_text import MarkExplainer
from lockstep.addons.spans.pairs import Pairs
from lockstep.doc import Doc
from lockstep.tasks.batch import Batch, Example


class SpanExplainer(MarkExplainer):
    def suspicion(self, example: Example, logits: Tensor, predicted: Doc) -> float | None:
        """That of the span which the model disagrees with most, whether the row has it or lacks it."""
        batch = Batch([example])
        of_truth = (
            each
            for group, true in batch.loss_inputs(self.task)
            for each in Pairs(logits, group, batch).probabilities(true)
        )
        return max(self.probability(self.truth(example.doc), predicted, logits) or 0.0, 1 - min(of_truth, default=1.0))
