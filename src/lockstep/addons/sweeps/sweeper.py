"""`train -m`: Hydra's sweeper chooses the jobs, and its launcher runs them, each in a numbered folder."""

import copy
import logging
import math
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from lockstep.addons.sweeps import submitit_launcher
from lockstep.addons.sweeps.job import JobLoader, Outcome, run_job
from lockstep.config.arguments import Arguments, key_of, value_of
from lockstep.config.checking import settings_from
from lockstep.config.composing import as_yaml
from lockstep.config.hydra_internals import BasicSweeper, Callbacks, finished_job, get_overrides_dirname, is_basic
from lockstep.config.verbatim import literal
from lockstep.distributed.layout import launched_size
from lockstep.distributed.processes import say
from lockstep.errors import Exit, InputError, LockstepError
from lockstep.evaluation.selection import task_of
from lockstep.seeds import digest
from lockstep.settings import Settings
from lockstep.storage.manifest import read_manifest
from lockstep.storage.run_folder import Run, with_a_model
from lockstep.terminal import figure, show_table

log = logging.getLogger(__name__)

# Changing these continues a sweep in the same folder.
SAME_SWEEP = ("cluster", "hydra/launcher", "hydra.launcher.", "hydra.sweeper.n_trials")
SCORE = "val/score"


@dataclass
class Job:
    number: int
    varied: Sequence[str]  # the overrides that set it apart from the other jobs
    settings: Settings
    folder: Path
    failed: bool = False
    scores: dict[str, float | None] = field(default_factory=dict)  # once it has finished

    @property
    def score(self) -> float:
        """A job with no score counts as the worst. Optuna's plugin crashes if a grid's last trial has none."""
        score = self.scores.get(SCORE)
        return -math.inf if score is None or math.isnan(score) else score


def first_job(arguments: Arguments) -> Arguments:
    """`arguments` with the first value of each sweep. Its config gives the launcher's and the sweeper's keys."""
    words = []
    for word in arguments.overrides:
        if not (value := value_of(word)).is_sweep_override():
            words.append(word)
        elif value.value_type == ValueType.GLOB_CHOICE_SWEEP:
            raise InputError(f"{word}: glob() is not available. List the options.")
        elif value.is_discrete_sweep():
            if (first := next(value.sweep_string_iterator(), None)) is None:
                raise InputError(f"{word} has no values.")
            words.append(f"{key_of(word)}={first}")
    return replace(arguments, overrides=tuple(words))


def sweep(config: DictConfig, arguments: Arguments) -> int:
    """Run the sweep that `arguments` and the `hydra` section of `config` describe. Returns the exit code."""
    if launched_size() > 1:
        raise InputError(
            "A sweep starts several runs, each with its own ranks. Run it without srun or torchrun, "
            "with cluster=slurm, or use slurm/array.sbatch."
        )
    hydra = config.hydra
    params = hydra.sweeper.get("params") or {}
    typed = [key_of(word) for word in arguments.overrides]
    words = [f"{key}={value}" for key, value in params.items() if key_of(key) not in typed] + list(arguments.overrides)
    # The default folder is named from the arguments, so that a repeated command continues.
    name = digest(sorted(word for word in words if not key_of(word).startswith(SAME_SWEEP)))
    hydra.sweep.dir = literal(str(Path(str(config.run_dir or f"outputs/sweep-{name}")).expanduser().absolute()))
    hydra.sweeper.params = {}
    hydra.output_subdir, hydra.hydra_logging, hydra.job_logging = None, {"root": None}, {"root": None}
    logging.getLogger("hydra_plugins").setLevel(logging.CRITICAL)  # they would repeat Lockstep's messages

    space = [override for override in map(_parsed, words) if override]
    jobs = Jobs(config, replace(arguments, overrides=tuple(words), multirun=True))
    jobs.callbacks.on_multirun_start(config=config, config_name=arguments.config_name)
    if is_basic(hydra.sweeper):
        _run_grid(jobs, space)
    else:
        _run_search(jobs, space)
    _show_results(list(jobs.by_number.values()), Path(hydra.sweep.dir))
    jobs.callbacks.on_multirun_end(config=config, config_name=arguments.config_name)
    return 0


