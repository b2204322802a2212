"""The note under the scores of a cross-validation."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lockstep.score_table import ScoreTable
else:
    ScoreTable = object  # the registry mixes `NoteOnFolds` into it


class NoteOnFolds(ScoreTable):
    def notes(self) -> list[str]:
        if "folds" not in self.metrics:
            return super().notes()
        own = (
            f"val is a cross-validation in {self.metrics['folds']} folds: each training row is scored by the model "
            "that did not train on it, and without any tuned thresholds."
        )
        return [own, *super().notes()]
