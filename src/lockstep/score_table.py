"""The table of scores that ends a run, from what `metrics.json` holds."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

from lockstep.registry import extensible
from lockstep.scoring import UNSEEN
from lockstep.tasks.base import Task
from lockstep.tasks.spec import SETS
from lockstep.terminal import figure, show_table

log = logging.getLogger(__name__)


@runtime_checkable
class ExplainsScores(Protocol):
    def note_on_scores(self) -> str | None:
        """What a reader of this task's scores must know. It stands below their table."""


@extensible
class ScoreTable:
    """An add-on that adds a section to `metrics` extends this class, to show it."""

    def __init__(self, metrics: Mapping[str, Any], tasks: Mapping[str, Task]) -> None:
        self.metrics, self.tasks = metrics, tasks

    def sets(self) -> Iterator[tuple[str, str, dict[str, Any]]]:
        """Each set's name, split and scores."""
        for split, sets in self.metrics.items():
            for name, scores in sets.items() if split.partition("_")[0] in SETS else ():
                yield name, split, scores

    def further_cells(self, name: str, split: str) -> dict[str, str]:
        """The end of a set's row, by column."""
        return {}

    def notes(self) -> list[str]:
        """What a reader of the scores must know: which of them flatter the model, and what the tasks add."""
        notes = []
        if any(split.endswith(UNSEEN) for split in self.metrics):
            notes.append(f"A split that ends in {UNSEEN} leaves out the texts that the model has trained on.")
        explaining = (task for task in self.tasks.values() if isinstance(task, ExplainsScores))
        return notes + [note for task in explaining if (note := task.note_on_scores())]

    def show(self, title: str | None = None) -> None:
        """Log the table and its notes."""
        if not (sets := list(self.sets())):
            return
        keys = list(dict.fromkeys(key for _, _, scores in sets for key in scores))
        rows = []
        for name, split, scores in sets:
            further = self.further_cells(name, split)
            rows.append(
                [name, split, *(figure(scores[key]) if key in scores else "" for key in keys), *further.values()]
            )
        title = title or f"Scores of the saved model (step {self.metrics['step']})"
        show_table(title, ["task", "split", *keys, *further], rows, text_columns=2)
        for note in self.notes():
            log.info(note)

    def show_details(self) -> None:
        """Log any further tables, when the scores are new."""
