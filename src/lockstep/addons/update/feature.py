"""The feature itself: it adds the earlier model's tasks, labels and rows, and a loss term for their drift.

On each training text, the kept logits are held to those of the earlier model (Li and Hoiem, 2016). Both models get the
same keyed dropout masks, so the difference is zero until the weights move. A task that has steps on its old data is
held only on those, which leaves the encoder more freedom on the new texts.
"""

import copy
import logging
import math
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from lockstep import registry
from lockstep.addons.analysis.differences import COLUMNS, Comparison, can_compare
from lockstep.addons.analysis.table import PREDICTIONS
from lockstep.addons.saved_runs.recorded import recorded_settings
from lockstep.addons.update import earlier_data
from lockstep.addons.update.kept_options import keep_positive_class
from lockstep.addons.update.kept_tags import with_tags_from
from lockstep.addons.update.settings import UpdateKeys
from lockstep.addons.update.synthetic import SyntheticExamples, begin_pass
from lockstep.addons.update.unmarked import loss_with_unmarked_labels
from lockstep.data.feeds import TaskFeed
from lockstep.datamodule import MultiTaskDataModule
from lockstep.errors import InputError
from lockstep.feature import Feature, ForwardPass, ScoredRun
from lockstep.files import write_json
from lockstep.model.heads import output_names, problem_type
from lockstep.model.inference import run_heads
from lockstep.model.network import Network
from lockstep.module import MultiTaskModule
from lockstep.scoring import task_of
from lockstep.seeds import digest
from lockstep.settings import merged
from lockstep.storage.initial_weights import new_network
from lockstep.storage.manifest import check_imports, import_paths, read_manifest
from lockstep.storage.saved_model import load_description, load_network, record_of
from lockstep.tasks.base import Task
from lockstep.tasks.batch import TEXT_HEADS, Batch
from lockstep.tasks.kinds import build_on_joined_tasks
from lockstep.tasks.labels import Survey, folded, label_counts
from lockstep.tasks.spec import TaskSpec
from lockstep.tasks.tagging import Tagging
from lockstep.terminal import figure, show_table, silenced

log = logging.getLogger(__name__)

MASKED_LM_STRIDE = 8  # its logits are as large as the vocabulary, so it is compared at every eighth token


@runtime_checkable
class CompletesLabels(Protocol):
    """A kind in which a text can have further labels than its row gives."""

    def with_labels_from(self, earlier: Task, logits: Tensor, batch: Batch) -> Batch:
        """`batch`, whose targets also have those of the `survey.inherited` labels that `earlier`'s `logits` predict."""


