"""The table, the chart and the file that answer: did mixing help?"""

import logging
import math
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from scipy import stats

from lockstep.addons.report import plots
from lockstep.files import write_json
from lockstep.terminal import show_table

log = logging.getLogger(__name__)


def summarise(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One entry per task and side. A gain is against the task alone with the same seed; above 0 is better."""
    sides: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for result in results:
        sides.setdefault((result["task"], result["side"]), []).append(result)
    summary = []
    for (task, side), runs in sorted(sides.items()):
        gains = [] if side == "alone" else _gains(runs, sides[task, "alone"])
        summary.append(
            {
                "task": task,
                "side": side,
                "metric": runs[0]["metric"],
                "scores": [run["score"] for run in runs if run["score"] is not None],
                "gains": gains,
                "verdict": _verdict(gains),
                "own_steps": round(fmean(run["own_steps"] for run in runs)),
                "all_steps": round(fmean(run["all_steps"] for run in runs)),
            }
        )
    return summary


def _gains(runs: list[dict[str, Any]], alone: list[dict[str, Any]]) -> list[float]:
    baselines = {run["seed"]: run["score"] for run in alone}
    gains = []
    for run in runs:
        score, baseline = run["score"], baselines[run["seed"]]
        if score is not None and baseline is not None:
            gains.append(score - baseline if run["higher_is_better"] else baseline - score)
    return gains


def _verdict(gains: list[float]) -> str:
    if len(gains) < 2:
        return "needs more seeds" if gains else ""
    margin = stats.t.ppf(0.975, len(gains) - 1) * stdev(gains) / math.sqrt(len(gains))  # 95%, two-sided
    if abs(fmean(gains)) <= margin:
        return "within noise"
    return "helps" if fmean(gains) > 0 else "hurts"


def _spread(values: list[float], sign: str = "") -> str:
    if not values:
        return ""
    mean = f"{fmean(values):{sign}.4f}"
    return f"{mean} ± {stdev(values):.4f}" if len(values) > 1 else mean


def show_comparison(results: list[dict[str, Any]], folder: Path) -> None:
    summary = summarise(results)
    write_json(folder / "comparison.json", {"summary": summary, "runs": results})
    rows = [
        [
            entry["task"],
            entry["metric"],
            entry["side"],
            _spread(entry["scores"]),
            _spread(entry["gains"], "+"),
            entry["verdict"],
            f"{entry['own_steps']:,}",
            f"{entry['all_steps']:,}",
        ]
        for entry in summary
    ]
    columns = ["task", "metric", "trained", "score", "gain", "verdict", "steps on task", "all steps"]
    seeds = len({result["seed"] for result in results})
    noun = "seed" if seeds == 1 else "seeds"
    show_table(f"Mean ± standard deviation over {seeds} {noun}", columns, rows, text_columns=3)
    _plot([entry for entry in summary if entry["gains"]], folder / "comparison.png")
    log.info(f"Verdicts are a paired t-test at 95%. comparison.png and comparison.json are in {folder}")


def _plot(entries: list[dict[str, Any]], path: Path) -> None:
    with plots.chart(path, 6.4, 1.2 + 0.4 * len(entries), kind="png") as axes:
        for row, entry in enumerate(entries):
            gains = entry["gains"]
            color = plots.BLUE if fmean(gains) >= 0 else plots.ORANGE
            axes.barh(row, fmean(gains), 0.6, xerr=stdev(gains) if len(gains) > 1 else None, color=color, alpha=0.55)
            axes.plot(gains, [row] * len(gains), "o", color="black", markersize=3)
        axes.axvline(0, color="black", linewidth=0.8)
        names = [f"{entry['task']} ({entry['metric']}): {entry['side']}" for entry in entries]
        axes.set(yticks=range(len(names)), yticklabels=names, xlabel="gain over the task alone (dots are seeds)")
        axes.use_sticky_edges = False
        axes.invert_yaxis()
