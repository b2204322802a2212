"""Hydra's callback for a sweep: it checks the settings first, and ends with a table of the results."""

import logging
import math
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.override_parser.types import IntervalSweep
from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from lockstep.addons.sweeps import submitit_launcher
from lockstep.config.arguments import Arguments, key_of, parsed
from lockstep.config.checking import checked
from lockstep.credentials import SECTIONS, concealed
from lockstep.distributed.layout import launched_rank
from lockstep.distributed.processes import exit_code
from lockstep.errors import Exit, InputError
from lockstep.files import read_json, write_json
from lockstep.scoring import task_of
from lockstep.settings import Settings
from lockstep.storage.manifest import read_manifest
from lockstep.storage.run_folder import Run, with_a_model
from lockstep.terminal import figure, show_table

JOBS = ".jobs"  # in the sweep's folder. Jobs may run on other machines, so each leaves its result here.
SCORE = "val/score"


class Sweep(Callback):
    def __init__(self) -> None:
        self.requeue: submitit_launcher.Requeue | None = None

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        if code := exit_code(lambda: _prepare(config)):  # Hydra would turn an error into a warning, and go on
            raise Exit(code)

    def on_job_start(self, config: DictConfig, **_: Any) -> None:
        if _uses_submitit(config):
            self.requeue = submitit_launcher.Requeue()

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **_: Any) -> None:
        if launched_rank() == 0:
            folder = Path(config.hydra.runtime.output_dir)
            finished = job_return.status == JobStatus.COMPLETED
            job = {"folder": str(folder), "overrides": job_return.overrides, "scores": finished and _scores(folder)}
            write_json(Path(config.hydra.sweep.dir, JOBS, f"{config.hydra.job.num}.json"), job)
        if self.requeue:
            self.requeue.after(job_return, config.hydra.job.num)

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        folder = Path(config.hydra.sweep.dir).absolute()
        files = sorted((folder / JOBS).glob("*.json"), key=lambda file: int(file.stem))
        _show_results({file.stem: read_json(file) for file in files}, folder)


def _uses_submitit(config: DictConfig) -> bool:
    return "submitit" in config.hydra.launcher._target_


def _prepare(config: DictConfig) -> None:
    # Of two values for a key the later counts, as in a single run. Optuna's sweeper would prefer a plain one.
    typed = list({word.partition("=")[0]: word for word in _plain(config.hydra.overrides.task)}.values())
    sweeper, config.hydra.overrides.task = config.hydra.sweeper, typed
    taken = set(map(key_of, typed))  # the command line wins, and here too no key needs a `+`
    params = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items() if key_of(key) not in taken]
    params = Arguments(tuple(params)).overrides()
    sweeper.params, words = dict(word.split("=", 1) for word in params), params + typed
    samples = _samples(config, words)
    if "optuna" in sweeper._target_:
        if not (any(parsed(word).is_sweep_override() for word in words) or sweeper.custom_search_space):
            raise InputError("There is nothing to search. Add, say, 'optim.lr=interval(1e-5,1e-3)'.")
        _set_up_optuna(sweeper, samples)
        config.hydra.overrides.hydra.append("hydra.sweeper.direction=maximize")  # for the jobs, which check it
    if _uses_submitit(config):
        submitit_launcher.prepare(config.hydra, samples)
    for key in SECTIONS:  # Hydra saves this config as multirun.yaml, and composes that of each job anew
        config[key] = concealed(key, _plain(config[key]))
    shutil.rmtree(Path(config.hydra.sweep.dir, JOBS), ignore_errors=True)


def _samples(config: DictConfig, words: list[str]) -> list[Settings]:
    """The settings with each swept value in turn, so that a mistake shows before any job has run or queued."""
    values = [_values(word) for word in words]
    first = [each[0] for each in values]
    jobs = [first, *([*first[:i], word, *first[i + 1 :]] for i, each in enumerate(values) for word in each[1:])]
    own = _plain(config.hydra.overrides.hydra)
    configs = (hydra.compose(config.hydra.job.config_name, own + job, return_hydra_config=True) for job in jobs)
    return [checked(each, each.hydra, Settings) for each in configs]


def _values(word: str) -> list[str]:
    """An override for each value that `word` sweeps over, or for the ends of its interval."""
    key, override = word.partition("=")[0], parsed(word)
    if not override.is_sweep_override() or word.startswith("~"):
        return [word]
    if isinstance(sweep := override.value(), IntervalSweep):
        return [f"{key}={sweep.start}", f"{key}={sweep.end}"]
    return [f"{key}={value}" for value in override.sweep_string_iterator()]


def _plain(overrides: Any) -> Any:
    return OmegaConf.to_container(overrides)  # with no `${…}` resolved


def _set_up_optuna(sweeper: DictConfig, samples: list[Settings]) -> None:
    if not all(any(task.val for task in settings.tasks.values()) for settings in samples):
        raise InputError("hydra.sweeper: the search needs val/score, and no task has a `val`.")
    if isinstance(sweeper.direction, str | Sequence) and sweeper.direction != "maximize":  # the default is an enum
        raise InputError("hydra.sweeper.direction: the objective is val/score, which is always maximised.")
    if sweeper.storage is not None:
        raise InputError("hydra.sweeper.storage is not available. The jobs' folders are the record.")
    sweeper.direction = "maximize"
    if "seed" in sweeper.sampler and sweeper.sampler.seed is None:
        sweeper.sampler.seed = 0  # a repeated command then asks for the same trials, and finds them finished
    logging.getLogger("optuna").setLevel(logging.ERROR)


def _scores(folder: Path) -> dict[str, float | None]:
    """A finished run's `val/score`, and the main score on each validation set."""
    run, tasks = Run(folder), read_manifest(with_a_model(folder) / "model")["tasks"]
    scores = {SCORE: run.score}
    for name, values in run.metrics["val"].items():
        metric = tasks[task_of(name)]["metric"]
        scores[f"{name}/{metric}"] = values[metric]
    return scores


def _show_results(jobs: dict[str, dict[str, Any]], sweep_dir: Path) -> None:
    given = {number: {key_of(w): w.partition("=")[2] for w in job["overrides"]} for number, job in jobs.items()}
    keys = list(dict.fromkeys(key for each in given.values() for key in each))
    keys = [key for key in keys if len({each.get(key) for each in given.values()}) > 1]
    scores = {number: job["scores"] or {} for number, job in jobs.items()}
    names = list(dict.fromkeys(name for each in scores.values() for name in each))
    ranked = {number: each[SCORE] for number, each in scores.items() if each.get(SCORE) is not None}
    best = max((number for number in ranked if not math.isnan(ranked[number])), key=ranked.__getitem__, default=None)
    rows = []
    for number, job in jobs.items():
        label = number + (" (best)" if number == best else "" if job["scores"] else " (failed)")
        figures = [figure(scores[number][name]) if name in scores[number] else "" for name in names]
        varied = [given[number].get(key, "") for key in keys]
        rows.append([label, *varied, *figures, os.path.relpath(job["folder"], sweep_dir)])
    show_table(f"Results of the sweep in {sweep_dir}", ["job", *keys, *names, "folder"], rows, 1 + len(keys))
