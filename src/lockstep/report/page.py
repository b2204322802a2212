"""`report.html`: one file with no scripts and no links, so it reads offline."""

import base64
from collections import Counter
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from lockstep.data.feeds import TaskFeed
from lockstep.data.prepare import Splits
from lockstep.evaluation.selection import task_of
from lockstep.files import write_text
from lockstep.mixing import Plan
from lockstep.report import plots
from lockstep.report.findings import Findings
from lockstep.terminal import figure, score_notes, score_table

MATRIX_LABELS = 20
MAX_POINTS = 400
MAX_TEXT = 400  # characters of a quoted text

History = list[dict[str, float]]


def write_report(
    run_dir: Path,
    metrics: dict[str, Any],
    history: History,
    audit: dict[str, Any],
    plan: Plan,
    splits: Splits,
    findings: Mapping[str, Findings],
) -> None:
    """Write `report.html`.

    Args:
        run_dir: The run's folder, which already holds `config.yaml`.
        metrics: The content of `metrics.json`.
        history: The logged values, a row per step that logged.
        audit: The content of `audit.json`.
        plan: The planned mix.
        splits: The data, from which the worst errors are quoted.
        findings: Each validation set's counts per label, confusions and worst errors.
    """
    steps = sum(audit["steps"].get(task, 0) for task in plan.tasks)  # without the tasks that join these
    planned = plan.mean_shares()
    mix = {"planned": list(planned.values()), "real": [audit["steps"].get(task, 0) / steps for task in planned]}
    tasks = []
    for name, feed in splits["train"].items():
        sets = [key for key in splits["val"] if task_of(key) == name]
        details = [_details(key, findings[key], splits["val"][key]) for key in sets]
        charts = _charts(name, feed.task.metric, sets, history, metrics["step"])
        tasks.append({"name": name, "kind": feed.task.spec.kind, "rows": len(feed), "charts": charts, "sets": details})
    environment = Environment(loader=PackageLoader("lockstep.report", "."), autoescape=True, undefined=StrictUndefined)
    environment.filters["image"] = lambda svg: "data:image/svg+xml;base64," + base64.b64encode(svg).decode()
    page = environment.get_template("report.html.jinja").render(
        name=run_dir.name,
        step=metrics["step"],
        steps=steps,
        scores=score_table(metrics),
        notes=score_notes(metrics, dict.fromkeys(feed.task for feeds in splits.values() for feed in feeds.values())),
        mix=plots.paired_bars("Share of steps", list(planned), mix),
        audit=audit,
        tasks=tasks,
        settings=(run_dir / "config.yaml").read_text(encoding="utf-8"),
    )
    write_text(run_dir / "report.html", page)


def _details(name: str, findings: Findings, feed: TaskFeed) -> dict[str, Any]:
    """What the page shows of one validation set."""
    explainer = findings.task.explainer()
    return {
        "name": name,
        "unit": explainer.unit,
        "label_scores": sorted(findings.label_scores().items(), key=lambda item: item[1].f1),
        "thresholds": explainer.thresholds(),
        "calibration": findings.task.calibration,
        "errors": _quoted_errors(findings, feed),
        **_matrix(findings.confusions),
    }


def _quoted_errors(findings: Findings, feed: TaskFeed) -> list[dict[str, Any]]:
    """The worst errors. Their texts come from the file again, as they were written."""
    explainer, wanted = findings.task.explainer(), {mistake.row for mistake in findings.worst}
    rows = {index: row for index, row in enumerate(islice(feed.rows, max(wanted, default=-1) + 1)) if index in wanted}
    errors = []
    for mistake in findings.worst:
        row = rows[mistake.row]
        quote = explainer.quote(row, mistake.truth, mistake.prediction)
        errors.append(
            {
                "where": f"{Path(row.file).name}:{row.line}",
                "confidence": mistake.confidence,
                "text": _short(quote.text),
                "true": [piece._replace(text=_short(piece.text)) for piece in quote.true],
                "predicted": [piece._replace(text=_short(piece.text)) for piece in quote.predicted],
            }
        )
    return errors


def _short(value: Any) -> str:
    if isinstance(value, float):
        return figure(value)
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if len(text) <= MAX_TEXT else text[:MAX_TEXT] + "…"


def _charts(task: str, metric: str, sets: list[str], history: History, step: int) -> dict[str, bytes]:
    def points(key: str) -> list[tuple[float, float]]:
        found = [(row["step"], row[key]) for row in history if key in row]
        return found[:: len(found) // MAX_POINTS + 1]

    def validation(score: str) -> plots.Series:
        return {f"validation{name.removeprefix(task)}": points(f"val/{name}/{score}") for name in sets}

    series = {"loss": {"training": points(f"train/{task}/loss"), **validation("loss")}}
    if sets and metric != "loss":
        series[metric] = dict(validation(metric))
    return {title: plots.curves(title, lines, step) for title, lines in series.items()}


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
