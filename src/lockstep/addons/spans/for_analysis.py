"""Which rows of a spans task are suspect."""

from torch import Tensor

from lockstep.addons.analysis.marked_text import MarkExplainer
from lockstep.addons.spans.pairs import pairs_in
from lockstep.addons.spans.task import spans_in_windows
from lockstep.doc import Doc
from lockstep.tasks.batch import Batch, Example


class SpanExplainer(MarkExplainer):
    def suspicion(self, example: Example, logits: Tensor, predicted: Doc) -> float | None:
        """That of the span which the model disagrees with most, whether the row has it or lacks it."""
        batch = Batch([example])
        of_truth = (each for pairs in pairs_in(logits, batch) for each in pairs.probabilities(spans_in_windows(batch)))
        return max(self.probability(self.truth(example.doc), predicted, logits) or 0.0, 1 - min(of_truth, default=1.0))
