"""The rejections in the terminal, and the note on tuned scores."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lockstep.addons.confidence.calibration import TUNED
from lockstep.terminal import as_range, figure, show_table

if TYPE_CHECKING:
    from lockstep.score_table import ScoreTable
else:
    ScoreTable = object  # the registry mixes `Rejections` into it

log = logging.getLogger(__name__)

REJECTION_TITLES = {
    "answered": "answered",
    "accuracy": "accuracy of the answers",
    "interval": "95% interval",
    "out_of_scope": "out of scope",
    "rejected": "rejected",
    "auroc": "AUROC",
}


class Rejections(ScoreTable):
    def notes(self) -> list[str]:
        own = [
            f"{split} uses the saved thresholds, which were tuned on these same rows, so it is optimistic. "
            f"{split.removesuffix(TUNED)} does not use them."
            for split in self.metrics
            if split.endswith(TUNED)
        ]
        return own + super().notes()

    def show_details(self) -> None:
        super().show_details()
        columns, rows, notes = rejection_table(self.metrics)
        if rows:
            show_table("Answers and rejections", columns, rows, text_columns=2)
        for note in notes:
            log.info(note)


def rejection_table(metrics: Mapping[str, Any]) -> tuple[list[str], list[list[str]], list[str]]:
    """Columns, rows and notes."""
    sets = [(name, split, each) for split, sets in metrics.get("rejection", {}).items() for name, each in sets.items()]
    keys = [key for key in REJECTION_TITLES if any(key in figures for *_, figures in sets)]
    rows, notes = [], []
    for name, split, figures in sets:
        cells = [(as_range if key == "interval" else figure)(figures[key]) if key in figures else "" for key in keys]
        rows.append([name, split, *cells])
        names = {"rows": f"these {split} rows", "out_of_scope": "these out-of-scope texts"}
        if seen := " and ".join(names[key] for key in figures.get("fitted_on", ())):
            notes.append(f"{name}: the threshold was fitted on {seen}, so the figures for them are optimistic.")
    return ["task", "split", *(REJECTION_TITLES[key] for key in keys)], rows, notes
