"""The run's loggers. Those of the user start only when training does, since a tracker then opens a run."""

import os
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CometLogger, CSVLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from lockstep.callbacks import TrainingLog
from lockstep.config.trainer_parts import as_input_errors, factory_of
from lockstep.distributed.lightning_internals import callbacks_of
from lockstep.distributed.ranks import Ranks
from lockstep.errors import Exit, InputError
from lockstep.files import write_text
from lockstep.scoring import flatten
from lockstep.settings import Settings, Targets
from lockstep.storage.checkpoints import LAST
from lockstep.storage.run_folder import LOGGER_ID, Run


def run_loggers(targets: Targets, run_dir: Path) -> list[Logger]:
    """CSV and TensorBoard logs in the run's folder. The user's loggers are only checked."""
    for name in targets:
        tracker = _tracker(name, targets[name])
        if tracker.package and not find_spec(tracker.package):
            raise InputError(f"loggers.{name}: it needs a package. Run: pip install {tracker.requirement}")
    csv = CSVLogger(run_dir, "csv", "", flush_logs_every_n_steps=1)  # its default waits for a row at step 99, 199, …
    return [csv, TensorBoardLogger(run_dir, "tensorboard", "", default_hp_metric=False)]


@contextmanager
def started_loggers(trainer: Trainer, settings: Settings, run_dir: Path) -> Iterator[None]:
    """Give `trainer` the user's loggers. They get the settings first, and the saved model's scores last.

    A resumed job continues its run in a tracker. All other logs start empty, and `TrainingLog` gives them the
    checkpoint's history, so that they hold each step once.
    """
    ranks = Ranks.of(trainer)
    for old in run_dir.glob("tensorboard/events.out.tfevents.*") if ranks.rank == 0 else ():
        old.unlink()
    empty = list(trainer.loggers)

    def start(name: str) -> Logger:
        tracker, id_file = _tracker(name, settings.loggers[name]), run_dir / LOGGER_ID.format(name)
        is_resumed = ranks.rank == 0 and id_file.is_file() and (run_dir / LAST).exists()
        run_id = id_file.read_text(errors="replace").strip() if is_resumed else None
        with as_input_errors(f"loggers.{name}"):
            logger = tracker.start(run_dir, run_id)
            if ranks.rank == 0:
                stack.enter_context(_ending(logger))
                if not (run_id and logger.version == run_id):
                    logger.log_hyperparams(_parameters(settings.model_dump(mode="json") | {"run_dir": str(run_dir)}))
                    empty.append(logger)
                if tracker.package:
                    write_text(id_file, f"{logger.version}\n")
        return logger

    with ExitStack() as stack:
        own = ranks.on_every_rank(lambda: [start(name) for name in settings.loggers])
        trainer.loggers = [*trainer.loggers, *own]
        callbacks_of(trainer, TrainingLog)[0].replay_to = empty
        yield
        for logger in own if ranks.rank == 0 else ():
            logger.log_metrics(_final_scores(Run(run_dir)), Run(run_dir).metrics["step"])


@contextmanager
def _ending(logger: Logger) -> Iterator[None]:
    """A tracker would otherwise wait for an orderly exit, which a rank never makes."""
    status = "failed"
    try:
        yield
        status = "success"
    except Exit:  # saved after a signal, to be continued
        status = "aborted"
        raise
    finally:
        logger.finalize("KILLED" if isinstance(logger, MLFlowLogger) and status == "aborted" else status)
        if isinstance(logger, WandbLogger):
            logger.experiment.finish(exit_code=int(status == "failed"))
        elif isinstance(logger, CometLogger):
            logger.experiment.end()


def _parameters(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The settings that have a value, by keys as long as `tasks.intent.labels`. Longer ones could hold any text."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict) and prefix.count(".") < 2:
            flat |= _parameters(value, f"{prefix}{key}.")
        elif value not in (None, [], {}):
            flat[f"{prefix}{key}"] = str(value) if isinstance(value, dict | list) else value
    return flat


def _final_scores(run: Run) -> dict[str, float]:
    """`val/…` is the history of the validations, whose last need not be of the saved model."""
    scores = flatten(run.metrics["val"], "final/val", None) | flatten(run.metrics["test"], "test", None)
    return {key: value for key, value in (scores | {"final/val/score": run.score}).items() if value is not None}


class Tracker:
    """How a logger is started. The subclasses are for services that can continue a run."""

    package = requirement = ""  # its names for `import` and for pip

    def __init__(self, make: Any, arguments: dict[str, Any]) -> None:
        self.make, self.arguments = make, arguments

    def start(self, run_dir: Path, run_id: str | None) -> Logger:
        """`run_id` is the run to continue, unless the user names one."""
        return self.make(**{"save_dir": str(run_dir)} | self.arguments)


class Wandb(Tracker):
    package = requirement = "wandb"

    def start(self, run_dir: Path, run_id: str | None) -> Logger:
        run_id = os.environ.get("WANDB_RUN_ID") or run_id or secrets.token_hex(6)
        return self.make(**{"save_dir": str(run_dir), "id": run_id} | self.arguments)


class Comet(Tracker):
    package, requirement = "comet_ml", "comet-ml"

    def start(self, run_dir: Path, run_id: str | None) -> Logger:
        run_id = os.environ.get("COMET_EXPERIMENT_KEY") or run_id
        arguments = {"offline_directory": str(run_dir / "comet"), "experiment_key": run_id} | self.arguments
        if arguments.get("online") is False:  # Lightning would disable the experiment, which then saves nothing
            os.environ["COMET_START_ONLINE"], arguments["online"] = "0", None
        return self.make(**arguments)


class MLflow(Tracker):
    package, requirement = "mlflow", "mlflow-skinny sqlalchemy alembic"

    def start(self, run_dir: Path, run_id: str | None) -> Logger:
        from mlflow.exceptions import MlflowException

        make: Any = MLFlowLoggerForAnyScript if self.make is MLFlowLogger else self.make
        logger = make(**{"save_dir": str(run_dir), "run_id": run_id} | self.arguments)
        if run_id:
            try:
                logger.experiment.update_run(logger.run_id, "RUNNING")
            except MlflowException as error:
                if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                    raise
                return self.start(run_dir, None)  # the run has been deleted, or this is another server
        return logger


class MLFlowLoggerForAnyScript(MLFlowLogger):
    """MLflow takes any letter in a score's name. Lightning deletes those outside ASCII, and so a task's whole name."""

    def __init__(self, prefix: str = "", synchronous: bool | None = None, **arguments: Any) -> None:
        super().__init__(prefix=prefix, synchronous=synchronous, **arguments)
        self.prefix, self.synchronous = prefix and prefix + self.LOGGER_JOIN_CHAR, synchronous

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        rows = [Metric(re.sub(r"[^\w/. -]", "_", self.prefix + key), metrics[key], now, step or 0) for key in metrics]
        self.experiment.log_batch(self.run_id, rows, synchronous=self.synchronous)


def _tracker(name: str, target: Mapping[str, Any]) -> Tracker:
    factory = factory_of(f"loggers.{name}", target, Logger)
    for kind, tracker in ((WandbLogger, Wandb), (CometLogger, Comet), (MLFlowLogger, MLflow)):
        if isinstance(factory.func, type) and issubclass(factory.func, kind):
            return tracker(factory.func, factory.keywords)
    return Tracker(factory.func, factory.keywords)
