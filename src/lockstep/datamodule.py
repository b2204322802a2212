"""The `LightningDataModule`: it reads, checks and tokenises the tasks, and serves one global batch per step."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer

from lockstep import registry
from lockstep.credentials import concealed
from lockstep.data.cache import Cache
from lockstep.data.checks import check_data
from lockstep.data.deciding import decide
from lockstep.data.feeds import StreamFeed
from lockstep.data.in_memory import as_file, with_files
from lockstep.data.joint import joint_groups, training_feed
from lockstep.data.loading import EvaluationLoader, Feeds, Loading, prepare_step
from lockstep.data.prepare import Preparer, stream_of, unlabelled_docs
from lockstep.data.seen import Seen, record_splits
from lockstep.errors import InputError, suggest
from lockstep.feature import Feature, addon_features
from lockstep.mixing import MixedLoader, Plan, Policy
from lockstep.mixing.policies import find_policy
from lockstep.model.heads import problem_type
from lockstep.model.model_files import gives_sentence_vectors
from lockstep.model.pretrained import Pretrained
from lockstep.registry import as_target, import_path
from lockstep.schema import check_task_names
from lockstep.settings import DATA_KEYWORDS, Settings, as_tree, with_changes, with_keywords_listed
from lockstep.storage.checkpoints import Begun, model_of_checkpoint
from lockstep.storage.manifest import allow_imports, find_model
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch
from lockstep.tasks.kinds import build_on_joined_tasks
from lockstep.tasks.labels import Survey
from lockstep.tasks.spec import TaskSpec, with_inherited_keys

SCORED_PER_TRAINED = 3  # rows that are scored for the cost of training on one, which also takes a backward pass
LEAST_STEPS, STEPS_PER_LABEL, MOST_STEPS_FOR_LABELS = 40, 4, 500

Tasks = Mapping[str, Mapping[str, Any] | TaskSpec]


@with_keywords_listed(DATA_KEYWORDS)
class MultiTaskDataModule(LightningDataModule):
    """The data of a mix of tasks. The constructor reads and checks all of it, so bad input fails at once.

    A training batch is one optimizer step: a `Step`, with this rank's micro-batches of one task.
    An epoch has as many steps as all tasks together have batches.

    Args:
        tasks: Each task's keys, as in a task file. Its `train`, `val` and `test` may also be a DataFrame,
            a `datasets.Dataset` or a list of dicts. The command line gives its whole `Settings` instead.
        encoder: A hub name or a folder. It gives the tokenizer here, and the weights in `MultiTaskModule`.
        mixing: The policy that divides the steps among tasks without a `prob`: a name, an import path or a function.
        features: Instances of your own subclasses of `lockstep.Feature`.
        predict: The unlabelled input of `Trainer.predict`, by task. The default is the test sets, or else the
            validation sets.
        teacher_device: Where a model runs that prepares the data, as a teacher does. It runs once, here.
        begun: What the run recorded when it began, if it is being resumed. `lockstep.train` gives it.
        settings: Any of those below.

    Attributes:
        tasks: The `Task` of each name, with its labels.
        splits: For "train", "val" and "test", the feed of each set.
        groups: Each task that has steps of its own, with all that train in them: itself, and those that join it.
        probs: The share of the steps of those tasks that have a fixed one.
        frozen: The tasks whose heads do not train.
        seen: The texts that a model will have seen after training on this data.
        training_feeds: For each of `groups`, the feed that its steps draw from.
        prepare_for_encoder: A feature may set it. The loader's workers call it with each training micro-batch.
    """

    def __init__(
        self,
        tasks: Tasks | Settings,
        encoder: str | os.PathLike[str] | None = None,
        *,
        mixing: str | Policy | None = None,
        features: Sequence[Feature] = (),
        predict: Mapping[str, Any] | None = None,
        teacher_device: str | torch.device = "cpu",
        begun: Begun | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.teacher_device, self.begun = torch.device(teacher_device), begun
        self._policy = mixing if callable(mixing) else None
        self._own_features, self._unlabelled_sources = features, predict or {}
        self._loader: MixedLoader | None = None
        self.prepare_for_encoder: Callable[[Batch], None] | None = None
        self.read(_checked(tasks, encoder, mixing, features, settings))

    def read(self, settings: Settings) -> None:
        """Read, check and tokenise all data as `settings` say."""
        self.init_from, data = earlier_model(settings), settings.data
        self.preparer = Preparer(data.root, Cache(data.cache_dir), data.split_seed)
        for change in registry.all_of("hooks", "read", settings.changed_keys()):
            settings, self.preparer = change(settings, self.preparer)
        self.settings, self.seed = settings, settings.seed
        self.policy = self._policy or find_policy(settings.mixing.policy, **settings.mixing.model_extra or {})
        self.groups = joint_groups(settings.tasks)
        self.probs = {name: spec.prob for name, spec in settings.tasks.items() if spec.prob is not None}
        self.frozen: set[str] = set()
        self.features = [*addon_features(settings), *self._own_features]

        self.pretrained = pretrained_of(settings, self.init_from, self.begun)
        self.tasks = {name: self._task(name) for name in self.settings.tasks}
        build_on_joined_tasks(self.tasks)
        self.preparer = replace(self.preparer, seen=self._seen_before())
        self.splits = self.preparer.splits(self.tasks)
        self._record(self.preparer.seen)
        for feature in self.features:
            feature.prepare(self)
            self._record(self.preparer.seen)  # it may have added rows, and the next must know which are `shared`
        self.training_feeds = {
            first: training_feed({name: self.splits["train"][name] for name in names}, self.preparer.cache)
            for first, names in self.groups.items()
        }
        self._to_predict = {name: self._unlabelled(name, source) for name, source in self._unlabelled_sources.items()}
        self.plan()  # refuses probabilities that cannot be met

    def _task(self, name: str) -> Task:
        spec = self.settings.tasks[name]
        begun = self.begun.decided(name, spec.kind) if self.begun else None
        decided = decide(name, self.settings, self.pretrained, self.init_from, begun)

        def amend(survey: Survey) -> Survey:
            for feature in self.features:
                survey = feature.survey(self, name, spec, survey)
            return survey

        return self.preparer.task(name, spec, self.pretrained.tokenizer, decided, amend)

    def decide(self, task: Task, choice: str, default: Any) -> Any:
        """Make a `choice` of a listed task's `decided`. A resumed run that did not record it gets the one it had."""
        if getattr(task.decided, choice) is None:
            is_resumed = self.begun and self.begun.decided(task.name, task.spec.kind)
            setattr(task.decided, choice, registry.migrate(f"run's {choice}", task, self) if is_resumed else default)
        return getattr(task.decided, choice)

    def _unlabelled(self, name: str, source: Any) -> StreamFeed:
        if name not in self.tasks:
            raise InputError(f"predict: there is no task {name!r}. {suggest(name, self.tasks)}")
        path = as_file(source, f"predict.{name}", self.preparer.cache.folder)
        task = self.tasks[name]
        return stream_of(task, unlabelled_docs(task, path, self.preparer.root, keep_blank_rows=True))

    def setup(self, stage: str) -> None:
        if stage == "fit" and not (self.begun or (self.trainer and self.trainer.ckpt_path)):
            check_data(self.splits)

    # The record of seen texts

    def _seen_before(self) -> Seen:
        """The texts of all the models that the run learns from."""
        models = [self.init_from] if self.init_from else []
        models += [model for feature in self.features for model in feature.earlier_models(self)]
        seen, tasks = Seen(), self.tasks.values()
        for model in models:
            seen |= self.preparer.seen_by(model, tasks) | self.preparer.seen_in_other_columns(model, tasks)
        return seen

    def _record(self, before: Seen) -> None:
        self.seen = record_splits(self.splits, before, self.preparer.cache)

    def record_after(self, before: bytes | None) -> bytes:
        """The record of a network that is about to train on this data, and whose record so far is `before`."""
        if before and before not in (self.preparer.seen.file, self.seen.file):
            self._record(self.seen | Seen.from_file(before, "The checkpoint"))
        return self.seen.file

    # The plan

    def plan(self, steps: int | None = None) -> Plan:
        """The task and the rows of each step, in a run of that many steps. The default is one epoch."""
        return Plan({name: len(feed) for name, feed in self.training_feeds.items()}, steps=steps, **self._mix())

    def _mix(self) -> dict[str, Any]:
        sizes = {name: self.tasks[name].spec.batch_size or self.settings.data.batch_size for name in self.groups}
        return {"batch_size": sizes, "probs": self.probs, "policy": self.policy, "seed": self.seed}

    def epoch_steps(self, limit_train_batches: float | None = None) -> int:
        """The steps in an epoch. As in Lightning, a whole number limits them and a fraction is a share of them."""
        steps = self.plan().epoch_steps
        if isinstance(limit_train_batches, float):
            return max(1, math.floor(limit_train_batches * steps))
        return min(steps, limit_train_batches or steps)

    @property
    def least_steps(self) -> int:
        """What a small data set gets under `max_epochs=auto`. A classifier needs more if it has no good start."""
        labels = 0
        for task in (self.tasks[name] for name in self.settings.tasks):
            starts_well = task.decided.prototypes and gives_sentence_vectors(self.pretrained.config)
            if problem_type(task) == "single_label_classification" and not starts_well:
                labels = max(labels, len(task.labels))
        return max(LEAST_STEPS, min(STEPS_PER_LABEL * labels, MOST_STEPS_FOR_LABELS))

    def steps_worth_a_validation(self, limit_val_batches: int | None = None) -> int:
        """How many steps cost as much as one validation. It goes by rows, so no layout or clock changes it."""
        plan, size, rows = self.plan(), self.settings.data.batch_size, 0
        for feed in self.splits["val"].values():
            rows += min(len(feed), (limit_val_batches or len(feed)) * (feed.task.spec.batch_size or size))
        rows_per_step = sum(plan.rows[task] for task in plan.active) / plan.epoch_steps
        return math.ceil(rows / (SCORED_PER_TRAINED * rows_per_step))

    def total_steps(self, trainer: Trainer) -> int:
        """The optimizer steps that `trainer` will take. The mix and the schedule depend on this number."""
        by_epochs = (trainer.max_epochs or -1) * self.epoch_steps(trainer.limit_train_batches)
        limits = [steps for steps in (trainer.max_steps, by_epochs) if steps >= 0]
        if not limits:
            raise InputError("Set trainer.max_steps or trainer.max_epochs: the schedule needs the run's length.")
        return min(limits)

    # Loaders

    @property
    def loading(self) -> Loading:
        """How this rank loads, at its place in the attached `Trainer`."""
        data = self.settings.data
        rank, ranks = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        workers = 0 if data.num_workers == "auto" else data.num_workers
        return Loading(
            data.batch_size, data.micro_batch_size, rank, ranks, workers, data.max_tokens, self.settings.exact
        )

    def train_dataloader(self) -> MixedLoader:
        trainer, loading = self.trainer, self.loading
        self._loader = MixedLoader(
            self.training_feeds,
            **self._mix(),
            steps=self.total_steps(trainer) if trainer else None,
            first_step=lambda: trainer.global_step if trainer else 0,
            whole_steps=True,
            rank=loading.rank,
            ranks=loading.world_size,
            pieces=loading.exact,
            micro_batch_size=loading.micro_batch_size,
            micro_batch_cost=loading.micro_batch_tokens,
            prepare=partial(prepare_step, self.tasks, self.prepare_for_encoder),
            steps_at_once=loading.steps_at_once(max(self._mix()["batch_size"].values())),
            num_workers=loading.num_workers,
        )
        return self._loader

    def val_dataloader(self) -> Any:
        return self._evaluation_loader(self.splits["val"], "limit_val_batches")

    def test_dataloader(self) -> Any:
        if not self.splits["test"]:
            raise InputError("No task has a `test` set.")
        return self._evaluation_loader(self.splits["test"], "limit_test_batches")

    def predict_dataloader(self) -> Any:
        feeds = self._to_predict or self.splits["test"] or self.splits["val"]
        if not feeds:
            raise InputError("There is nothing to predict. Give MultiTaskDataModule(predict={task: rows}).")
        return self._evaluation_loader(feeds, "limit_predict_batches")

    def _evaluation_loader(self, feeds: Feeds, limit_name: str) -> Any:
        limit = getattr(self.trainer, limit_name, 1.0)
        uses_all = isinstance(limit, float) and limit == 1.0  # the whole number 1 is one batch
        return EvaluationLoader(feeds, self.loading, limited=not uses_all) if feeds else []

    def teardown(self, stage: str) -> None:
        if self._loader is not None:
            self._loader.close()
        self._loader = None

    def on_exception(self, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt | SystemExit):  # after a fault, a worker may never answer
            self.teardown("fit")


