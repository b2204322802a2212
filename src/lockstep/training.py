"""A training run, from its settings. `build` makes the Lightning objects, and `train` runs them on one rank."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ProgressBar

from lockstep import registry
from lockstep.callbacks import BestModel, Checkpointer, ProgressReport, RunFolder, SafeStop, TrainingLog, Watchdog
from lockstep.callbacks.gpu_advice import GpuAdvice, advice_on_settings
from lockstep.callbacks.run_folder import begun_run
from lockstep.config import trainer_parts
from lockstep.config.composing import as_yaml
from lockstep.config.loggers import run_loggers, started_loggers
from lockstep.data.checks import check_data
from lockstep.data.overview import show_overview
from lockstep.datamodule import MultiTaskDataModule, earlier_model, pretrained_of
from lockstep.distributed import gpus
from lockstep.distributed.layout import Layout
from lockstep.distributed.placement import check_precision
from lockstep.distributed.ranks import Ranks
from lockstep.distributed.zero import load_deepspeed
from lockstep.errors import InputError
from lockstep.feature import Feature
from lockstep.mixing import Plan
from lockstep.module import MultiTaskModule
from lockstep.score_table import ScoreTable
from lockstep.settings import Settings
from lockstep.storage import run_folder
from lockstep.storage.checkpoints import (
    LAST,
    Begun,
    CheckpointFiles,
    check_same_rows,
    load_checkpoint,
    with_begun_defaults,
)
from lockstep.storage.identity import differences, identity, with_defaults_listed
from lockstep.storage.manifest import allow_imports
from lockstep.terminal import logging_to

log = logging.getLogger(__name__)

ONE_CPU = Layout(cuda=False, devices=1)
PASSED_ON = {"precision", "gradient_clip_val", "log_every_n_steps", "num_sanity_val_steps", "enable_model_summary"}
PASSED_ON |= {"deterministic", "benchmark", "detect_anomaly", "profiler"}


@dataclass(frozen=True)
class Job:
    """All that `build` made. Nothing has been written to the run's folder yet."""

    settings: Settings  # with a value for each key that `speed=gpu` leaves to the GPU
    data: MultiTaskDataModule
    model: MultiTaskModule
    trainer: Trainer
    folder: RunFolder
    plan: Plan
    val_every: int | None  # steps between validations
    identity: dict[str, Any]  # all that decides the result: settings, and fingerprints of the contents

    @property
    def network(self) -> Any:
        return self.model.network

    @property
    def splits(self) -> Any:
        return self.data.splits


def build(
    settings: Settings,
    layout: Layout = ONE_CPU,
    run_dir: Path | None = None,
    begun: Begun | None = None,
    features: Sequence[Feature] = (),
) -> Job:
    """The data, the model, the callbacks and the Trainer. Every check of the input happens here, before training."""
    run_dir = run_dir or settings.run_dir or Path()
    if settings.trust_code and settings.ckpt_path:
        allow_imports(settings.ckpt_path)
    settings = gpus.suited(settings, layout, lambda: pretrained_of(settings, earlier_model(settings), begun).config)
    data = MultiTaskDataModule(
        settings,
        features=[*trainer_parts.features(settings.features), *features],
        teacher_device=layout.device,
        begun=begun,
        num_workers=layout.workers(settings.data.num_workers),
    )
    model = MultiTaskModule(data)

    epoch = data.epoch_steps(settings.trainer.limit_train_batches)
    # The patience of early stopping counts validations, so they stay as frequent as the epochs.
    interval = (
        1 if settings.early_stopping.patience else data.steps_worth_a_validation(settings.trainer.limit_val_batches)
    )
    duration = settings.trainer.with_auto_epochs(epoch, data.least_steps, interval)
    plan, val_every = data.plan(duration.steps(epoch)), duration.steps_between_validations(epoch)
    plan.counts(plan.steps)  # asks the policy about every step now, not in the middle of the run
    length = {"max_steps": plan.steps, "max_epochs": math.ceil(plan.steps / epoch), "limit_train_batches": epoch}
    validation: dict[str, Any] = {"limit_val_batches": 0}
    if data.splits["val"] and settings.trainer.limit_val_batches != 0:
        validation = {
            "limit_val_batches": settings.trainer.limit_val_batches or 1.0,
            "val_check_interval": val_every or plan.steps,
            "check_val_every_n_epoch": None,  # so the interval is in steps, and runs on across epochs
        }
    elif settings.early_stopping.patience:
        raise InputError("early_stopping.patience needs a task with a `val` set.")

    config = as_yaml(settings.model_dump(mode="json") | {"run_dir": str(run_dir)})
    run_identity = with_defaults_listed(identity(settings, model, data), model, data)
    folder = RunFolder(run_dir, run_identity, config)
    trainer = _trainer(settings, layout, folder, **length, **validation)
    model.check(trainer, data)
    return Job(settings, data, model, trainer, folder, plan, val_every, run_identity)


