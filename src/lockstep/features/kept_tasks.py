"""`keep_tasks`: the tasks of an earlier model that a run does not list stay in the new one, and are protected.

On each training text, the kept heads' logits are held to those of the earlier model (Li and Hoiem, 2016). Both models
get the same keyed dropout masks, so the difference is zero until the encoder moves. A task that has steps on its own
data is held only on those, which leaves the encoder more freedom on the new texts.
"""

import copy
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.data.prepare import SPLITS, Preparer, Splits
from lockstep.datamodule import MultiTaskDataModule
from lockstep.errors import InputError
from lockstep.evaluation.selection import Scores, task_of
from lockstep.feature import Feature, ForwardPass, ScoredRun
from lockstep.files import write_json
from lockstep.model.network import Network
from lockstep.module import MultiTaskModule
from lockstep.readers.sources import files_at
from lockstep.schema import validated
from lockstep.storage.initial_weights import new_network
from lockstep.storage.manifest import import_paths, read_manifest
from lockstep.storage.recorded import each_text, recorded_settings
from lockstep.storage.saved_model import load_description, load_network
from lockstep.storage.trust import check_imports
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch
from lockstep.tasks.spec import DISTILLING, TaskSpec
from lockstep.terminal import figure, show_table, silenced

log = logging.getLogger(__name__)

OF_THE_EARLIER_RUN = ("prob", "joins", *DISTILLING)  # task keys that a kept task loses
MASKED_LM_STRIDE = 8  # its logits are as large as the vocabulary, so it is compared at every eighth token


class KeptTasks(Feature):
    """Adds the earlier model's tasks, a loss term for their drift, and a table of scores before and after.

    Attributes:
        tasks: The kept ones.
        earlier: The earlier model with those tasks, in training mode. It is None if nothing has to be protected.
        weight: Multiplies their drift.
        rehearsed: The tasks that have steps of their own.
    """

    def __init__(self) -> None:
        self.tasks: dict[str, Task] = {}
        self.earlier: Network | None = None
        self.weight = 0.0
        self.rehearsed: set[str] = set()

    def prepare(self, data: MultiTaskDataModule) -> None:
        settings = data.settings
        if data.init_from is None:
            raise InputError("keep_tasks needs init_from: the model whose tasks are to stay.")
        self.folder = data.init_from
        check_imports(import_paths(read_manifest(self.folder)), self.folder, settings.trust_code)
        recorded = recorded_settings(self.folder)
        preparer = replace(data.preparer, root=Path(recorded["data"].get("root", data.preparer.root)))
        rehearse = settings.protection.rehearse and settings.model.freeze is not True
        no_share_is_left = data.probs.keys() == data.groups.keys()

        _, saved = load_description(self.folder)
        self.tasks = {name: task for name, task in saved.items() if name not in data.tasks}
        for task in self.tasks.values():
            _restore_keys(task, recorded, preparer.root)
            _add_sets(task, preparer, data.splits, SPLITS if rehearse else ("val", "test"))
        log.info(f"Keeping {', '.join(self.tasks) or 'no task'} from {self.folder}.")

        data.tasks |= self.tasks
        data.frozen |= self.tasks.keys()
        with_steps = [name for name in self.tasks if name in data.splits["train"]]
        data.groups |= {name: [name] for name in with_steps}
        if no_share_is_left:
            data.probs |= dict.fromkeys(with_steps, fmean(data.probs.values()))

    def start(self, module: MultiTaskModule) -> None:
        """The earlier model is no part of the module, so no strategy wraps it and no checkpoint holds it."""
        data, settings = module.data, module.settings
        self.earlier, self.weight = None, settings.protection.weight
        if not (self.tasks and self.weight) or settings.model.freeze is True:
            return
        with silenced():
            earlier = new_network(data.pretrained, self.tasks, module.seed, settings.model.dropout, self.folder)
        self.earlier = earlier.to(next(module.parameters())).requires_grad_(False)
        module.choose_kernels(self.earlier.encoder)
        plan = data.plan(data.total_steps(module.trainer))
        self.rehearsed = {name for name, steps in plan.counts(plan.steps).items() if steps}

    def probes(self, task: str, inputs: Batch) -> list[tuple[str, Batch]]:
        """For each task that this step protects, `inputs` with the tokens picked at which its logits are compared."""
        if self.earlier is None:
            return []
        places, probes = np.arange(len(inputs.ids)) - np.repeat(inputs.starts, inputs.lengths), []
        for name, kept in self.earlier.tasks.items():
            if name == task or name not in self.rehearsed:
                stride = MASKED_LM_STRIDE if kept.head == "masked_lm" else 1
                probe = copy.copy(inputs)
                probe.picks = np.flatnonzero(places % stride == 0)
                probes.append((name, probe))
        return probes

    def loss(self, forward: ForwardPass) -> Tensor | None:
        """The squared change of the logits, relative to their size. It is a mean within a window, and else a sum."""
        if self.earlier is None or not forward.probes:
            return None
        self.earlier.match_precision(forward.network)
        with torch.no_grad():
            earlier_logits = self.earlier.forward_each([(name, probe) for name, probe, _ in forward.probes])
        sums = []
        for (name, probe, now), before in zip(forward.probes, earlier_logits, strict=True):
            changes = (now - before).square().sum(1) / (before.square().sum(1) + 1)
            if self.tasks[name].head != "sequence":
                windows = np.searchsorted(probe.starts, probe.picks, "right") - 1
                changes = changes / probe.tensor(np.bincount(windows)[windows], changes.dtype)
            sums.append(changes.sum())
        return torch.stack(sums).sum() * self.weight

    def finish(self, run: ScoredRun) -> None:
        """Score the earlier model on the validation sets of those tasks that it had with the same labels."""
        if not self.tasks:
            return
        network, ranks = run.scorer.network, run.scorer.ranks
        earlier = ranks.on_every_rank(lambda: load_network(self.folder)).to(network.device)
        earlier.encoder.pack()
        same = {
            name for name, task in earlier.tasks.items() if name in network.tasks and network.tasks[name].is_like(task)
        }
        sets = {key: feed for key, feed in run.data.splits["val"].items() if task_of(key) in same}
        before = replace(run.scorer, network=earlier).scores({"val": sets})["val"]
        ranks.on_rank_zero(lambda: write_json(run.dir / "before.json", before))
        ranks.on_rank_zero(lambda: _show_changes(before, run.metrics["val"], network.tasks))


