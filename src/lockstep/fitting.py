"""Set up Lightning's `Trainer` for a job, and fit."""

from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy

from lockstep.assembly import Job, loading, place
from lockstep.callbacks.conductor import Conductor
from lockstep.callbacks.progress import ProgressReport
from lockstep.datamodule import MultiTaskData
from lockstep.distributed import signals
from lockstep.distributed.lightning_internals import leave_signals_alone, set_global_step
from lockstep.distributed.ranks import Ranks
from lockstep.distributed.watchdog import Watchdog
from lockstep.distributed.zero import ZeroStrategy
from lockstep.errors import InputError
from lockstep.module import MultiTaskModule
from lockstep.settings import Settings

PASSED_ON = {"precision", "enable_model_summary", "deterministic", "benchmark", "detect_anomaly", "profiler"}


def fit(
    job: Job, settings: Settings, ranks: Ranks, run_dir: Path, checkpoint: dict[str, Any], watchdog: Watchdog
) -> None:
    options = settings.trainer
    val_sets = job.splits["val"] if options.limit_val_batches != 0 else {}
    module = MultiTaskModule(place(job.network, settings, ranks, training=True), settings, ranks, val_sets)
    if checkpoint:  # before the strategy makes its own copies
        job.network.load_weights(checkpoint["state_dict"])
    data = MultiTaskData(job.splits, job.plan, loading(settings, ranks), options.limit_val_batches)
    conductor = Conductor(module, job.plan, job.val_every, watchdog, run_dir, job.identity, checkpoint)
    callbacks: list[Callback] = [
        *ranks.rank_zero_first(lambda: _instantiate("callbacks", settings.callbacks)),
        conductor,
    ]
    if ranks.rank == 0:
        callbacks.append(ProgressReport(conductor, options.enable_progress_bar))
    loggers = ranks.rank_zero_first(lambda: _loggers(settings, run_dir) if ranks.rank == 0 else [DummyLogger()])
    strategy = _strategy(settings, ranks)
    trainer = Trainer(
        accelerator="cuda" if ranks.layout.cuda else "cpu",
        devices=list(ranks.layout.gpus) or ranks.layout.devices,
        num_nodes=ranks.layout.nodes,
        strategy=strategy,
        plugins=TorchElasticEnvironment() if isinstance(strategy, DDPStrategy) else LightningEnvironment(),
        # The whole run is one Lightning epoch, and the conductor says when to validate and save.
        max_steps=job.plan.steps,
        max_epochs=1,
        accumulate_grad_batches=data.loader.micro_batches,
        use_distributed_sampler=False,
        limit_val_batches=1.0 if val_sets else 0,
        num_sanity_val_steps=-1 if conductor.validation_due else options.num_sanity_val_steps,
        callbacks=callbacks,
        logger=loggers,
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=run_dir,
        **options.model_dump(include=PASSED_ON),
    )
    leave_signals_alone(trainer)
    set_global_step(trainer, conductor.step)
    with signals.deferred():
        try:
            trainer.fit(module, datamodule=data)
        finally:
            for logger in loggers:
                if isinstance(logger, WandbLogger):  # it would wait for an orderly exit, which a rank never makes
                    logger.experiment.finish()


def _strategy(settings: Settings, ranks: Ranks) -> Strategy:
    if settings.strategy.name == "deepspeed":
        return ZeroStrategy(settings.strategy.stage, half="16" in settings.trainer.precision)
    if ranks.world_size == 1:
        return SingleDeviceStrategy(ranks.device)
    # Looking for unused parameters also keeps DDP's buckets fixed, and so the order of its sums.
    return DDPStrategy(find_unused_parameters=True, gradient_as_bucket_view=True)


def _loggers(settings: Settings, run_dir: Path) -> list[Logger]:
    """They start empty: after a resume, the ledger logs its whole history again."""
    for old in run_dir.glob("tensorboard/events.out.tfevents.*"):
        old.unlink()
    own = _instantiate("loggers", settings.loggers, save_dir=str(run_dir))
    csv = CSVLogger(run_dir, "csv", "", flush_logs_every_n_steps=1)  # its default waits for a row at step 99, 199, …
    return [csv, TensorBoardLogger(run_dir, "tensorboard", "", default_hp_metric=False), *own]


def _instantiate(key: str, targets: dict[str, dict[str, Any]], **defaults: Any) -> list[Any]:
    made = []
    for name, target in targets.items():
        if "_target_" not in target:
            raise InputError(f"{key}.{name}._target_ is missing.")
        try:
            made.append(instantiate(defaults | target, _convert_="all"))
        except InstantiationException as error:
            raise InputError(f"{key}.{name}: {' '.join(str(error.__cause__ or error).split())[:300]}") from None
    return made