class KeptTasks(Feature):
    """A task that the run does not list is *kept*. One that it lists with other labels is *relabelled*."""

    def __init__(self) -> None:
        self.saved: dict[str, Task] = {}  # all tasks of the earlier model
        self.protected: dict[str, Task] = {}  # those of them that are kept or relabelled
        self.earlier: Network | None = None  # that model with the tasks that can drift, if any, in training mode
        self.weight = 0.0  # multiplies their drift
        self.rehearsed: set[str] = set()  # the tasks that have steps on their old data
        self._groups: dict[str, list[str]] = {}
        self._max_tokens: int | None = None
        self._unmarked_weight = 1.0
        self._synthetic: dict[str, SyntheticExamples] = {}
        self._fingerprints: dict[str, str] = {}

    def _open(self, data: MultiTaskDataModule) -> None:
        if data.init_from is None:
            raise InputError("keep_tasks needs init_from: the model whose tasks are to stay.")
        self.folder = data.init_from
        check_imports(import_paths(read_manifest(self.folder)), self.folder, data.settings.trust_code)
        recorded = recorded_settings(self.folder)
        self.preparer = replace(data.preparer, root=Path(recorded["data"].get("root", data.preparer.root)))
        _, self.saved = load_description(self.folder)
        for task in self.saved.values():
            earlier_data.restore_keys(task, recorded, self.preparer.root)

    def survey(self, data: MultiTaskDataModule, name: str, spec: TaskSpec, found: Survey) -> Survey:
        """A listed task takes over the labels of the earlier task of its name, unless it lists its own."""
        if not self.saved:
            self._open(data)
        old = self.saved.get(name)
        if old is not None:
            _refuse_another_order(old, spec)
        if old is None or not _continues(old, spec) or (found.means and not found.counts):  # numbers are no labels
            return found
        if not spec.labels:
            found = _spelt_as(old.labels, found)
        in_the_data = _labels_meant(found, spec, old)
        if UpdateKeys.of(data.settings).protection.keep_options:
            keep_positive_class(old, spec, spec.labels or in_the_data.union(old.labels))
        learnt = {label for label, rows in zip(old.labels, label_counts(old), strict=True) if rows}
        if in_the_data == learnt and not old.survey.previous_task:
            return found
        self.protected[name] = old
        lacking = [label for label in old.labels if label not in in_the_data]
        # What the earlier data showed, such as where words are cut, still holds for as large a share of the rows.
        statistics = merged(_scaled(old.survey.statistics, found.rows, old.survey.rows), found.statistics)
        found = replace(found, inherited=lacking, previous_task=record_of(old), statistics=statistics)
        if begun := _begun_survey(data, name):
            return replace(found, weighted_counts=begun.get("weighted_counts", {}))
        # `class_weights: balanced` would take a label whose rows are all old ones for a very rare one.
        old_counts = dict(zip(old.labels, label_counts(old, weighted=True).tolist(), strict=True))
        counts = {label: old_counts[label] for label in lacking if label in (spec.labels or lacking)}
        return replace(found, weighted_counts=(found.weighted_counts or found.counts) | counts)

    def prepare(self, data: MultiTaskDataModule) -> None:
        no_share_is_left = data.probs.keys() == data.groups.keys()
        kept = {name: task for name, task in self.saved.items() if name not in data.tasks}
        build_on_joined_tasks(data.tasks | kept)
        log.info(f"Keeping {', '.join(kept) or 'no task'} from {self.folder}.")
        self._protect_joined_tasks(data)
        for name in self.saved.keys() - self.protected.keys() - kept.keys():
            _refuse_lost_outputs(self.saved[name], data.tasks[name])
        for name in self.protected:
            data.decide(data.tasks[name], "filled_in", True)
        self.protected |= kept
        for task in kept.values():
            self._keep(task, data)
        tasks = [data.tasks[name] for name in self.protected]
        for task in tasks:
            if task.survey.previous_task:
                earlier_data.add_previous_sets(task, data.splits, self.preparer)
        scored = earlier_data.hashes_of([*data.splits["val"].values(), *data.splits["test"].values()], self.preparer)
        for task in tasks:
            self._rehearse(task, data, scored)
        with_steps = [name for name in kept if name in data.splits["train"]]
        data.groups |= {name: [name] for name in with_steps}
        if no_share_is_left:
            data.probs |= dict.fromkeys(with_steps, fmean(data.probs.values()))

    def _protect_joined_tasks(self, data: MultiTaskDataModule) -> None:
        """Tasks that share their rows with a relabelled one have lost the same old rows, whatever their labels."""
        for names in data.groups.values():
            for name in names if self.protected.keys() & names else ():
                task, old = data.tasks[name], self.saved.get(name)
                began_without = (begun := _begun_survey(data, name)) and not begun["previous_task"]
                if name not in self.protected and old and _reads_alike(old, task.spec) and not began_without:
                    _refuse_lost_outputs(old, task)
                    self.protected[name], task.survey = old, replace(task.survey, previous_task=record_of(old))

    def _keep(self, task: Task, data: MultiTaskDataModule) -> None:
        data.tasks[task.name] = task
        data.frozen.add(task.name)
        task.decided.filled_in = None  # that was the earlier run's choice
        for split in ("val", "test"):
            feeds = earlier_data.found_sets(task, self.preparer, split)
            data.splits[split] |= feeds or {}
            if feeds is None:
                task.spec = task.spec.model_copy(update={split: None})

    def _rehearse(self, task: Task, data: MultiTaskDataModule, scored: np.ndarray) -> None:
        """Give `task` the rows of earlier runs, but for the `scored` texts of any task."""
        rehearse, train = UpdateKeys.of(data.settings).protection.rehearse, data.splits["train"]
        if task.name in data.frozen:
            own_rows = cache(lambda: earlier_data.found_sets(task, self.preparer, "train") or {})
            rehearse = rehearse and data.settings.model.freeze is not True and task.name in own_rows()
            if rehearse and (feed := self._without_scored_texts(own_rows()[task.name], data, scored)):
                train[task.name] = feed
            if "confidence" in registry.addons():
                from lockstep.addons.confidence.for_update import keep_confidence

                keep_confidence(task, data, self.preparer.root, dict if task.name in train else own_rows)
        if not (rehearse and task.name in train):
            return
        found = []
        if task.survey.previous_task:
            if not (found := earlier_data.add_previous_rows(task, data, scored, self.preparer)):
                return
            self._fingerprints[f"content of tasks.{task.name}.train, from earlier runs"] = digest(found)
        if None not in found:
            self.rehearsed.add(task.name)

    def _without_scored_texts(self, feed: TaskFeed, data: MultiTaskDataModule, scored: np.ndarray) -> TaskFeed | None:
        """A kept task's own rows. A resumed run that began with all of them goes on with all."""
        key = f"content of tasks.{feed.task.name}.train, without the scored texts"
        if data.begun and data.begun.identity and key not in data.begun.identity:
            return feed
        rows = earlier_data.rows_to_rehearse(feed, feed.task, scored, self.preparer)
        left = earlier_data.feed_of_rows(feed, rows, feed.task, self.preparer) if rows else None
        if left is not feed:
            self._fingerprints[key] = digest(len(left or ()))
            log.info(f"{feed.task.name} is rehearsed on {len(left or ()):,} of its {len(feed):,} rows.")
        return left

    def fingerprints(self) -> dict[str, str]:
        return self._fingerprints

    def start(self, module: MultiTaskModule) -> None:
        """The earlier model is no part of the module, so no strategy wraps it and no checkpoint holds it."""
        data, settings = module.data, module.settings
        self.earlier, self.weight, self._groups = None, UpdateKeys.of(settings).protection.weight, data.groups
        self._max_tokens = settings.data.max_tokens
        self._unmarked_weight = UpdateKeys.of(settings).protection.unmarked_weight
        can_drift = {
            name: task
            for name, task in self.protected.items()
            if (settings.model.freeze is not True or name not in data.frozen)
            and task.survey.means == data.tasks[name].survey.means  # or its logits are in other units
        }
        if not (can_drift and self.weight):
            return
        with silenced():
            earlier = new_network(data.pretrained, can_drift, module.seed, settings.model.dropout, self.folder)
        self.earlier = earlier.to(next(module.parameters())).requires_grad_(False)
        module.choose_kernels(self.earlier.encoder)
        plan = data.plan(data.total_steps(module.trainer))
        drawn = [first for first, steps in plan.counts(plan.steps).items() if steps]
        self.rehearsed &= {name for first in drawn for name in data.groups[first]}
        for name in can_drift.keys() - self.rehearsed - data.frozen:
            task = data.tasks[name]
            competes = problem_type(task) == "single_label_classification" and task.spec.head is None
            if competes and can_drift[name].spec.head is None and set(task.survey.inherited) & set(task.labels):
                log.info(f"{name} has no rows of its old classes, so vectors from the earlier model stand in for them.")
                self._synthetic[name] = SyntheticExamples(name, module.network, self.earlier)

    def probes(self, task: str, inputs: Batch) -> list[tuple[str, Batch]]:
        """For each task that this step protects, `inputs` with the tokens picked at which its logits are compared."""
        if self.earlier is None:
            return []
        begin_pass(in_this_step := self._groups.get(task, [task]))
        places, probes = np.arange(len(inputs.ids)) - np.repeat(inputs.starts, inputs.lengths), []
        for name, kept in self.earlier.tasks.items():
            if name in in_this_step or name not in self.rehearsed:
                stride = MASKED_LM_STRIDE if kept.head == "masked_lm" else 1
                probe = copy.copy(inputs)
                probe.picks = np.flatnonzero(places % stride == 0)
                probes.append((name, probe))
        return probes

    def task_loss(self, task: Task, logits: Tensor, batch: Batch) -> Tensor | None:
        """A file's texts may have labels that the file never marks.

        The earlier model says where the new file has old labels. That old rows lack a new label counts only a little.
        """
        earlier = self.earlier if task.survey.inherited and task.decided.filled_in is not False else None
        if earlier is not None and isinstance(task, CompletesLabels | Tagging):
            (before,) = run_heads(earlier, [(task.name, Batch(batch.examples))], "32-true", self._max_tokens)
            complete = task.with_labels_from if isinstance(task, CompletesLabels) else partial(with_tags_from, task)
            batch = complete(earlier.tasks[task.name], before.logits, batch)
        elif not any(example.unmarked_labels for example in batch.examples):
            return None
        return loss_with_unmarked_labels(task, logits, batch, self._unmarked_weight)

    def loss(self, forward: ForwardPass) -> Tensor | None:
        """The squared change of the logits, relative to their size. It is a mean within a window, and else a sum."""
        if self.earlier is None or not forward.probes:
            return None
        _match_precision(self.earlier, forward.network)
        with torch.no_grad():
            earlier_outputs = self.earlier.forward_each([(name, probe) for name, probe, _ in forward.probes])
        sums = []
        for (name, probe, now), (before, _) in zip(forward.probes, earlier_outputs, strict=True):
            old, new = self.earlier.tasks[name], forward.network.tasks[name]
            if old.labels != new.labels:
                shared = [label for label in old.labels if label in new.labels.ids]
                now = now[:, probe.tensor(_columns(new, shared), torch.long)]
                before = before[:, probe.tensor(_columns(old, shared), torch.long)]
            changes = (now - before).square().sum(1) / (before.square().sum(1) + 1)
            if old.head not in TEXT_HEADS:
                windows = np.searchsorted(probe.starts, probe.picks, "right") - 1
                changes = changes / probe.tensor(np.bincount(windows)[windows], changes.dtype)
            sums.append(changes.sum())
        synthetic = [
            each.loss(forward.batches[name]) for name, each in self._synthetic.items() if name in forward.logits
        ]
        return sum(synthetic, torch.stack(sums).sum() * self.weight)

    def finish(self, run: ScoredRun) -> None:
        """Show each set's main score in the earlier model and in the new one, and write `before.json`.

        Rows that either model has trained on are not compared.
        """
        network, ranks = run.scorer.network, run.scorer.ranks
        earlier = ranks.on_every_rank(lambda: load_network(self.folder)).to(network.device)
        earlier.encoder.pack()
        scorer = replace(run.scorer, network=earlier)
        comparison = Comparison(
            run.scorer, run.metrics, run.dir / PREDICTIONS, scorer, run.data.preparer, old_labels_only=True
        )
        all_sets = [(split, name) for split in ("val", "test") for name in run.metrics[split]]
        before, rows = {}, []
        for task in network.tasks.values():
            sets = [(split, name) for split, name in all_sets if task_of(name) == task.name]
            if not sets:
                rows.append([task.name, task.metric, "", "no validation data"])
            then = earlier.tasks.get(task.name)
            is_old = then and can_compare(task, then) and (task.labels == then.labels or task.survey.previous_task)
            for split, name in sets:
                title, after = name if split == "val" else f"{name} (test)", run.metrics[split][name]
                feed = run.data.splits[split][name]
                found = comparison.on(split, name, feed, feed.shared) if is_old else None
                if found is None or found.after["examples"] < after["examples"] - len(feed.shared):
                    reason = "all seen" if is_old and len(feed.shared) == len(feed) else "new"
                    rows.append([title, task.metric, reason, figure(after[task.metric])])
                    title += ", old labels"
                if found:
                    before[title] = found.before
                    rows.append([f"{title}, unseen rows" if feed.shared else title, task.metric, *found.cells()])
        ranks.on_rank_zero(lambda: write_json(run.dir / "before.json", before))
        columns = ["task", "score", *COLUMNS]
        ranks.on_rank_zero(lambda: show_table("Before and after this update", columns, rows, text_columns=2))


