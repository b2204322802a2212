"""The tables of scores, slices and rejections, from what `metrics.json` holds."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

from lockstep.evaluation.selection import TUNED, UNSEEN, task_of
from lockstep.tasks.base import Task
from lockstep.tasks.scores import higher_is_better
from lockstep.terminal import as_range, figure, show_table

log = logging.getLogger(__name__)

WORST_SLICES = 5  # of each column
REJECTION_TITLES = {
    "answered": "answered",
    "accuracy": "accuracy of the answers",
    "interval": "95% interval",
    "out_of_scope": "out of scope",
    "rejected": "rejected",
    "auroc": "AUROC",
}


@runtime_checkable
class ExplainsScores(Protocol):
    def note_on_scores(self) -> str | None:
        """What a reader of this task's scores must know. It stands below their table."""


def scored_sets(metrics: Mapping[str, Any]) -> Iterator[tuple[str, str, dict[str, Any], dict[str, Any]]]:
    """Each set's name, split, scores and intervals."""
    splits = {split + ending for split in ("train", "val", "test") for ending in ("", TUNED, UNSEEN)}
    for split, sets in metrics.items():
        for name, scores in sets.items() if split in splits else ():
            yield name, split, scores, metrics.get("intervals", {}).get(split, {}).get(name, {})


def score_notes(metrics: Mapping[str, Any], tasks: Iterable[Task]) -> list[str]:
    """What a reader of the scores must know: which of them flatter the model, and what the `tasks` add."""
    notes = [
        f"{split} uses the saved thresholds, which were tuned on these same rows, so it is optimistic. "
        f"{split.removesuffix(TUNED)} does not use them."
        for split in metrics
        if split.endswith(TUNED)
    ]
    for split in ("val", "test"):
        for name, unseen in metrics.get(split + UNSEEN, {}).items():
            rows = metrics[split][name]["examples"]
            shared = f"{rows - unseen['examples']:,} of its {rows:,} {split} rows"
            notes.append(f"{name} shares {shared} with the training data. {split}{UNSEEN} leaves them out.")
    return notes + [note for task in tasks if isinstance(task, ExplainsScores) and (note := task.note_on_scores())]


def show_results(metrics: Mapping[str, Any], tasks: Mapping[str, Task]) -> None:
    show_scores(metrics, tasks.values())
    _show_slices(metrics, tasks)
    columns, rows, notes = rejection_table(metrics)
    if rows:
        show_table("Answers and rejections", columns, rows, text_columns=2)
    for note in notes:
        log.info(note)


def show_scores(metrics: Mapping[str, Any], tasks: Collection[Task]) -> None:
    """The last column has the interval of each task's main score."""
    if not (sets := list(scored_sets(metrics))):
        return
    keys = list(dict.fromkeys(key for _, _, scores, _ in sets for key in scores))
    main_scores, rows = {task.name: task.metric for task in tasks}, []
    for name, split, scores, intervals in sets:
        main = main_scores.get(task_of(name))
        figures = [figure(scores[key]) if key in scores else "" for key in keys]
        rows.append([name, split, *figures, f"{main} {as_range(intervals[main])}" if main in intervals else ""])
    title = f"Scores of the saved model (step {metrics['step']})"
    if "folds" in metrics:
        title = f"Scores over {metrics['folds']} folds, each row by the model that did not train on it"
    show_table(title, ["task", "split", *keys, "95% interval"], rows, text_columns=2)
    for note in score_notes(metrics, tasks):
        log.info(note)


def _show_slices(metrics: Mapping[str, Any], tasks: Mapping[str, Task]) -> None:
    """The slices with the worst main score. The report and `metrics.json` have them all."""
    rows = []
    for split, sets in metrics["slices"].items():
        for name, columns in sets.items():
            task = tasks[task_of(name)]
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