def _trainer(settings: Settings, layout: Layout, folder: RunFolder, **arguments: Any) -> Trainer:
    run_dir, options, stopping = folder.dir, settings.trainer, settings.early_stopping
    loggers = run_loggers(settings.loggers, run_dir)
    callbacks: list[Callback] = [
        Watchdog(settings.timeout_s, run_dir),
        TrainingLog(),
        *([GpuAdvice(layout)] if layout.cuda and layout.world_size > 1 else []),
        *trainer_parts.callbacks(settings.callbacks, run_dir),
    ]
    if stopping.patience:
        callbacks.append(EarlyStopping("val/score", stopping.min_delta, stopping.patience, mode="max"))
    own_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    callbacks += [
        BestModel(run_dir, settings.checkpoint.select),
        ProgressReport(bar=options.enable_progress_bar and not own_bar),
        SafeStop(),
        Checkpointer(run_dir, settings.checkpoint.every_n_steps, settings.checkpoint.keep),
        folder,
    ]
    with trainer_parts.misconfigurations_as_input_errors():
        trainer = Trainer(
            **trainer_parts.placement(layout, settings.strategy.name, settings.strategy.stage, options.precision),
            **options.model_dump(include=PASSED_ON),
            **arguments,
            callbacks=callbacks,
            logger=loggers,
            enable_progress_bar=own_bar,
            enable_autolog_hparams=False,  # they are in config.yaml
            default_root_dir=run_dir,
        )
    trainer.strategy.checkpoint_io = CheckpointFiles()
    return trainer


def train(settings: Settings, layout: Layout) -> None:
    """Train, or continue training, as one rank of `layout`."""
    ranks = Ranks(layout.rank, layout.world_size)
    run_dir = ranks.on_rank_zero(lambda: settings.run_dir or run_folder.default_run_dir(settings.digest()))
    if begun := ranks.on_every_rank(lambda: begun_run(run_dir, settings.ckpt_path)):
        settings = with_begun_defaults(settings, begun)
    ranks.on_every_rank(lambda: check_precision(settings, layout.cuda))  # it may have begun on a GPU
    for several_runs in registry.all_of("hooks", "train", settings.changed_keys()):
        if several_runs(settings, layout, run_dir):  # it has called `train` for each
            return
    fit(build_on_all_ranks(settings, layout, run_dir, begun), settings, layout, begun)