def _restore_keys(task: Task, recorded: dict[str, Any], root: Path) -> None:
    """Give a kept task the keys that it was trained with. Its paths become absolute, as this run's root differs."""
    keys = {key: value for key, value in recorded["tasks"][task.name].items() if key not in OF_THE_EARLIER_RUN}
    for split in keys.keys() & SPLITS:
        keys[split] = each_text(keys[split], lambda text: str(root / text) if files_at(text, root) else text)
    task.spec = validated(TaskSpec, keys, f"tasks.{task.name}.")
    if task.survey.seed is None:
        task.survey = replace(task.survey, seed=recorded["seed"])


def _add_sets(task: Task, preparer: Preparer, splits: Splits, wanted: tuple[str, ...]) -> None:
    """Add to `splits` those of the task's `wanted` sets that can still be found."""
    for split in wanted:
        try:
            feeds = preparer.splits({task.name: task}, (split,))[split]
            if split == "train" and not feeds[task.name].rows.has_content(task.survey.fingerprint):
                raise InputError(f"{feeds[task.name].rows.source} has changed since that model was trained.")
            splits[split] |= feeds
        except InputError as error:
            reason = str(error).partition(". ")[0].rstrip(".")
            log.info(f"{task.name} is kept without its {split} set ({reason}).")
            if split != "train":
                task.spec = task.spec.model_copy(update={split: None})


def _show_changes(before: Scores, after: Scores, tasks: Mapping[str, Task]) -> None:
    """Each validation set's main score in the earlier model and in this one."""
    rows = []
    for task in tasks.values():
        sets = [name for name in after if task_of(name) == task.name]
        if not sets:
            rows.append([task.name, task.metric, "", "no validation data", ""])
        for name in sets:
            old, new = before.get(name, {}).get(task.metric), after[name][task.metric]
            change = "" if old is None or new is None else f"{new - old:+.4f}"
            rows.append([name, task.metric, figure(old) if name in before else "new", figure(new), change])
    show_table("Before and after this update", ["task", "score", "before", "after", "change"], rows, text_columns=2)
