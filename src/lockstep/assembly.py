"""Build a job's parts from its settings. Every check of the input happens here, before training."""

import inspect
import logging
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from lockstep.data.cache import Cache
from lockstep.data.prepare import Preparer, Splits
from lockstep.datamodule import Loading
from lockstep.distributed.ranks import Ranks
from lockstep.errors import InputError
from lockstep.imports import resolve
from lockstep.mixing import Plan, Policy
from lockstep.mixing.policies import POLICIES
from lockstep.model.manifest import WEIGHTS, find_model
from lockstep.model.network import Network
from lockstep.model.pretrained import Pretrained
from lockstep.model.saving import start_from, weights_digest
from lockstep.settings import Settings

log = logging.getLogger(__name__)

MAX_AUTO_WORKERS = 4


@dataclass(frozen=True)
class Job:
    network: Network
    splits: Splits
    plan: Plan
    val_every: int | None
    identity: dict[str, Any]  # all that decides the result: settings, and fingerprints of the contents


def preparer(settings: Settings) -> Preparer:
    return Preparer(settings.data.root, Cache(settings.data.cache_dir), settings.seed)


def assemble(settings: Settings) -> Job:
    policy = _policy(settings)
    earlier = find_model(settings.init_from) if settings.init_from else None
    pretrained = Pretrained(str(earlier or settings.model.encoder), settings.model.dropout, weights=not earlier)
    prepare, tasks = preparer(settings), {}
    for name, spec in settings.tasks.items():
        key = f"tasks.{name}.max_length" if spec.max_length else "data.max_length"
        max_length = pretrained.max_length(spec.max_length or settings.data.max_length, key)
        tasks[name] = prepare.task(name, spec, pretrained.tokenizer, max_length)

    network = Network(pretrained, tasks, settings.seed)
    if earlier:
        kept = start_from(network, earlier)
        log.info(f"Starting from {earlier / WEIGHTS}, with the heads of: {', '.join(kept) or 'no task'}.")
        pretrained.name = settings.model.encoder
    for name, task in tasks.items():
        if task.head == "masked_lm" and network.head(name).new:
            log.info(f"{earlier or pretrained.name} has no masked-LM head, so {name} starts with a new one.")
    if settings.model.gradient_checkpointing:
        network.encoder.checkpoint_gradients()

    splits = prepare.splits(tasks)
    plan, val_every = _plan(settings, splits, policy)
    if settings.early_stopping.patience and not (splits["val"] and settings.trainer.limit_val_batches != 0):
        raise InputError("early_stopping.patience needs a task with a `val` set.")
    identity = settings.decisive() | {
        "tasks": sorted(tasks),
        "content of the tokenizer": pretrained.tokenizer.fingerprint,
        "content of the encoder": weights_digest(network.encoder),
    }
    for split, feeds in splits.items():
        identity |= {f"content of tasks.{name}.{split}": feed.rows.fingerprint for name, feed in feeds.items()}
    return Job(network, splits, plan, val_every, identity)


def _policy(settings: Settings) -> Policy:
    name, options = settings.mixing.policy, settings.mixing.model_extra or {}
    found = resolve(name, POLICIES, "mixing.policy")
    try:
        policy: Any = found(**options) if inspect.isclass(found) else partial(found, **options)
        inspect.signature(policy).bind({}, 0, 1)
    except (TypeError, ValueError) as error:
        given = ", ".join(f"mixing.{key}={value}" for key, value in options.items()) or "no arguments"
        raise InputError(f"mixing: {name} cannot be used with {given}: {error}.") from None
    return policy


def _plan(settings: Settings, splits: Splits, policy: Policy) -> tuple[Plan, int | None]:
    """The plan, and the steps between validations."""
    trainer, specs = settings.trainer, settings.tasks
    plan_of = partial(
        Plan,
        {name: len(feed) for name, feed in splits["train"].items()},
        {name: spec.batch_size or settings.data.batch_size for name, spec in specs.items()},
        probs={name: spec.prob for name, spec in specs.items() if spec.prob is not None},
        policy=policy,
        seed=settings.seed,
    )
    epoch = plan_of().epoch_steps
    epoch = min(epoch, _steps(trainer.limit_train_batches, epoch) or epoch)
    if not (steps := trainer.max_steps or (trainer.max_epochs or 0) * epoch):
        raise InputError("Set trainer.max_steps or trainer.max_epochs: the schedule needs the run's length.")
    plan = plan_of(steps=steps)
    plan.counts(steps)  # asks the policy about every step now, not in the middle of the run
    return plan, _steps(trainer.val_check_interval, epoch) or (trainer.check_val_every_n_epoch or 0) * epoch or None


def _steps(count_or_share: float | None, epoch: int) -> int | None:
    return max(1, math.floor(count_or_share * epoch)) if isinstance(count_or_share, float) else count_or_share


def loading(settings: Settings, ranks: Ranks) -> Loading:
    data = settings.data
    # On the CPU a worker would only take a core from the model.
    auto = min(MAX_AUTO_WORKERS, ranks.cpus - 1) if ranks.layout.cuda else 0
    workers = auto if data.num_workers == "auto" else data.num_workers
    return Loading(data.batch_size, data.micro_batch_size, ranks.rank, ranks.world_size, workers)


def place(network: Network, settings: Settings, ranks: Ranks, training: bool = False) -> Network:
    """Move the network to this rank's device, and switch it to packed input."""
    network.to(ranks.device, torch.float64 if settings.trainer.precision == "64-true" else None)
    if settings.model.packed:
        network.encoder.pack(settings.model.attention, settings.model.compile if training else None)
    return network
