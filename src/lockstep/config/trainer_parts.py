"""The strategy, the loggers, and the user's callbacks and features, as `training.build` needs them."""

import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lockstep.distributed.layout import Layout
from lockstep.distributed.zero import ZeroStrategy
from lockstep.errors import InputError
from lockstep.feature import Feature
from lockstep.files import write_text
from lockstep.settings import Targets
from lockstep.storage.checkpoints import LAST
from lockstep.storage.run_folder import WANDB_ID


def placement(layout: Layout, strategy_name: str, zero_stage: int, precision: str) -> dict[str, Any]:
    """The `Trainer` arguments that say where it runs. The ranks have been started, so Lightning starts none."""
    strategy: Strategy
    if strategy_name == "deepspeed":
        strategy = ZeroStrategy(zero_stage, half="16" in precision)
    elif layout.world_size > 1:
        strategy = DDPStrategy(gradient_as_bucket_view=True)
    else:
        strategy = SingleDeviceStrategy(layout.device)
    return {
        "accelerator": layout.accelerator,
        "devices": list(layout.gpus) or layout.devices,
        "num_nodes": layout.nodes,
        "strategy": strategy,
        "plugins": TorchElasticEnvironment() if isinstance(strategy, DDPStrategy) else LightningEnvironment(),
    }


def loggers(targets: Targets, run_dir: Path) -> list[Logger]:
    """CSV and TensorBoard logs in the run's folder, and then the user's loggers."""
    csv = CSVLogger(run_dir, "csv", "", flush_logs_every_n_steps=1)  # its default waits for a row at step 99, 199, …
    own = [_logger(name, {"save_dir": str(run_dir), **each}, run_dir) for name, each in targets.items()]
    return [csv, TensorBoardLogger(run_dir, "tensorboard", "", default_hp_metric=False), *own]


def _logger(name: str, target: dict[str, Any], run_dir: Path) -> Logger:
    """A `WandbLogger` without an id of the user's gets the one that the folder recorded, or else a new one."""
    logger = _instantiate(f"loggers.{name}", target, Logger)
    if isinstance(logger, WandbLogger) and logger.version is None:
        run_id = os.environ.get("WANDB_RUN_ID") or _wandb_id(run_dir) or secrets.token_hex(6)
        return _instantiate(f"loggers.{name}", target | {"id": run_id}, Logger)
    return logger


def _wandb_id(run_dir: Path) -> str | None:
    path = run_dir / WANDB_ID
    return path.read_text(errors="replace").strip() if path.is_file() else None


def starting_empty(loggers: Sequence[Logger], run_dir: Path) -> list[Logger]:
    """The loggers that need a checkpoint's history again: all but a W&B run that is being continued."""
    return [each for each in loggers if not (isinstance(each, WandbLogger) and each.version == _wandb_id(run_dir))]


def record_wandb(trainer: Trainer, run_dir: Path) -> None:
    """Write the W&B run's id to the folder, so that a resumed or requeued job continues that run."""
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger) and trainer.is_global_zero:
            write_text(run_dir / WANDB_ID, f"{logger.version}\n")


def finish_wandb(trainer: Trainer, failed: bool) -> None:
    """Weights & Biases would otherwise wait for an orderly exit, which a rank never makes."""
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            logger.experiment.finish(exit_code=1 if failed else 0)


def callbacks(targets: Targets, run_dir: Path) -> list[Callback]:
    """The user's callbacks. A `ModelCheckpoint` writes to `checkpoints/<its name>/` unless it has a `dirpath`."""
    made, ours = [], (run_dir / LAST).parent
    for name, target in targets.items():
        callback = _instantiate(f"callbacks.{name}", target, Callback)
        if isinstance(callback, ModelCheckpoint):
            callback.dirpath = callback.dirpath or str(ours / name)
            if Path(callback.dirpath).resolve() == ours.resolve():
                raise InputError(f"callbacks.{name}.dirpath: {ours} holds the run's own checkpoints. Leave it out.")
        made.append(callback)
    return made


def features(targets: Targets) -> list[Feature]:
    return [_instantiate(f"features.{name}", target, Feature) for name, target in targets.items()]


@contextmanager
def misconfigurations_as_input_errors() -> Iterator[None]:
    try:
        yield
    except (MisconfigurationException, RuntimeError) as error:
        raise InputError(f"trainer: {_one_line(error)}") from None


def _instantiate(key: str, target: Mapping[str, Any], kind: type) -> Any:
    if "_target_" not in target:
        raise InputError(f"{key}._target_ is missing.")
    try:
        made = instantiate(dict(target), _convert_="all")
    except InstantiationException as error:
        raise InputError(f"{key}: {_one_line(error.__cause__ or error)}") from None
    if not isinstance(made, kind):
        raise InputError(
            f"{key}: {target['_target_']} is not a {'Lockstep' if kind is Feature else 'Lightning'} {kind.__name__}."
        )
    return made


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300]
