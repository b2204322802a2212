"""What `src/train.py` needs around `@hydra.main`: the step before Hydra, short errors, and the ranks of a job."""

import importlib.util
import io
import math
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial, wraps
from pathlib import Path
from typing import cast

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig

from lockstep import registry
from lockstep.config.arguments import parse
from lockstep.config.checking import checked
from lockstep.config.composing import hydra_for
from lockstep.config.resolvers import PACKAGE
from lockstep.credentials import masked_yaml
from lockstep.distributed import signals
from lockstep.distributed.launch import launch, launch_apart
from lockstep.distributed.layout import launched_rank, launched_size
from lockstep.distributed.processes import exit_code, say, supervise
from lockstep.errors import Exit, InputError, LockstepError
from lockstep.settings import Settings
from lockstep.storage.manifest import search_current_folder
from lockstep.storage.run_folder import Run
from lockstep.terminal import set_up_messages

Main = Callable[[DictConfig], float | None]


class JobFailed(LockstepError):
    """A job of a sweep has failed, and has said why. Its `code` is the exit code."""

    code = 1


def run_script(words: list[str]) -> None:
    """`lockstep train`. A wheel holds `src/train.py` as `lockstep/train_script.py`."""
    script = next(file for file in (PACKAGE / "train_script.py", PACKAGE.parent / "train.py") if file.is_file())
    spec = importlib.util.spec_from_file_location("train", script)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    run_hydra(module.main, words)


def run_hydra(main: Callable[[], None], words: list[str]) -> None:
    """Tidy the command line `words`, and call `main`, which has `@hydra.main`."""
    arguments = parse(words, "train")
    search_current_folder(arguments.untrusted())
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, and `hydra_for` shortens them
    with hydra_for(arguments):
        is_completion = {"-sc", "--shell-completion"} & {*arguments.flags}
        overrides = arguments.words if is_completion else arguments.overrides()
        sys.argv[1:] = [*overrides, "--config-name", arguments.config_name, *arguments.flags]
        if {"--cfg", "--info", "-i", "--help", "-h"} & {*arguments.flags}:  # Hydra prints the config, and ends
            main = partial(_with_masked_output, main)
        try:
            main()
        except Exit as stop:
            for note in getattr(stop, "__notes__", ()):  # from a job in another process
                say(note)
            raise


def _with_masked_output(main: Callable[[], None]) -> None:
    output = io.StringIO()
    try:
        with redirect_stdout(output):
            main()
    finally:
        sys.stdout.write(masked_yaml(output.getvalue()))


def short_errors(main: Main) -> Main:
    """Report a job's failure where it happens: in one line for a known cause, and with a traceback for a bug."""

    @wraps(main)
    def reporting(config: DictConfig) -> float | None:
        hydra, scores = HydraConfig.get(), []
        set_up_messages(launched_rank())  # a launcher may have started a new process
        if not (code := exit_code(lambda: scores.append(main(config)), launched_rank())):
            return scores[0]
        if not _is_sweep() or (code - 128 in signals.STOPS and _runs_jobs_in_turn()):
            raise Exit(code)
        failure = JobFailed(f"Job {hydra.job.num} failed with exit code {code}.")  # Hydra goes on with the others
        failure.code = code
        raise failure

    return reporting


def job_settings(config: DictConfig) -> Settings:
    """The checked settings. The `run_dir` of a sweep's job is the folder that Hydra gives it."""
    hydra = cast(DictConfig, HydraConfig.get())
    settings = checked(config, hydra, Settings)
    if hydra.job.chdir or hydra.verbose:
        raise InputError("hydra.job.chdir and hydra.verbose can only be off: a run keeps its own paths and log.")
    if _is_sweep():
        if settings.run_dir not in (None, Path(hydra.sweep.dir).absolute()):
            raise InputError(f"run_dir is {settings.run_dir}, but hydra.sweep.dir is {hydra.sweep.dir}. Give one.")
        if "minimize" in str(hydra.sweeper.get("direction")):  # the default of Optuna's sweeper
            raise InputError("A higher val/score is better, so set hydra.sweeper.direction=maximize.")
        return settings.changed(run_dir=hydra.runtime.output_dir)
    if (hydra.runtime.choices["hydra/launcher"], hydra.runtime.choices["hydra/sweeper"]) != ("basic", "basic"):
        raise InputError("hydra/launcher and hydra/sweeper take effect only in a sweep. Add -m.")
    if settings.run_dir or Path(hydra.runtime.output_dir) == Path.cwd():
        return settings
    if "${now:" in str(hydra.run) and "SLURM_JOB_ID" in os.environ:
        raise InputError("hydra.run.dir: a folder named by the time differs by rank and on a requeue. Set run_dir.")
    return settings.changed(run_dir=hydra.runtime.output_dir)


def launch_job(work: str, settings: Settings) -> None:
    """Run the function `work` on every rank. A sweep's job gets a process of its own, so that the sweep outlives it."""
    if not _is_sweep():
        code = launch(work, settings)
    elif _runs_jobs_in_turn():
        code = launch_apart(work, settings)
    else:
        code = supervise([partial(launch, work, settings)], fork=os.name == "posix", first_rank=launched_rank())
    if code:
        raise Exit(code)


def sweep_score(settings: Settings) -> float | None:
    """In a sweep, the saved model's `val/score`. A job with none counts as the worst."""
    if not (_is_sweep() and settings.run_dir) or launched_rank():
        return None
    score = Run(settings.run_dir).score
    return -math.inf if score is None or math.isnan(score) else score


def sweep_callback(mode: RunMode) -> Callback:
    """`conf/hydra/default.yaml` names this. In a sweep, it gives Hydra the callback of an add-on, if one has any."""
    if mode == RunMode.MULTIRUN and launched_size() > 1:
        say("Error: A sweep starts its own ranks. Run it without srun or torchrun, or use slurm/array.sbatch.")
        raise Exit(1)
    classes = registry.all_of("hydra", "sweep_callback") if mode == RunMode.MULTIRUN else []
    return classes[0]() if classes else Callback()


def _is_sweep() -> bool:
    return HydraConfig.get().mode == RunMode.MULTIRUN


def _runs_jobs_in_turn() -> bool:
    return HydraConfig.get().runtime.choices["hydra/launcher"] == "basic"
