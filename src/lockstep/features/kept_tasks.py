"""`keep_tasks`: the tasks of an earlier model that a run does not list, with those of their sets that can be found."""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from lockstep.data.prepare import SPLITS, Preparer, Splits
from lockstep.errors import InputError
from lockstep.readers.sources import files_at
from lockstep.schema import validated
from lockstep.storage.manifest import import_paths, read_manifest
from lockstep.storage.recorded import each_text, recorded_settings
from lockstep.storage.saved_model import load_description
from lockstep.storage.trust import check_imports
from lockstep.tasks.base import Task
from lockstep.tasks.spec import TaskSpec

log = logging.getLogger(__name__)

OF_THE_EARLIER_RUN = ("prob", "joins", "teacher", "teacher_weight", "teacher_temperature", "unlabelled")


def kept_tasks(
    folder: Path, listed: Collection[str], preparer: Preparer, rehearse: bool, trust_code: bool
) -> tuple[dict[str, Task], Splits]:
    """The tasks of the model in `folder` that are not `listed`, and their sets. Only `rehearse` reads `train`."""
    check_imports(import_paths(read_manifest(folder)), folder, trust_code)
    recorded = recorded_settings(folder)
    root = Path(recorded["data"].get("root", preparer.root))
    tasks = {name: task for name, task in load_description(folder)[1].items() if name not in listed}
    splits: Splits = {split: {} for split in SPLITS}
    for name, task in tasks.items():
        keys = {key: value for key, value in recorded["tasks"][name].items() if key not in OF_THE_EARLIER_RUN}
        for split in keys.keys() & SPLITS:  # the new run has another root
            keys[split] = each_text(keys[split], lambda text: str(root / text) if files_at(text, root) else text)
        task.spec = validated(TaskSpec, keys, f"tasks.{name}.")
        if task.survey.seed is None:
            task.survey = replace(task.survey, seed=recorded["seed"])
        for split in SPLITS if rehearse else SPLITS[1:]:
            try:
                feeds = replace(preparer, root=root).splits({name: task}, (split,))[split]
                if split == "train" and not feeds[name].rows.has_content(task.survey.fingerprint):
                    raise InputError(f"{feeds[name].rows.source} has changed since that model was trained.")
                splits[split] |= feeds
            except InputError as error:
                log.info(f"{name} is kept without its {split} set ({str(error).partition('. ')[0].rstrip('.')}).")
                if split != "train":
                    task.spec = task.spec.model_copy(update={split: None})
    log.info(f"Keeping {', '.join(tasks) or 'no task'} from {folder}.")
    return tasks, splits