def _parsed(word: str) -> Override | None:
    """The override if it gives several values."""
    try:
        return OverridesParser.create().parse_override(word) if value_of(word).is_sweep_override() else None
    except HydraException as error:
        raise InputError(f"{word} is not a sweep that Hydra can read: {str(error).splitlines()[0]}") from None


def _run_grid(jobs: "Jobs", space: list[Override]) -> None:
    for override in space:
        if not override.is_discrete_sweep():
            raise InputError(f"{override.input_line}: a sweep takes listed values or range(), or hydra/sweeper=optuna.")
    batches = BasicSweeper.split_arguments(space, jobs.config.hydra.sweeper.max_batch_size)
    everything = [varied for batch in batches for varied in batch]
    jobs.total = len(everything)
    jobs.check(everything, 0)
    for number, batch in enumerate(batches):
        jobs.launch(batch, number * len(batches[0]))


def _run_search(jobs: "Jobs", space: list[Override]) -> None:
    """A plugin, such as Optuna, picks each batch of jobs from the scores of the earlier ones."""
    config, keys = jobs.config, jobs.config.hydra.sweeper
    if not (space or keys.get("custom_search_space") or keys.get("search_space")):
        raise InputError("hydra.sweeper.params: there is nothing to search. Add, say, 'optim.lr=interval(1e-5,1e-3)'.")
    if "optuna" in keys._target_:
        _set_up_optuna(keys)
    jobs.failure_rate = keys.get("max_failure_rate", 0)
    sweeper = Plugins.instance().instantiate_sweeper(hydra_context=jobs.context, task_function=run_job, config=config)
    getattr(sweeper, "sweeper", sweeper).launcher = jobs
    logging.getLogger("optuna").setLevel(logging.ERROR)
    try:
        sweeper.sweep([str(override.input_line) for override in space])
    except ValueError as error:
        if isinstance(error, LockstepError):
            raise
        raise InputError(f"hydra.sweeper: {error}") from None


def _set_up_optuna(keys: DictConfig) -> None:
    if isinstance(keys.direction, str | Sequence) and keys.direction != "maximize":  # the default is an enum
        raise InputError("hydra.sweeper.direction: the objective is val/score, which is always maximised.")
    if keys.storage is not None:
        raise InputError(
            "hydra.sweeper.storage is not available. The jobs' folders are the record; repeat to continue."
        )
    keys.direction = "maximize"
    if "seed" in keys.sampler and keys.sampler.seed is None:
        keys.sampler.seed = 0  # a repeated command then asks for the same trials, and finds them finished


def _scores(folder: Path) -> dict[str, float | None]:
    """A finished run's `val/score`, and the main score on each validation set."""
    run, tasks = Run(folder), read_manifest(with_a_model(folder) / "model")["tasks"]
    scores = {SCORE: run.score}
    for name, values in run.metrics["val"].items():
        metric = tasks[task_of(name)]["metric"]
        scores[f"{name}/{metric}"] = values[metric]
    return scores


def _show_results(jobs: list[Job], sweep_dir: Path) -> None:
    keys = list(dict.fromkeys(key_of(word) for job in jobs for word in job.varied))
    score_names = list(dict.fromkeys(name for job in jobs for name in job.scores))
    best = max((job for job in jobs if job.score > -math.inf), key=lambda job: job.score, default=None)
    rows = []
    for job in jobs:
        label = str(job.number)
        if job is best:
            label += " (best)"
        elif job.failed:
            label += " (failed)"
        varied = {key_of(word): word.partition("=")[2] for word in job.varied}
        scores = [figure(job.scores[name]) if name in job.scores else "" for name in score_names]
        rows.append([label, *(varied.get(key, "") for key in keys), *scores, os.path.relpath(job.folder, sweep_dir)])
    show_table(f"Results of the sweep in {sweep_dir}", ["job", *keys, *score_names, "folder"], rows, 1 + len(keys))


