"""How a ranking task's mistakes are counted and shown."""

from typing import Any

import numpy as np

from lockstep.addons.analysis.explainer import Explainer, Piece, Quote
from lockstep.addons.search.ranking import Ranking
from lockstep.doc import Doc


class RankingExplainer(Explainer):
    task: Ranking

    def items(self, doc: Doc) -> set[tuple[str, Any]]:
        return {(self.task.answer(doc), None)}

    def is_wrong(self, truth: Doc, predicted: Doc) -> bool:
        grades = self.task.grades(truth)
        return grades[np.argmax(self.task.grades(predicted))] < max(grades)

    def quote(self, doc: Doc, truth: Any, prediction: Any) -> Quote:
        """The query, with its best candidate and the one that was chosen."""
        best, chosen = ((doc.candidates or [])[self.task.labels.ids.get(side, side)] for side in (truth, prediction))
        return Quote(doc.texts[0], [Piece(best.text)], [Piece(chosen.text)])