def pretrained_of(settings: Settings, init_from: Path | None, begun: Begun | None) -> Pretrained:
    """The encoder of a run. `init_from` is its `earlier_model`."""
    begun_with = begun.config if begun and begun.tasks else None
    return Pretrained(str(init_from or settings.model.encoder), weights=not init_from, begun_with=begun_with)


def earlier_model(settings: Settings) -> Path | None:
    """The `model/` folder of `init_from`."""
    if (path := settings.init_from) is None:
        return None
    if settings.trust_code:
        allow_imports(path)
    if path.is_file():
        return model_of_checkpoint(path, settings.data.cache_dir, settings.trust_code)
    return find_model(path)


def _checked(
    tasks: Tasks | Settings, encoder: Any, mixing: Any, features: Sequence[Feature], arguments: Mapping[str, Any]
) -> Settings:
    """The constructor's arguments as settings. Objects stand there by name, and tables in memory become files."""
    changes = as_tree(DATA_KEYWORDS, arguments)
    if encoder is not None:
        changes["model"] = {"encoder": os.fspath(encoder)}
    if mixing is not None:
        changes["mixing"] = {"policy": import_path(mixing)}
    if isinstance(tasks, Settings):
        return with_changes(tasks, changes)
    changes["features"] = concealed("features", {str(number): as_target(each) for number, each in enumerate(features)})
    settings = with_changes(Settings(), changes)
    check_task_names(tasks)
    keys = {name: dict(task) if isinstance(task, TaskSpec) else task for name, task in tasks.items()}
    return with_changes(settings, {"tasks": with_inherited_keys(with_files(keys, settings.data.cache_dir))})