def _begun_survey(data: MultiTaskDataModule, name: str) -> dict[str, Any] | None:
    """The task's survey as the run first stored it, if the run is being resumed."""
    return data.begun.tasks.get(name, {}).get("survey") if data.begun else None


def _scaled(counts: Any, rows: int, earlier_rows: int) -> Any:
    """Statistics of `earlier_rows`, as they would be of `rows`."""
    if isinstance(counts, dict):
        return {key: _scaled(each, rows, earlier_rows) for key, each in counts.items()}
    return math.ceil(counts * rows / earlier_rows) if isinstance(counts, int) else counts


def _columns(task: Task, labels: list[str]) -> list[int]:
    """Where the logits of `task` have the outputs that it would have with only these of its `labels`."""
    places = {name: column for column, name in enumerate(output_names(task, task.labels))}
    return [places[name] for name in output_names(task, list(map(task.labels.name, labels)))]


def _reads_alike(old: Task, spec: TaskSpec) -> bool:
    """Whether a task of `spec` can train on the rows of `old`: it has the same kind and inputs."""
    return old.spec.kind == spec.kind and old.reader(old.spec).reads_like(old.reader(spec))


def _refuse_another_order(old: Task, spec: TaskSpec) -> None:
    """Many columns in another order would pass for a new input, and the task would lose its old labels and rows."""
    has_as_many = old.reader(old.spec).has_many_columns and len(spec.text_columns) == len(old.spec.text_columns)
    if has_as_many and old.spec.kind == spec.kind and not _reads_alike(old, spec):
        raise old.error("text", f"give the columns in the earlier model's order, which is {old.spec.text}.")


