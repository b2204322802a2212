"""`lockstep.train`: the training command as a function."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lockstep import training
from lockstep.config.checking import settings_of
from lockstep.data.in_memory import with_files
from lockstep.distributed import signals
from lockstep.distributed.launch import joined, launch, layout_of
from lockstep.distributed.layout import Layout
from lockstep.distributed.processes import exit_code, leave
from lockstep.distributed.ranks import Ranks
from lockstep.errors import Exit, LockstepError
from lockstep.settings import Settings, default_cache_dir
from lockstep.storage.run_folder import Run, default_run_dir
from lockstep.terminal import quiet_libraries, set_up_messages

ERROR_FILE = "LOCKSTEP_ERROR_FILE"  # where ranks in other processes leave their error for `train` to raise


def train(tasks: Mapping[str, Any] | str | Path | Sequence[str | Path] | None = None, **keys: Any) -> Run:
    """Train a mix of tasks, score it and save a model, as `lockstep train` does.

    On one device it trains in this process. On several it starts a process for each, so a kind, head or callback
    of your own must then be in a module that they can import. Under torchrun or srun, this process is one rank.

    Args:
        tasks: Each task's keys, as in a task file. Its `train`, `val` and `test` may also be a DataFrame, a
            `datasets.Dataset` or a list of dicts. Or the name or path of a task file, or a list of them.
        keys: The top-level keys of `conf/train.yaml`. A string picks a group's option, as in `model="tiny"`, and a
            dict changes a section, as in `trainer={"devices": 2}`. Repeat a call with its `run_dir` to continue it.

    Returns:
        The finished run, with its `dir`, its `metrics` and its `score`.

    Raises:
        InputError: A setting or the data is wrong.
        LockstepError: Training failed, or a signal stopped it after a checkpoint was saved.
        KeyboardInterrupt: Ctrl-C stopped it, after a checkpoint was saved.
    """
    if isinstance(tasks, Mapping):
        data = keys.get("data") if isinstance(keys.get("data"), Mapping) else None
        tasks = with_files(tasks, Path((data or {}).get("cache_dir") or default_cache_dir()).expanduser().absolute())
    set_up_messages(0)
    settings = settings_of(tasks, **keys)
    layout = layout_of(settings)
    try:
        if layout.local_rank is None and (layout.world_size > 1 or settings.strategy.name == "deepspeed"):
            return _train_in_new_processes(settings)
        return _train_here(settings, layout)
    except Exit as stop:
        if stop.code == 130:
            raise KeyboardInterrupt from None
        raise LockstepError(f"Training stopped with exit code {stop.code}. The messages above say why.") from None


def _train_here(settings: Settings, layout: Layout) -> Run:
    set_up_messages(layout.rank)
    quiet_libraries()
    with joined(settings, layout) as layout:
        ranks = Ranks(layout.rank, layout.world_size)
        run_dir = ranks.on_rank_zero(lambda: settings.run_dir or default_run_dir(settings.digest()))
        training.train(settings.changed(run_dir=run_dir), layout)
    signals.raise_pending()
    return Run(run_dir)


def _train_in_new_processes(settings: Settings) -> Run:
    """Start from a new interpreter: forking one whose threads have run can hang, and spawning reruns the script."""
    run_dir = settings.run_dir or default_run_dir(settings.digest())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "settings").write_bytes(pickle.dumps(settings.changed(run_dir=run_dir)))
        error = Path(folder, "error")
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), ERROR_FILE: str(error)}
        command = [sys.executable, "-c", "from lockstep.api import _launch; _launch()", str(Path(folder, "settings"))]
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            try:
                sys.stdout.writelines(process.stdout or ())  # a notebook shows only what goes through `sys.stdout`
            except KeyboardInterrupt:
                process.terminate()  # the ranks save, and then end
                sys.stdout.writelines(process.stdout or ())
                raise
        if error.exists():
            raise pickle.loads(error.read_bytes())
    if process.returncode:
        raise Exit(process.returncode)
    return Run(run_dir)


def _launch() -> None:
    signals.die_with_parent()
    signals.listen()
    set_up_messages(0)
    leave(exit_code(lambda: launch(f"{__name__}:_train_rank", pickle.loads(Path(sys.argv[1]).read_bytes()))))


def _train_rank(settings: Settings, layout: Layout) -> None:
    try:
        training.train(settings, layout)
    except LockstepError as error:
        if layout.rank:
            raise
        Path(os.environ[ERROR_FILE]).write_bytes(pickle.dumps(error))
        raise Exit(1) from None
