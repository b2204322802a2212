"""The tables of scores and of slices, from what `metrics.json` holds."""

import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Protocol, runtime_checkable

from lockstep.evaluation.selection import TUNED, UNSEEN
from lockstep.tasks.base import Task
from lockstep.tasks.scores import higher_is_better
from lockstep.terminal import as_range, figure, show_table

log = logging.getLogger(__name__)

WORST_SLICES = 5  # of each column


@runtime_checkable
class ExplainsScores(Protocol):
    def note_on_scores(self) -> str | None:
        """What a reader of this task's scores must know. It stands below their table."""


def scored_splits(metrics: Mapping[str, Any]) -> list[str]:
    """The keys of `metrics.json` that hold the scores of sets."""
    splits = {split + ending for split in ("train", "val", "test") for ending in ("", TUNED, UNSEEN)}
    return [key for key in metrics if key in splits]


def score_table(metrics: Mapping[str, Any], tasks: Iterable[Task]) -> tuple[list[str], list[list[str]]]:
    """Columns and rows, from what `metrics.json` holds. The last column has the interval of each task's main score."""
    sets = [(name, split, values) for split in scored_splits(metrics) for name, values in metrics[split].items()]
    keys = list(dict.fromkeys(key for *_, values in sets for key in values))
    main_scores, rows = {task.name: task.metric for task in tasks}, []
    for name, split, values in sets:
        main = main_scores.get(name.partition("/")[0])
        bounds = metrics.get("intervals", {}).get(split, {}).get(name, {}).get(main)
        figures = [figure(values[key]) if key in values else "" for key in keys]
        rows.append([name, split, *figures, f"{main} {as_range(bounds)}" if bounds else ""])
    return ["task", "split", *keys, "95% interval"], rows


def score_notes(metrics: Mapping[str, Any], tasks: Iterable[Task] = ()) -> list[str]:
    """What a reader of `score_table` must know: which scores flatter the model, and what the `tasks` add."""
    notes = [
        f"{split} uses the saved thresholds, which were tuned on these same rows, so it is optimistic. "
        f"{split.removesuffix(TUNED)} does not use them."
        for split in scored_splits(metrics)
        if split.endswith(TUNED)
    ]
    for split in ("val", "test"):
        for name, unseen in metrics.get(split + UNSEEN, {}).items():
            rows = metrics[split][name]["examples"]
            shared = f"{rows - unseen['examples']:,} of its {rows:,} {split} rows"
            notes.append(f"{name} shares {shared} with the training data. {split}{UNSEEN} leaves them out.")
    return notes + [note for task in tasks if isinstance(task, ExplainsScores) and (note := task.note_on_scores())]


def show_scores(metrics: Mapping[str, Any], tasks: Collection[Task]) -> None:
    columns, rows = score_table(metrics, tasks)
    if rows:
        title = f"Scores of the saved model (step {metrics['step']})"
        if "folds" in metrics:
            title = f"Scores over {metrics['folds']} folds, each row by the model that did not train on it"
        show_table(title, columns, rows, text_columns=2)
        for note in score_notes(metrics, tasks):
            log.info(note)


def show_slices(metrics: Mapping[str, Any], tasks: Mapping[str, Task]) -> None:
    """The slices with the worst main score. The report and `metrics.json` have them all."""
    rows = []
    for split, sets in metrics["slices"].items():
        for name, columns in sets.items():
            task = tasks[name.partition("/")[0]]
            for column, slices in columns.items():
                for value, scores in worst_first(slices, task)[:WORST_SLICES]:
                    score = f"{task.metric} {figure(scores.get(task.metric))}"
                    rows.append([name, split, column, value[:40], figure(scores["examples"]), score])
    if rows:
        show_table("The weakest slices", ["task", "split", "column", "value", "examples", "score"], rows, 4)


def worst_first(slices: Mapping[str, dict[str, Any]], task: Task) -> list[tuple[str, dict[str, Any]]]:
    """Slices and their scores, by the task's main score. Those where it is undefined come last."""
    defined = [item for item in slices.items() if item[1].get(task.metric) is not None]
    defined.sort(key=lambda item: item[1][task.metric], reverse=not higher_is_better(task))
    return defined + [item for item in slices.items() if item[1].get(task.metric) is None]
