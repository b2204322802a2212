"""The intervals and the slices in the terminal."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lockstep.scoring import task_of
from lockstep.tasks.base import Task, higher_is_better
from lockstep.terminal import as_range, figure, show_table

if TYPE_CHECKING:
    from lockstep.score_table import ScoreTable
else:
    ScoreTable = object  # the registry mixes `IntervalsAndSlices` into it

WORST_SLICES = 5  # of each column


class IntervalsAndSlices(ScoreTable):
    def further_cells(self, name: str, split: str) -> dict[str, str]:
        """The interval of the task's main score."""
        task, intervals = self.tasks.get(task_of(name)), intervals_of(self.metrics, split, name)
        cell = f"{task.metric} {as_range(intervals[task.metric])}" if task and task.metric in intervals else ""
        return super().further_cells(name, split) | {"95% interval": cell}

    def show_details(self) -> None:
        super().show_details()
        _show_slices(self.metrics, self.tasks)


def intervals_of(metrics: Mapping[str, Any], split: str, name: str) -> dict[str, list[float]]:
    """Those of one set, by score."""
    return metrics.get("intervals", {}).get(split, {}).get(name, {})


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
