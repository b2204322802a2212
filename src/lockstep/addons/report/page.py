"""`report.html`: one file with no scripts and no links, so it reads offline."""

import base64
import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from lockstep.addons.analysis.display import intervals_of, worst_first
from lockstep.addons.analysis.explainer import explainer_of
from lockstep.addons.analysis.summary import recorded_splits
from lockstep.addons.analysis.table import PREDICTIONS, Table
from lockstep.addons.report import plots
from lockstep.addons.report.advice import advice_on
from lockstep.addons.report.next_steps import History, Step, next_steps
from lockstep.addons.tables.writing import Record
from lockstep.data.doubts import doubts_about
from lockstep.data.feeds import TaskFeed
from lockstep.data.loading import Feeds
from lockstep.feature import ScoredRun
from lockstep.files import write_text
from lockstep.score_table import ScoreTable
from lockstep.scoring import task_of
from lockstep.tasks.base import Task, higher_is_better
from lockstep.terminal import as_range, figure

MATRIX_LABELS = 20
MAX_POINTS = 400
MAX_TEXT = 400  # characters of a quoted text
SHOWN_SUSPECTS = 25
WORST_ERRORS = 10
CURVE_POINTS = 100
MIN_CURVE_ROWS = 20


def write_report(
    run_dir: Path,
    metrics: dict[str, Any],
    splits: Mapping[str, Feeds],
    run: ScoredRun,
    suspects: Sequence[Record] | None = None,
    histories: Sequence[History] = (),
) -> None:
    """Write `report.html` to `run_dir`, which already holds `config.yaml` and the tables of the scored `splits`.

    A cross-validation has `suspects`, the likeliest first, and the `histories` of its folds.
    """
    tasks = run.scorer.network.tasks
    sets = [
        _details(run_dir, metrics, split, name, feed, tasks[task_of(name)])
        for split, feeds in splits.items()
        for name, feed in feeds.items()
    ]
    steps: list[Step] = []
    for name in run.data.settings.tasks:
        errors = [error for each in sets if each["key"] == ("val", name) for error in each["errors"]]
        own = [row for row in suspects or () if row["task"] == name]
        steps += next_steps(tasks[name], run, histories or [run.history], errors, own)
    environment = Environment(
        loader=PackageLoader("lockstep.addons.report", "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["image"] = lambda svg: "data:image/svg+xml;base64," + base64.b64encode(svg).decode()
    environment.filters |= {"figure": figure, "as_range": as_range, "short": _short}
    page = environment.get_template("report.html.jinja").render(
        name=run_dir.name,
        metrics=metrics,
        steps=steps,
        scores=_scores(metrics, tasks),
        notes=ScoreTable(metrics, tasks).notes(),
        sets=sets,
        rejection=_rejections(metrics),
        doubts=[f"{task.name}: {doubt.finding}." for task in tasks.values() for doubt in doubts_about(task)],
        suspects=suspects and suspects[:SHOWN_SUSPECTS],
        all_suspects=len(suspects or ()),
        training=_training(run),
        settings=(run_dir / "config.yaml").read_text(encoding="utf-8"),
    )
    write_text(run_dir / "report.html", page)


def _rejections(metrics: dict[str, Any]) -> tuple[list[str], list[list[str]], list[str]]:
    """Columns, rows and notes. Only the add-on `confidence` writes their section."""
    if "rejection" not in metrics:
        return [], [], []
    from lockstep.addons.confidence.display import rejection_table

    return rejection_table(metrics)


def _scores(metrics: dict[str, Any], tasks: Mapping[str, Task]) -> list[dict[str, Any]]:
    """A row for each set: its main score, and the others."""
    rows = []
    for name, split, values in ScoreTable(metrics, tasks).sets():
        task, intervals = tasks[task_of(name)], intervals_of(metrics, split, name)
        scores = {key: (value, intervals.get(key)) for key, value in values.items() if key != "examples"}
        value, interval = scores.pop(task.metric, (None, None))
        is_share = higher_is_better(task) and interval and 0 <= interval[0] <= interval[1] <= 1
        row = {"name": name, "split": split, "examples": values["examples"], "metric": task.metric}
        rows.append(row | {"value": value, "interval": interval, "is_share": is_share, "others": scores})
    return rows


def _details(run_dir: Path, metrics: dict[str, Any], split: str, name: str, feed: TaskFeed, task: Task) -> Record:
    """What the page shows of one set. Its errors are those that the saved thresholds make."""
    title, key = f"{name} ({split})", (split, task.name)
    interval = intervals_of(metrics, split, name).get(task.metric)
    answers = metrics.get("rejection", {}).get(split, {}).get(name, {})
    chosen = (answers["answered"], answers["accuracy"]) if answers.get("answered") else None
    recorded = recorded_splits(metrics, split, name)
    split, is_tuned = recorded[-1], len(recorded) > 1
    table, explainer = Table(run_dir / PREDICTIONS, split, name), explainer_of(task)
    confusions, curve = _confusions(table, task), _accuracy_by_share(table)
    labels, slices = (metrics[section].get(split, {}).get(name, {}) for section in ("labels", "slices"))
    return {
        "key": key,
        "title": title,
        "metric": task.metric,
        "unit": explainer.unit,
        "curve": curve and plots.accuracy_by_share(curve, chosen),
        "slices": {column: worst_first(values, task) for column, values in slices.items()},
        "label_scores": sorted(labels.items(), key=lambda item: item[1]["f1"]),
        "thresholds": explainer.thresholds(),
        "is_tuned": is_tuned,
        "calibration": getattr(task, "calibration", None),
        "errors": _quoted_errors(worst_errors(table), feed, task),
        "advice": list(advice_on(title, feed, interval, labels, confusions)),
        **_matrix(confusions),
    }


def _confusions(table: Table, task: Task) -> Counter[tuple[str, str]]:
    """By true and predicted label."""
    explainer, confusions = explainer_of(task), Counter[tuple[str, str]]()
    for row in table.explained_rows() if task.labels else ():
        if "truth" in row:
            confusions.update(explainer.confusions(row["truth"], row["prediction"]))
    return confusions


def _accuracy_by_share(table: Table) -> list[tuple[float, float]]:
    """For a task with a `confidence`: if it answers only its surest rows, their share and the accuracy on them."""
    if "confidence" not in table.columns or len(table) < MIN_CURVE_ROWS:
        return []
    confidence = np.array([*table.cells("confidence")], float)
    is_right = (row["truth"] == row["prediction"] for row in table.explained_rows())  # also if it would abstain
    right = np.fromiter(is_right, bool)[np.argsort(-confidence, kind="stable")]
    answered = np.unique(np.linspace(0, len(right), CURVE_POINTS + 1).round().astype(int))
    answered = answered[answered >= MIN_CURVE_ROWS / 2]
    return list(zip((answered / len(right)).tolist(), (right.cumsum()[answered - 1] / answered).tolist(), strict=True))


def worst_errors(table: Table) -> list[Record]:
    wrong = (row for row in table.explained_rows() if row["wrong"])
    return heapq.nlargest(WORST_ERRORS, wrong, key=lambda row: row["loss"] or 0.0)


def _quoted_errors(worst: list[Record], feed: TaskFeed, task: Task) -> list[dict[str, Any]]:
    """Their texts come from the file again, as they were written."""
    explainer, wanted = explainer_of(task), {mistake["row"] for mistake in worst}
    docs = {index: doc for index, doc in enumerate(islice(feed.docs, max(wanted, default=-1) + 1)) if index in wanted}
    errors = []
    for mistake in worst:
        quote = explainer.quote(docs[mistake["row"]], mistake["truth"], mistake["prediction"])
        errors.append(
            {
                "file": mistake["file"],
                "line": mistake["line"],
                "probability": mistake["probability"],
                "text": _short(quote.text),
                "true": [piece._replace(text=_short(piece.text)) for piece in quote.true],
                "predicted": [piece._replace(text=_short(piece.text)) for piece in quote.predicted],
            }
        )
    return errors


def _training(run: ScoredRun) -> dict[str, Any]:
    """The curves of each task, and the planned and the real mix."""
    steps = sum(run.audit["steps"].get(task, 0) for task in run.plan.tasks)  # without the tasks that join these
    planned = run.plan.mean_shares()
    mix = {"planned": list(planned.values()), "real": [run.audit["steps"].get(task, 0) / steps for task in planned]}
    tasks = []
    for name, feed in run.data.splits["train"].items():
        charts = _charts(run, name, feed.task.metric)
        tasks.append({"name": name, "kind": feed.task.spec.kind, "rows": len(feed), "charts": charts})
    bars = plots.paired_bars("Share of steps", list(planned), mix)
    return {"steps": steps, "audit": run.audit, "mix": bars, "tasks": tasks}


def _short(value: Any) -> str:
    if isinstance(value, float):
        return figure(value)
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if len(text) <= MAX_TEXT else text[:MAX_TEXT] + "…"


def _charts(run: ScoredRun, task: str, metric: str) -> dict[str, bytes]:
    sets = [name for name in run.data.splits["val"] if task_of(name) == task]

    def points(key: str) -> list[tuple[float, float]]:
        found = [(row["step"], row[key]) for row in run.history if key in row]
        return found[:: len(found) // MAX_POINTS + 1]

    def validation(score: str) -> plots.Series:
        return {f"validation{name.removeprefix(task)}": points(f"val/{name}/{score}") for name in sets}

    series = {"loss": {"training": points(f"train/{task}/loss"), **validation("loss")}}
    if sets and metric != "loss":
        series[metric] = dict(validation(metric))
    return {title: plots.curves(title, lines, run.metrics["step"]) for title, lines in series.items()}


def _matrix(confusions: Counter[tuple[str, str]]) -> dict[str, Any]:
    """With many labels, only those that are confused most."""
    totals: Counter[str] = Counter()
    for (true, _), count in confusions.items():
        totals[true] += count
    every = sorted({label for pair in confusions for label in pair})
    commonest = sorted(confusions, key=lambda pair: (-confusions[pair], pair))
    confused = [label for pair in commonest if pair[0] != pair[1] for label in pair]
    labels = sorted(list(dict.fromkeys([*confused, *every]))[:MATRIX_LABELS])
    rows = [[(confusions[a, b], confusions[a, b] / max(1, totals[a])) for b in labels] for a in labels]
    return {"labels": labels, "hidden": len(every) - len(labels), "matrix": rows}
