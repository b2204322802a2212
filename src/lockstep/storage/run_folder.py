"""The run's one folder: its name, its lock, and the record of what decides its result."""

import os
import secrets
import time
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock, Timeout

import lockstep
from lockstep import registry
from lockstep.distributed.layout import restartable, slurm_job
from lockstep.errors import InputError
from lockstep.files import RUN_RECORD, read_json, write_json
from lockstep.storage.identity import differences
from lockstep.storage.manifest import WEIGHTS, read_manifest, runs_in

FORMAT = 1
RECORD = RUN_RECORD
WRITES = ["config.yaml", "metrics.json", "audit.json", "model", "checkpoints", "csv", "tensorboard"]
WRITES += [name for manifest in registry.addons().values() for name in manifest.get("writes", ())]
LOGGER_ID = "{}_id.txt"  # by a logger's name: its run in a tracker, such as wandb_id.txt
LOCK_WAIT_S = 5  # for the ranks of a job that was just killed to go
RESTART_LOCK_WAIT_S = 180  # for a lost node to notice that it is cut off, or for its file server to
PROBE = ".probe-{}"  # an empty file that rank 0 writes, and that all ranks must see
LIBRARIES = ("torch", "lightning", "torchmetrics", "transformers", "tokenizers", "hydra-core", "numpy")


@dataclass(frozen=True)
class Run:
    """A finished run.

    Attributes:
        dir: Its folder, which `lockstep.load` opens.
    """

    dir: Path

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of `metrics.json`, as in `metrics["val"]["intent"]["accuracy"]`."""
        return read_json(self.dir / "metrics.json", "step", "val")

    @property
    def score(self) -> float | None:
        """The saved model's `val/score` on unseen rows, or None if no task that was trained has a validation set."""
        from lockstep.scoring import val_score  # which imports torch

        folder = with_a_model(self.dir)
        tasks, trained = read_manifest(folder / "model")["tasks"], read_json(folder / "audit.json")["steps"]
        main_metrics = {name: (tasks[name]["metric"], tasks[name]["higher_is_better"]) for name in trained}
        unseen = {name: scores for name, scores in self.metrics.get("val_unseen", {}).items() if scores["examples"]}
        found = val_score(self.metrics["val"] | unseen, main_metrics)
        return found.score if found else None


def with_a_model(run_dir: Path) -> Path:
    """A run that consists of several has no model, so the first of them says what its tasks are."""
    return run_dir if (run_dir / "model").is_dir() else next(iter(runs_in(run_dir)), run_dir)


def default_run_dir(digest: str) -> Path:
    """It is the same after SLURM's requeue or torchrun's restart. Elsewhere it is new each time."""
    if job := slurm_job() or _torchrun_job():
        return Path("outputs", f"job-{job}-{digest}").absolute()
    return Path("outputs", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}").absolute()


def _torchrun_job() -> str | None:
    if not restartable():
        return None
    job = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    if job == "none":  # torchrun's default, which unrelated jobs would share
        raise InputError("A restart has to find this run's folder. Give torchrun an --rdzv-id, or set run_dir.")
    return quote(job, safe="")


def claim(run_dir: Path, identity: dict[str, Any], held: ExitStack) -> bool:
    """Lock the folder for this run until `held` closes. Returns whether the run has already finished."""
    _recorded_identity(run_dir)  # a folder that is no run must not get a lock file either
    if not (run_dir / "metrics.json").exists():
        held.enter_context(locked(run_dir))
    if (begun := begun_identity(run_dir)) and (found := differences(begun, identity)):
        remedy = "Restore that to continue it, or choose another run_dir."
        if (run_dir / "metrics.json").exists():
            remedy = (
                f"It has finished, so choose another run_dir. To train on from its model, give init_from={run_dir}. "
                "Steps and epochs then count from 0, with a new warm-up."
            )
        raise InputError(f"The run in {run_dir} differs from this one in {found}. {remedy}")
    if (run_dir / "metrics.json").exists():
        return True
    _remove_partial_files(run_dir)
    write_json(run_dir / RECORD, {"format": FORMAT, "versions": versions(), "identity": identity})
    return False


def begun_identity(run_dir: Path) -> dict[str, Any]:
    """The identity of the run in the folder, if that has saved any of its work."""
    work = ("checkpoints/last.ckpt", f"model/{WEIGHTS}", "metrics.json")
    saved = any((folder / name).exists() for folder in (run_dir, *runs_in(run_dir)[:1]) for name in work)
    return _recorded_identity(run_dir) if saved else {}


def _recorded_identity(run_dir: Path) -> dict[str, Any]:
    """The identity of the run in the folder, if there is one. Refuses a folder whose files a run would replace."""
    taken = [name for name in WRITES if os.path.lexists(run_dir / name)]  # first, as a run writes its record first
    if not os.path.lexists(run_dir / RECORD):
        if taken:
            raise InputError(f"run_dir: {run_dir} is no run, and its {taken[0]} would be overwritten. Choose another.")
        return {}
    try:
        record = read_json(run_dir / RECORD, "format", "versions", "identity")
    except InputError as error:
        raise InputError(f"run_dir: {error} Nothing was changed. Choose another folder.") from None
    libraries, identity = record["versions"], record["identity"]
    if not (isinstance(libraries, dict) and "lockstep" in libraries and isinstance(identity, dict)):
        raise InputError(f"run_dir: {run_dir / RECORD} was not written by Lockstep. Choose another folder.")
    if record["format"] != FORMAT:
        raise InputError(f"{run_dir} has format {record['format']}, and this Lockstep reads {FORMAT}. Upgrade it.")
    return identity


def _remove_partial_files(run_dir: Path) -> None:
    """Delete what a killed job was writing. safetensors has a temporary file of its own."""
    patterns = [f".{name}.partial" for name in (*WRITES, RECORD, LOGGER_ID.format("*"))]
    patterns.append(PROBE.format("*"))
    for pattern in (*patterns, *(f"{name}/**/.*.partial" for name in WRITES), "model/.tmp??????"):
        for file in run_dir.glob(pattern):
            file.unlink()


def locked(run_dir: Path) -> AbstractContextManager[Any]:
    """The system drops the lock when its holder dies, so a killed job never blocks the next."""
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        return FileLock(run_dir / ".lock").acquire(timeout=RESTART_LOCK_WAIT_S if restartable() else LOCK_WAIT_S)
    except Timeout:
        raise InputError(f"run_dir: another job is running in {run_dir}. Stop it, or choose another folder.") from None
    except OSError as error:
        raise InputError(f"run_dir: cannot use {run_dir}: {error.strerror}.") from None


def versions() -> dict[str, str]:
    return {"lockstep": lockstep.__version__} | {library: version(library) for library in LIBRARIES}