def _continues(old: Task, spec: TaskSpec) -> bool:
    """Whether it can also take over the labels of `old`, which takes named outputs."""
    return _reads_alike(old, spec) and bool(output_names(old, old.labels))


def _labels_meant(found: Survey, spec: TaskSpec, old: Task) -> set[str]:
    """The labels in the data, by their names. A file may give a label's number, or another spelling of it."""
    numbered = {str(number): label for number, label in enumerate(spec.labels or ()) if not label.isdecimal()}
    spelt = {spelling: old.labels[number] for spelling, number in old.labels.ids.items()}
    return {spelt.get(label) or numbered.get(label, label) for label in found.counts}


def _refuse_lost_outputs(old: Task, new: Task) -> None:
    """Outputs that no file's cells name, such as a regression's targets, cannot be carried over."""
    lost = [label for label in old.labels if label not in new.labels]
    if lost and len(old.labels) > 1 and _continues(old, new.spec) and not new.spec.labels:
        raise InputError(
            f"Task {new.name!r} would lose the earlier model's outputs {', '.join(lost)}. "
            "Give the new data another task name, or set keep_tasks=false."
        )


def _spelt_as(labels: list[str], survey: Survey) -> Survey:
    """`survey`, where a label that differs from one of `labels` only in case or spacing has that one's spelling."""
    spellings = {folded(label): label for label in labels if label not in survey.counts}

    def renamed(by_label: dict[str, Any]) -> dict[str, Any]:
        return {key if key in labels else spellings.get(folded(key), key): value for key, value in by_label.items()}

    return replace(survey, counts=renamed(survey.counts), weighted_counts=renamed(survey.weighted_counts))


def _match_precision(earlier: Network, trained: Network) -> None:
    """Round `earlier` to the type of `trained`. DeepSpeed casts a network once training starts, but no buffer."""
    dtype = next(trained.parameters()).dtype
    if next(earlier.parameters()).dtype != dtype:
        for parameter in earlier.parameters():
            parameter.data = parameter.data.to(dtype)