def fit(job: Job, settings: Settings, layout: Layout, begun: Begun | None) -> None:
    """Claim the folder of the `job` that was built from `settings`, and train in it, unless its run has finished."""
    ranks, run_dir = Ranks(layout.rank, layout.world_size), job.folder.dir
    ranks.on_rank_zero(lambda: _check_data(job, begun))
    try:
        if job.folder.claim(ranks):
            log.info(f"The run in {run_dir} has finished, and is left as it is.")
            return ranks.on_rank_zero(lambda: ScoreTable(run_folder.Run(run_dir).metrics, job.data.tasks).show())
        ckpt_path, step = ranks.on_rank_zero(lambda: _checkpoint(run_dir, settings, job))
        with logging_to(run_dir / "train.log"), started_loggers(job.trainer, settings, run_dir):
            device = "CPU rank" if layout.accelerator == "cpu" else "GPU"
            where = f"{ranks.world_size} {device}s" if ranks.world_size > 1 else f"1 {device}"
            log.info(f"Training {settings.model.encoder} on {where}, in {run_dir}")
            gpus.show_choice(settings, job.settings, layout)
            for advice in advice_on_settings(settings, job.settings, layout, resumes=bool(ckpt_path)):
                log.info(advice)
            if settings.optim.lr == "auto":
                log.info(
                    f"The peak learning rate is {job.model.optimization.lr:g}, which suits this encoder (optim.lr)."
                )
            ranks.on_rank_zero(lambda: show_overview(job.splits, job.plan, job.data.training_feeds))
            for name, target in settings.features.items():
                log.info(f"The feature {name} is on: {target['_target_']}")
            if ckpt_path:
                log.info(f"Resuming after step {step}.")
            job.trainer.fit(job.model, datamodule=job.data, ckpt_path=ckpt_path)
    finally:
        job.folder.release()


def build_on_all_ranks(
    settings: Settings, layout: Layout, run_dir: Path, begun: Begun | None = None, features: Sequence[Feature] = ()
) -> Job:
    """Rank 0 builds first and fills the caches. Then all compare what they built, since ranks that differ hang."""
    ranks = Ranks(layout.rank, layout.world_size)
    if settings.strategy.name == "deepspeed":
        ranks.on_every_rank(lambda: load_deepspeed(layout.cuda))
    torch.manual_seed(settings.seed % 2**63)  # for users' own code; Lockstep's draws are all keyed
    job = ranks.rank_zero_first(lambda: build(settings, layout, run_dir, begun, features))
    shared = {
        "run_dir": str(settings.run_dir),
        "strategy": settings.strategy.model_dump(),
        "callbacks": sorted(settings.callbacks),
        "data.micro_batch_size": settings.data.micro_batch_size,
        "trainer.log_every_n_steps": settings.trainer.log_every_n_steps,
        "checkpoint.every_n_steps": settings.checkpoint.every_n_steps,
        "the planned steps per task": job.plan.counts(job.plan.steps),
    }
    first, *others = ranks.all_gather(job.identity | shared | run_folder.versions())

    def compare() -> None:
        for rank, other in enumerate(others, 1):
            if found := differences(first, other):
                raise InputError(f"Ranks 0 and {rank} disagree on {found}. All need the same settings and files.")

    ranks.on_rank_zero(compare)
    return job


def _check_data(job: Job, begun: Begun | None) -> None:
    """A new run needs data without grave doubts, and a resumed one the rows that it began with."""
    if begun is None:
        check_data(job.splits)
    elif not ((job.folder.dir / "metrics.json").exists() or differences(begun.identity, job.identity)):
        check_same_rows(begun, job.data)


def _checkpoint(run_dir: Path, settings: Settings, job: Job) -> tuple[Path | None, int]:
    """The checkpoint to resume and its step. The run's own wins, or every requeue would go back to `ckpt_path`."""
    if (run_dir / LAST).exists():
        return run_dir / LAST, load_checkpoint(run_dir / LAST)["global_step"]
    if settings.ckpt_path is None:
        return None, 0
    checkpoint = load_checkpoint(settings.ckpt_path)
    if "identity" not in checkpoint:
        raise InputError("ckpt_path: it holds only weights, or comes from a Trainer of your own. Resume it there.")
    if found := differences(checkpoint["identity"], job.identity):
        raise InputError(f"ckpt_path: its run differs in {found}. To start from its weights, use init_from.")
    if checkpoint.get("finished"):
        raise InputError("ckpt_path: its run has finished. To train on from its model, use init_from.")
    if checkpoint["audit"]["validations"] and settings.checkpoint.select != "last":
        log.warning("a checkpoint holds no earlier model, so the best is chosen among the steps still to come.")
    return settings.ckpt_path, checkpoint["global_step"]
