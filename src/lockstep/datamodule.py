"""The `LightningDataModule`: it reads, checks and tokenises the tasks, and serves one global batch per step."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer

from lockstep.data.cache import Cache
from lockstep.data.feeds import StreamFeed, TaskFeed
from lockstep.data.joint import JointFeed
from lockstep.data.loading import EvaluationLoader, Loading, TrainingLoader
from lockstep.data.prepare import Preparer
from lockstep.data.tables import as_file, with_files
from lockstep.data.unlabelled import unlabelled_feed
from lockstep.defaults import DEFAULT_PIECES, MICRO_BATCH_TOKENS
from lockstep.errors import InputError, suggest
from lockstep.features.kept_tasks import kept_tasks
from lockstep.features.teaching import taught_feeds
from lockstep.mixing import Plan, Policy
from lockstep.mixing.policies import find_policy
from lockstep.model.pretrained import Pretrained
from lockstep.schema import check_task_names, checked_count, validated
from lockstep.storage.manifest import find_model
from lockstep.storage.trust import allow_imports
from lockstep.tasks.base import Task
from lockstep.tasks.joining import joint_groups, with_inherited_keys
from lockstep.tasks.spec import TaskSpec

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def default_cache_dir() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "lockstep")
    return Path(os.environ.get("LOCKSTEP_CACHE", shared)).expanduser()


class MultiTaskDataModule(LightningDataModule):
    """The data of a mix of tasks. The constructor reads and checks all of it, so bad input fails at once.

    A training batch is one optimizer step: a `Step`, with this rank's micro-batches of one task.
    An epoch has as many steps as all tasks together have batches.

    Args:
        tasks: Each task's keys, as in a task file. Its `train`, `val` and `test` may also be a DataFrame,
            a `datasets.Dataset` or a list of dicts.
        encoder: A hub name or a folder. It gives the tokenizer here, and the weights in `MultiTaskModule`.
        batch_size: Examples per optimizer step, over all devices.
        micro_batch_size: The most examples on one device at once.
        micro_batch_tokens: The most tokens on one device at once. None is no limit.
        max_length: Tokens per input. None is 128, or the encoder's limit if that is lower.
        mixing: The policy that divides the steps among tasks without a `prob`: a name, an import path or a function.
        exact: Cut each batch into this many pieces, for the same bits on up to that many ranks. True is 8.
        seed: Decides the order, the held-out rows, the heads' first weights and the dropout masks.
        num_workers: Loader processes per rank.
        init_from: A run or a `model/` folder to start from, in place of `encoder`.
        keep_tasks: The tasks of `init_from` that `tasks` does not name stay in the model, with frozen heads.
        rehearse: Whether a kept task also gets steps on its own training data, if that can still be found.
        teacher: A run or a `model/` folder to distil from, for the tasks that name no `teacher` of their own.
        teacher_device: Where teachers run. They do so once, here.
        trust_code: Let kinds and heads be imported from modules inside `init_from` or a teacher's folder.
        predict: The unlabelled input of `Trainer.predict`, by task. The default is the test sets, or else the
            validation sets.
        root: The base of relative paths.
        cache_dir: Where tokens are kept. The default is `$LOCKSTEP_CACHE`, or `~/.cache/lockstep`.

    Attributes:
        tasks: The `Task` of each name, with its labels.
        kept: Those of them that `keep_tasks` added.
        splits: For "train", "val" and "test", the feed of each set.
        groups: Each task that has steps of its own, with all that train in them: itself, and those that join it.
        training_feeds: The feed that those steps draw from.
    """

    def __init__(
        self,
        tasks: Mapping[str, Mapping[str, Any] | TaskSpec],
        encoder: str | os.PathLike[str] = DEFAULT_ENCODER,
        *,
        batch_size: int = 32,
        micro_batch_size: int | None = None,
        micro_batch_tokens: int | None = MICRO_BATCH_TOKENS,
        max_length: int | None = None,
        mixing: str | Policy = "temperature",
        exact: int | bool | None = None,
        seed: int = 0,
        num_workers: int = 0,
        init_from: str | os.PathLike[str] | None = None,
        keep_tasks: bool = False,
        rehearse: bool = True,
        teacher: str | os.PathLike[str] | None = None,
        teacher_device: str | torch.device = "cpu",
        trust_code: bool = False,
        predict: Mapping[str, Any] | None = None,
        root: str | os.PathLike[str] = ".",
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        self.seed, self.policy = seed, find_policy(mixing) if isinstance(mixing, str) else mixing
        self.loading = Loading(
            checked_count("batch_size", batch_size),
            checked_count("micro_batch_size", micro_batch_size),
            num_workers=num_workers,
            micro_batch_tokens=checked_count("micro_batch_tokens", micro_batch_tokens),
            exact=checked_count("exact", DEFAULT_PIECES if exact is True else exact or None),
        )
        cache = Cache(Path(cache_dir).expanduser() if cache_dir else default_cache_dir())
        check_task_names(tasks)
        keys = {name: dict(task) if isinstance(task, TaskSpec) else task for name, task in tasks.items()}
        keys = with_inherited_keys(with_files(keys, cache.folder))
        specs = {name: validated(TaskSpec, task, f"tasks.{name}.") for name, task in keys.items()}
        self.groups = joint_groups(specs)

        self.init_from = find_model(init_from) if init_from else None
        if trust_code and init_from:
            allow_imports(Path(init_from))
        self.pretrained = Pretrained(os.fspath(self.init_from or encoder), weights=not self.init_from)
        self._preparer = Preparer(Path(root).expanduser().absolute(), cache, seed)
        self.tasks = {}
        for name, spec in specs.items():
            key = f"tasks.{name}.max_length" if spec.max_length else "data.max_length"
            length = self.pretrained.max_length(spec.max_length or max_length, key)
            self.tasks[name] = self._preparer.task(name, spec, self.pretrained.tokenizer, length)
        self.splits = self._preparer.splits(self.tasks)
        default = Path(teacher).expanduser() if teacher else None
        taught, self._teachers = taught_feeds(
            self.splits["train"], default, self._preparer, trust_code, torch.device(teacher_device)
        )
        self.splits["train"] |= taught
        self.kept: dict[str, Task] = {}
        if keep_tasks:
            self._keep_earlier_tasks(rehearse, trust_code)
        self.training_feeds: dict[str, TaskFeed | JointFeed] = {}
        for host, names in self.groups.items():
            feeds = {name: self.splits["train"][name] for name in names}
            self.training_feeds[host] = JointFeed(feeds, cache) if len(feeds) > 1 else feeds[host]
        self._to_predict = {name: self._unlabelled(name, source) for name, source in (predict or {}).items()}
        self._loader: TrainingLoader | None = None
        self._check_pieces()

    def _keep_earlier_tasks(self, rehearse: bool, trust_code: bool) -> None:
        if self.init_from is None:
            raise InputError("keep_tasks needs init_from: the model whose tasks are to stay.")
        self.kept, splits = kept_tasks(self.init_from, self.tasks, self._preparer, rehearse, trust_code)
        self.tasks |= self.kept
        self.groups |= {name: [name] for name in splits["train"]}
        for split, feeds in splits.items():
            self.splits[split] |= feeds

    def plan(self, steps: int | None = None) -> Plan:
        """The task and the rows of each step, in a run of that many steps. The default is one epoch."""
        specs = {name: self.tasks[name].spec for name in self.groups}
        probs = {name: spec.prob for name, spec in specs.items() if spec.prob is not None}
        if len(probs) == len(specs.keys() - self.kept):  # no share is left over, so a kept task gets the mean one
            probs |= dict.fromkeys(specs.keys() & self.kept, fmean(probs.values()))
        return Plan(
            {name: len(feed) for name, feed in self.training_feeds.items()},
            {name: spec.batch_size or self.loading.batch_size for name, spec in specs.items()},
            probs=probs,
            policy=self.policy,
            seed=self.seed,
            steps=steps,
        )

    def epoch_steps(self, limit_train_batches: float | None = None) -> int:
        """The steps in an epoch. As in Lightning, a whole number limits them and a fraction is a share of them."""
        steps = self.plan().epoch_steps
        if isinstance(limit_train_batches, float):
            return max(1, math.floor(limit_train_batches * steps))
        return min(steps, limit_train_batches or steps)

    def total_steps(self, trainer: Trainer) -> int:
        """The optimizer steps that `trainer` will take. The mix and the schedule depend on this number."""
        by_epochs = (trainer.max_epochs or -1) * self.epoch_steps(trainer.limit_train_batches)
        if not (limits := [steps for steps in (trainer.max_steps, by_epochs) if steps >= 0]):
            raise InputError("Set trainer.max_steps or trainer.max_epochs: the schedule needs the run's length.")
        return min(limits)

    def fingerprints(self) -> dict[str, Any]:
        """The tasks' names, and hashes of the tokenizer, of each set of rows and of each teacher."""
        found = {"tasks": sorted(self.tasks), "content of the tokenizer": self.pretrained.tokenizer.fingerprint}
        for split, feeds in self.splits.items():
            found |= {f"content of tasks.{name}.{split}": feed.rows.fingerprint for name, feed in feeds.items()}
        return found | self._teachers

    def own_loading(self) -> Loading:
        """The loading settings, with this rank's place in the attached `Trainer`."""
        if self.trainer is None:
            return self.loading
        return replace(self.loading, rank=self.trainer.global_rank, world_size=self.trainer.world_size)

    def train_dataloader(self) -> TrainingLoader:
        trainer = self.trainer
        plan = self.plan(self.total_steps(trainer) if trainer else None)
        self._loader = TrainingLoader(
            self.training_feeds, plan, self.own_loading(), lambda: trainer.global_step if trainer else 0
        )
        return self._loader

    def val_dataloader(self) -> Any:
        return self._evaluation_loader(self.splits["val"], "limit_val_batches")

    def test_dataloader(self) -> Any:
        if not self.splits["test"]:
            raise InputError("No task has a `test` set.")
        return self._evaluation_loader(self.splits["test"], "limit_test_batches")

    def predict_dataloader(self) -> Any:
        if not (feeds := self._to_predict or self.splits["test"] or self.splits["val"]):
            raise InputError("There is nothing to predict. Give MultiTaskDataModule(predict={task: rows}).")
        return self._evaluation_loader(feeds, "limit_predict_batches")

    def teardown(self, stage: str) -> None:
        if self._loader is not None:
            self._loader.close()
        self._loader = None

    def on_exception(self, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt | SystemExit):  # after a fault, a worker may never answer
            self.teardown("fit")

    def _evaluation_loader(self, feeds: Mapping[str, TaskFeed], limit: str) -> Any:
        limited = repr(getattr(self.trainer, limit, 1.0)) != "1.0"
        return EvaluationLoader(feeds, self.own_loading(), limited) if feeds else []

    def _unlabelled(self, name: str, source: Any) -> StreamFeed:
        if name not in self.tasks:
            raise InputError(f"predict: there is no task {name!r}. {suggest(name, self.tasks)}")
        task, path = self.tasks[name], as_file(source, f"predict.{name}", self._preparer.cache.folder)
        return unlabelled_feed(task, path, self._preparer.root)

    def _check_pieces(self) -> None:
        """A smaller micro-batch would cut a piece, and so change the order of its sums."""
        pieces, limit, largest = self.loading.exact, self.loading.micro_batch_size, max(self.plan().batch_size.values())
        if pieces and limit and math.ceil(largest / pieces) > limit:
            raise InputError(
                f"exact={pieces} runs {math.ceil(largest / pieces)} examples at once, and micro_batch_size is {limit}. "
                f"Set exact={math.ceil(largest / limit)}, or limit memory with micro_batch_tokens."
            )
