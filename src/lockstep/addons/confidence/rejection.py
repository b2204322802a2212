"""The section `rejection` of `metrics.json`: what a task answers, and how well it tells texts of no class apart."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from lockstep.addons.analysis.intervals import wilson
from lockstep.addons.analysis.table import Table
from lockstep.addons.confidence.calibration import Threshold
from lockstep.addons.confidence.fitting import measure_confidence
from lockstep.data.loading import Feeds
from lockstep.evaluation.scoring import Scorer


def rejection(scorer: Scorer, splits: Mapping[str, Feeds], out_of_scope: Feeds, tables: Path) -> dict[str, Any]:
    """The section, by split and set. It is left out if no task has a threshold or `out_of_scope` texts.

    All ranks must call it, after the sets' tables have been written to the folder `tables`.
    """
    of_no_class = {name: measure_confidence(scorer, {name: feed})[0] for name, feed in out_of_scope.items()}

    def compute() -> dict[str, Any]:
        found: dict[str, Any] = {}
        for split, feeds in splits.items():
            for name, feed in feeds.items():
                task = scorer.network.tasks[feed.task.name]
                threshold = task.calibration.abstain_up_to
                if threshold is None and task.name not in of_no_class:
                    continue
                figures = _figures(Table(tables, split, name), threshold, of_no_class.get(task.name))
                if threshold:
                    used = {"rows": feed, "out_of_scope": out_of_scope.get(task.name)}
                    is_held_out = split == "val" or (split == "test" and not feed.docs.is_share)
                    seen = [key for key, each in used.items() if each and each.docs.fingerprint in threshold.sources]
                    figures["fitted_on"] = [key for key in seen if key != "rows" or is_held_out]
                found.setdefault(split, {})[name] = figures
        return {"rejection": found} if found else {}

    return scorer.ranks.on_rank_zero(compute)


def _figures(table: Table, threshold: Threshold | None, of_no_class: np.ndarray | None) -> dict[str, Any]:
    confidence, figures = np.fromiter(table.cells("confidence"), float), dict[str, Any]()
    if threshold:
        right = ~np.fromiter(table.cells("wrong"), bool)[confidence > threshold.value]
        figures = {"answered": len(right) / len(confidence), "accuracy": None, "interval": None}
        if len(right):
            figures |= {"accuracy": float(right.mean()), "interval": list(wilson(right.mean(), len(right)))}
    if of_no_class is not None:
        figures["out_of_scope"] = len(of_no_class)
        if threshold:
            figures["rejected"] = float(np.mean(of_no_class <= threshold.value))
        figures["auroc"] = _auroc(confidence, of_no_class)
    return figures


def _auroc(higher: np.ndarray, lower: np.ndarray) -> float:
    """The chance that one of `higher` is above one of `lower`. A tie counts half."""
    ranks = stats.rankdata(np.concatenate([higher, lower]))[: len(higher)]
    return float((ranks.mean() - (len(higher) + 1) / 2) / len(lower))
