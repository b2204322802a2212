"""What becomes of a task's confidence when an update keeps the task."""

import logging
from collections.abc import Callable
from pathlib import Path

from lockstep.addons.confidence.calibration import calibration_of, has_confidence, set_calibration
from lockstep.addons.confidence.feature import Confidence, out_of_scope_feeds
from lockstep.data.loading import Feeds
from lockstep.datamodule import MultiTaskDataModule
from lockstep.errors import InputError
from lockstep.tasks.base import Task

log = logging.getLogger(__name__)


def keep_confidence(
    task: Task, data: MultiTaskDataModule, root: Path, unused_training_rows: Callable[[], Feeds]
) -> None:
    """If the encoder moves, so do the task's vectors, which are then fitted again. Its files lie below `root`."""
    try:
        out_of_scope_feeds({task.name: task}, root)
    except InputError as error:
        log.warning(f"{task.name} is kept without its out_of_scope texts. {error}")
        task.spec = task.spec.model_copy(update={"out_of_scope": None})
    if has_confidence(task) and data.settings.model.freeze is not True:
        set_calibration(task, calibration_of(task), class_vectors=None, abstain_up_to=None)
        confidence = next(feature for feature in data.features if isinstance(feature, Confidence))
        confidence.calibration_rows |= unused_training_rows()
