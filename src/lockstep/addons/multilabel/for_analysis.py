"""How a multilabel task's mistakes are counted and shown."""

from torch import Tensor

from lockstep.addons.analysis.explainer import Explainer
from lockstep.addons.multilabel.task import Multilabel
from lockstep.doc import Doc
from lockstep.tasks.batch import Batch, Example


class MultilabelExplainer(Explainer):
    task: Multilabel

    def thresholds(self) -> dict[str, float]:
        return self.task.thresholds

    def truth(self, doc: Doc) -> Doc:
        return self.task.true_doc(doc)

    def suspicion(self, example: Example, logits: Tensor, predicted: Doc) -> float:
        """That of the label that the model disagrees with most, be it given or left out."""
        return float(abs(self.task.probabilities(logits).numpy() - self.task.marks(Batch([example]))).max())

    def probability(self, truth: Doc, predicted: Doc, logits: Tensor) -> float | None:
        scores = dict(zip(self.task.labels, self.task.probabilities(logits)[0].tolist(), strict=False))
        found = set(predicted.label_names())
        wrong = (set(truth.label_names()) ^ found) & scores.keys()
        return max((scores[label] if label in found else 1 - scores[label] for label in wrong), default=None)
