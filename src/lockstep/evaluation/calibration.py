"""Calibrate a trained network on its validation sets, and keep the result in `tasks.json`."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from lockstep.data.loading import Feeds
from lockstep.evaluation.scoring import Scorer
from lockstep.evaluation.selection import task_of
from lockstep.files import write_json
from lockstep.storage.class_vectors import write_class_vectors
from lockstep.storage.manifest import MANIFEST, read_manifest
from lockstep.tasks.base import Task

log = logging.getLogger(__name__)

MIN_ROWS = 50  # a fit to fewer follows their noise


def calibrate(scorer: Scorer, val: Feeds) -> None:
    """Set `calibration` on each task that can be calibrated, in one pass over its validation sets, which are pooled.

    All ranks must call it, and all get the same result.
    """
    for name, task in scorer.network.tasks.items():
        if (calibrator := task.calibrator()) is None:
            continue
        feeds = {key: feed for key, feed in val.items() if task_of(key) == name}
        if (rows := sum(map(len, feeds.values()))) < MIN_ROWS:
            if rows or task.options.get("calibrate"):
                log.info(f"{name} is not calibrated: that takes {MIN_ROWS} validation rows, and it has {rows}.")
            continue
        for batch, logits in scorer.read(feeds, "calibrating"):
            if batch.ids:
                calibrator.update(logits, [example.target for example in batch.data.examples])
        calibrator.totals = scorer.ranks.all_reduce_sum(calibrator.totals)
        fingerprints = sorted({feed.rows.fingerprint for feed in feeds.values()})
        task.calibration = replace(calibrator.fit(), rows=rows, fingerprints=fingerprints)
        log.info(f"{name}: {task.calibration.summary()}")


def save_calibrations(tasks: Mapping[str, Task], folder: Path) -> None:
    """Make the saved model in `folder` hold the calibration and the confidence that each of `tasks` has now."""
    manifest = read_manifest(folder)
    for name, task in tasks.items():
        manifest["tasks"][name]["calibration"] = task.calibration.as_json()
        manifest["tasks"][name]["confidence"] = task.confidence and task.confidence.as_json()
    write_class_vectors(tasks, folder)
    write_json(folder / MANIFEST, manifest)
