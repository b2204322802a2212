"""What to do next about a task, for the top of the report: train longer or label more, and fix these rows."""

import shlex
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from lockstep import registry
from lockstep.addons.tables.writing import Record
from lockstep.feature import ScoredRun
from lockstep.scoring import task_of
from lockstep.tasks.base import Task, higher_is_better

History = Sequence[dict[str, float]]  # a run's logged rows

LATE = 2 / 3  # the share of the steps from which on a gain means that the score was still rising
GAIN = 0.005  # of the score, and of the loss, as a share of its value
NEARLY_PERFECT = 0.99
SURE = 0.9  # the probability of a wrong answer from which on the label is doubted
MOST_SUSPECTS = 0.2  # as a share of the rows. More of them show a weak model, and not wrong labels.
NAMED = 5  # rows in one sentence


class Step(NamedTuple):
    task: str
    action: str
    reason: str
    command: str = ""


class Trend(NamedTuple):
    before: float  # the best score until late in training
    after: float  # the last score
    score_improved: bool
    loss_fell: bool


def next_steps(
    task: Task, run: ScoredRun, histories: Sequence[History], errors: list[Record], suspects: list[Record]
) -> Iterator[Step]:
    """From the `histories` of the run or of its folds, the worst `errors` on validation, and the task's `suspects`."""
    scores = [
        values.get(task.metric)
        for split in ("val", "test")
        for name, values in run.metrics[split].items()
        if task_of(name) == task.name
    ]
    is_perfect = higher_is_better(task) and all((score or 0) >= NEARLY_PERFECT for score in scores)
    trend = _late_trend(task, histories)
    if not scores:
        remedy = "train again with folds=5" if "folds" in registry.addons() else "give it `val: 0.1`"
        yield Step(task.name, "Score it", f"It has no rows to be scored on. Give it a `test` set, or {remedy}.")
    elif trend and trend.score_improved and trend.loss_fell:
        reason = f"Its {task.metric} was still improving, from {trend.before:.3f} to {trend.after:.3f} near the end."
        longer = f"trainer.max_steps={2 * run.plan.steps}"
        yield Step(task.name, "Train longer", f"{reason} In a new folder, try twice the steps:", longer)
    elif task.reader(task.spec).annotation and not is_perfect:
        if not trend:
            reason = "More rows nearly always help. Whether more steps would is unknown, without several validations."
        elif trend.loss_fell:
            reason = f"Its {task.metric} had levelled off. Its loss still fell, so more steps may help too."
        else:
            reason = "Its loss on validation had stopped falling, so more rows should help more than more steps."
        yield Step(task.name, "Label more", reason, _select_command(task, run))

    if 0 < len(suspects) <= MOST_SUSPECTS * task.survey.rows:
        reason = f"{len(suspects):,} labels may be wrong, and suspects.csv lists them. Begin with {_places(suspects)}."
        yield Step(task.name, "Fix these rows", reason)
    elif not suspects and (doubted := [error for error in errors if (error["probability"] or 0) >= SURE]):
        reason = f"The model is sure of another answer than the label in {_places(doubted)}. See the worst errors."
        yield Step(task.name, "Check these rows", reason)


def _validations(task: Task, history: History) -> list[tuple[float, float, float]]:
    """The step, the main score and the loss of each. Several sets count by their mean."""
    found = []
    for row in history:
        own = {key: value for key, value in row.items() if key.startswith(f"val/{task.name}/")}
        scores, losses = ([own[key] for key in own if key.endswith(f"/{name}")] for name in (task.metric, "loss"))
        if scores and losses:
            found.append((row["step"], fmean(scores), fmean(losses)))
    return found


def _late_trend(task: Task, histories: Sequence[History]) -> Trend | None:
    """How the last validation differs from the best until late in training. None if there was at most one.

    A few rows can move a score by chance, and the loss rises as soon as the model overfits. Folds count by their mean.
    """
    sign, ends = 1 if higher_is_better(task) else -1, []
    for history in histories:
        *earlier, (last_step, score, loss) = _validations(task, history) or [(0, 0, 0)]
        if not earlier:
            return None
        earlier = earlier[: 1 + sum(step < LATE * last_step for step, _, _ in earlier)]
        ends.append((sign * max(sign * each[1] for each in earlier), score, min(each[2] for each in earlier), loss))
    before, after, loss_before, loss_after = map(fmean, zip(*ends, strict=True))
    improved = sign * (after - before) > GAIN * abs(before)
    return Trend(before, after, improved, loss_before - loss_after > GAIN * abs(loss_before))


def _select_command(task: Task, run: ScoredRun) -> str:
    if "select" not in registry.addons():
        return ""
    from lockstep.addons.select.method import can_select_for

    words = [f"run_dir={run.dir}", f"name={task.name}", "input=UNLABELLED.csv", "output=next.csv", "rows=150"]
    return f"lockstep select {shlex.join(words)}" if can_select_for(task) else ""


def _places(rows: list[Record]) -> str:
    """Their lines, by file."""
    lines: dict[str, list[str]] = {}
    for row in rows[:NAMED]:
        lines.setdefault(row["file"], []).append(str(row["line"]))
    return "; ".join(f"{file}, line{'s' * (len(own) > 1)} {', '.join(own)}" for file, own in lines.items())
