"""Calibrate a trained network on its validation sets, and keep the result in `tasks.json`."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from lockstep.data.loading import Feeds, Loading
from lockstep.distributed.ranks import Ranks
from lockstep.evaluation.selection import task_of
from lockstep.files import write_json
from lockstep.model.inference import infer
from lockstep.model.network import Network
from lockstep.storage.manifest import MANIFEST, read_manifest
from lockstep.tasks.base import Task

log = logging.getLogger(__name__)

MIN_ROWS = 50  # a fit to fewer follows their noise


def calibrate(network: Network, val: Feeds, loading: Loading, ranks: Ranks, beat: Callable[[str], None]) -> None:
    """Set `calibration` on each task that can be calibrated, in one pass over its validation sets.

    Args:
        network: In evaluation mode, on its device.
        val: The validation sets. Those of one task are pooled.
        loading: How this rank loads them.
        ranks: All of them must call it, and all get the same result.
        beat: Hears of each batch.
    """
    for name, task in network.tasks.items():
        if (calibrator := task.calibrator()) is None:
            continue
        feeds = {key: feed for key, feed in val.items() if task_of(key) == name}
        if (rows := sum(map(len, feeds.values()))) < MIN_ROWS:
            if rows or task.options.get("calibrate"):
                log.info(f"{name} is not calibrated: that takes {MIN_ROWS} validation rows, and it has {rows}.")
            continue
        for batch, logits in infer(network, loading.in_order(feeds), max_tokens=loading.micro_batch_tokens):
            beat(f"calibrating, task {batch.task!r}")
            if batch.ids:
                calibrator.update(logits, [example.target for example in batch.data.examples])
        calibrator.totals = ranks.all_reduce_sum(calibrator.totals)
        fingerprints = sorted({feed.rows.fingerprint for feed in feeds.values()})
        task.calibration = replace(calibrator.fit(), rows=rows, fingerprints=fingerprints)
        log.info(f"{name}: {task.calibration.summary()}")


def save_calibrations(tasks: Mapping[str, Task], folder: Path) -> None:
    """Make the saved model in `folder` hold the calibrations that `tasks` have now, in one atomic write."""
    manifest = read_manifest(folder)
    for name, task in tasks.items():
        manifest["tasks"][name]["calibration"] = task.calibration.as_json()
    write_json(folder / MANIFEST, manifest)
