"""The table, the chart and the file that answer: did mixing help?"""

import logging
import math
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from lockstep.files import write_json
from lockstep.report import plots
from lockstep.terminal import show_table

log = logging.getLogger(__name__)

# Student's t at 95%, two-sided, by the number of seeds. Beyond these it is taken as the last.
T_95 = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78, 6: 2.57, 7: 2.45, 8: 2.36, 9: 2.31, 10: 2.26}


def summarise(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One entry per task and side. A gain is against the task alone with the same seed; above 0 is better."""
    summary = []
    for task, side in sorted({(result["task"], result["side"]) for result in results}):
        runs = [result for result in results if (result["task"], result["side"]) == (task, side)]
        alone = {r["seed"]: r["score"] for r in results if (r["task"], r["side"]) == (task, "alone")}
        sign = 1 if runs[0]["higher_is_better"] else -1
        pairs = [(run["score"], alone[run["seed"]]) for run in runs if side != "alone"]
        gains = [sign * (score - base) for score, base in pairs if score is not None and base is not None]
        summary.append(
            {
                **{key: runs[0][key] for key in ("task", "side", "metric")},
                "scores": [run["score"] for run in runs if run["score"] is not None],
                "gains": gains,
                "verdict": _verdict(gains),
                **{key: round(fmean(run[key] for run in runs)) for key in ("own_steps", "all_steps")},
            }
        )
    return summary


def _verdict(gains: list[float]) -> str:
    if len(gains) < 2:
        return "needs more seeds" if gains else ""
    margin = T_95[min(len(gains), max(T_95))] * stdev(gains) / math.sqrt(len(gains))
    return "helps" if fmean(gains) > margin else "hurts" if fmean(gains) < -margin else "within noise"


def _spread(values: list[float], sign: str = "") -> str:
    return "" if not values else f"{fmean(values):{sign}.4f}" + (f" ± {stdev(values):.4f}" if values[1:] else "")


def show_comparison(results: list[dict[str, Any]], folder: Path) -> None:
    summary = summarise(results)
    write_json(folder / "comparison.json", {"summary": summary, "runs": results})
    rows = [
        [
            *(entry[key] for key in ("task", "metric", "side")),
            *(_spread(entry["scores"]), _spread(entry["gains"], "+"), entry["verdict"]),
            *(f"{entry[key]:,}" for key in ("own_steps", "all_steps")),
        ]
        for entry in summary
    ]
    columns = ["task", "metric", "trained", "score", "gain", "verdict", "steps on task", "all steps"]
    seeds = len({result["seed"] for result in results})
    show_table(f"Mean ± standard deviation over {seeds} seed{'s' * (seeds > 1)}", columns, rows, text_columns=3)
    _plot([entry for entry in summary if entry["gains"]], folder / "comparison.png")
    log.info(f"Verdicts are a paired t-test at 95%. comparison.png and comparison.json are in {folder}")


def _plot(entries: list[dict[str, Any]], path: Path) -> None:
    with plots.chart(path, 6.4, 1.2 + 0.4 * len(entries), kind="png") as axes:
        for row, entry in enumerate(entries):
            gains = entry["gains"]
            color = plots.BLUE if fmean(gains) >= 0 else plots.ORANGE
            axes.barh(row, fmean(gains), 0.6, xerr=stdev(gains) if gains[1:] else None, color=color, alpha=0.55)
            axes.plot(gains, [row] * len(gains), "o", color="black", markersize=3)
        axes.axvline(0, color="black", linewidth=0.8)
        names = [f"{entry['task']} ({entry['metric']}): {entry['side']}" for entry in entries]
        axes.set(yticks=range(len(names)), yticklabels=names, xlabel="gain over the task alone (dots are seeds)")
        axes.use_sticky_edges = False
        axes.invert_yaxis()