class Jobs:
    """Stands between the sweeper and the launcher: checks each job's settings before, and its outcome after."""

    def __init__(self, config: DictConfig, arguments: Arguments) -> None:
        self.config, self.arguments = config, arguments
        self.callbacks = Callbacks(config)
        self.context = HydraContext(JobLoader(GlobalHydra.instance().config_loader().get_search_path()), self.callbacks)
        self.uses_submitit = "submitit" in config.hydra.launcher._target_
        self.total: int | None = None
        self.failure_rate = 0.0  # the share of a batch that may fail
        self.by_number: dict[int, Job] = {}

    def check(self, batch: Sequence[Sequence[str]], first: int) -> list[Job]:
        """Compose the jobs numbered from `first`. Each entry of `batch` lists the overrides that its job varies."""
        for number, varied in enumerate(batch, first):
            if number in self.by_number:
                continue
            settings = self._settings(varied)
            folder = self._folder(number, varied, settings)
            if any(folder == other.folder for other in self.by_number.values()):
                raise InputError(f"hydra.sweep.subdir: two jobs would share {folder}. Add ${{hydra.job.num}} to it.")
            self.by_number[number] = Job(number, varied, settings.changed(run_dir=folder), folder)
        return [self.by_number[number] for number in range(first, first + len(batch))]

    def _settings(self, varied: Sequence[str]) -> Settings:
        """Each varied value takes the place of its sweep on the command line, since the order of overrides counts."""
        chosen = {key_of(word): word for word in varied}
        words = [chosen.pop(key_of(word), word) if _parsed(word) else word for word in self.arguments.overrides]
        words = [word for word in [*words, *chosen.values()] if not _parsed(word)]
        settings = settings_from(replace(self.arguments, overrides=tuple(words)), Settings)
        if not is_basic(self.config.hydra.sweeper) and not any(task.val for task in settings.tasks.values()):
            raise InputError("hydra.sweeper: the search needs val/score, and no task has a `val`.")
        return submitit_launcher.fitted(settings, self.config.hydra.launcher) if self.uses_submitit else settings

    def _folder(self, number: int, varied: Sequence[str], settings: Settings) -> Path:
        job = OmegaConf.create(as_yaml(settings.model_dump(mode="json")))
        job.hydra = copy.deepcopy(self.config.hydra)
        job.hydra.job.num = number
        overrides = OverridesParser.create().parse_overrides(list(varied))
        job.hydra.job.override_dirname = get_overrides_dirname(overrides, **job.hydra.job.config.override_dirname)
        return Path(job.hydra.sweep.dir, str(job.hydra.sweep.subdir))

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        """Run a batch of jobs and return their scores. It has the signature of a launcher's method."""
        batch = self.check(job_overrides, initial_job_idx)
        in_turn = is_basic(self.config.hydra.launcher)
        groups = [[job] for job in batch] if in_turn else [batch]
        for group in groups:
            if in_turn:
                log.info("")
            outcomes = self._run(group)
            for job, outcome in zip(group, outcomes, strict=True):
                _record(job, outcome)
            too_many_failed = sum(job.failed for job in batch) > self.failure_rate * len(batch)
            if too_many_failed or any(outcome.stopped for outcome in outcomes):
                raise Exit(next(outcome.code for outcome in outcomes if outcome.code))
        return [finished_job(job.score) for job in batch]

    def _run(self, jobs: list[Job]) -> list[Outcome]:
        for job in jobs:
            count = f" ({job.number + 1} of {self.total})" if self.total else ""
            log.info(f"Job {job.number}{count}: {' '.join(job.varied)}".removesuffix(": "))
        task_function = submitit_launcher.run_job if self.uses_submitit else run_job
        launcher = Plugins.instance().instantiate_launcher(self.context, task_function, self.config)
        overrides = [JobLoader.overrides_for(job.settings) for job in jobs]
        with submitit_launcher.submitting(self.config.hydra.launcher) if self.uses_submitit else nullcontext():
            return [result.return_value for result in launcher.launch(overrides, jobs[0].number)]


def _record(job: Job, outcome: Outcome) -> None:
    """Keep the job's scores, and say how it ended."""
    if outcome.code:
        job.failed = True
        say(f"Job {job.number} {outcome.description()}")
        return
    job.scores = _scores(job.folder)
    scored = f", with {SCORE} {job.score:.4f}" if job.score > -math.inf else ""
    log.info(f"Job {job.number} is done{scored}, in {job.folder}")
