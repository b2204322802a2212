"""`train -m`: Hydra's sweeper chooses the jobs, and its launcher runs them, each in a numbered folder."""

import copy
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import get_overrides_dirname
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from lockstep.config.arguments import Arguments, key_of, literal, value_of
from lockstep.config.checking import settings_from
from lockstep.config.composing import as_yaml
from lockstep.config.hydra_keys import is_basic
from lockstep.distributed.layout import launched_size
from lockstep.distributed.processes import say
from lockstep.errors import Exit, InputError, LockstepError
from lockstep.seeds import digest
from lockstep.settings import Settings
from lockstep.storage.run_folder import Run
from lockstep.tools.sweep import submitit_launcher
from lockstep.tools.sweep.job import JobLoader, Outcome, run_job

log = logging.getLogger(__name__)

# Changing these continues a sweep in the same folder.
SAME_SWEEP = ("cluster", "hydra/launcher", "hydra.launcher.", "hydra.sweeper.n_trials")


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
    jobs.failure_rate, jobs.searching = keys.get("max_failure_rate", 0), True
    sweeper = Plugins.instance().instantiate_sweeper(hydra_context=jobs.context, task_function=run_job, config=config)
    getattr(sweeper, "sweeper", sweeper).launcher = jobs
    logging.getLogger("optuna").setLevel(logging.ERROR)
    try:
        sweeper.sweep([str(override.input_line) for override in space])
    except ValueError as error:
        if isinstance(error, LockstepError):
            raise
        raise InputError(f"hydra.sweeper: {error}") from None
    if jobs.scores:
        score, varied, folder = max(jobs.scores, key=lambda entry: entry[0])
        log.info(f"\nThe best val/score is {score:.4f}, with {varied}, in {folder}")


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


class Jobs:
    """Stands between the sweeper and the launcher: checks each job's settings before, and its outcome after."""

    def __init__(self, config: DictConfig, arguments: Arguments) -> None:
        self.config, self.arguments = config, arguments
        self.callbacks = Callbacks(config)
        self.context = HydraContext(JobLoader(GlobalHydra.instance().config_loader().get_search_path()), self.callbacks)
        self.total: int | None = None
        self.searching = False  # whether the sweeper needs scores
        self.failure_rate = 0.0  # the share of a batch that may fail
        self.settings: dict[int, Settings] = {}
        self.scores: list[tuple[float, str, Path]] = []

    def check(self, batch: Sequence[Sequence[str]], first: int) -> None:
        """Compose the jobs numbered from `first`. Each entry of `batch` lists the overrides that its job varies."""
        for number, varied in enumerate(batch, first):
            if number in self.settings:
                continue
            chosen = {key_of(word): word for word in varied}
            words = [chosen.pop(key_of(word), word) if _parsed(word) else word for word in self.arguments.overrides]
            words = [word for word in [*words, *chosen.values()] if not _parsed(word)]
            settings = settings_from(replace(self.arguments, overrides=tuple(words)), Settings)
            settings = submitit_launcher.fitted(settings, self.config.hydra.launcher)
            if self.searching and not any(task.val for task in settings.tasks.values()):
                raise InputError("hydra.sweeper: the search needs val/score, and no task has a `val`.")
            folder = self._folder(number, varied, settings)
            if any(folder == other.run_dir for other in self.settings.values()):
                raise InputError(f"hydra.sweep.subdir: two jobs would share {folder}. Add ${{hydra.job.num}} to it.")
            self.settings[number] = settings.changed(run_dir=folder)

    def _folder(self, number: int, varied: Sequence[str], settings: Settings) -> Path:
        job = OmegaConf.create(as_yaml(settings.model_dump(mode="json")))
        job.hydra = copy.deepcopy(self.config.hydra)
        job.hydra.job.num = number
        overrides = OverridesParser.create().parse_overrides(list(varied))
        job.hydra.job.override_dirname = get_overrides_dirname(overrides, **job.hydra.job.config.override_dirname)
        return Path(job.hydra.sweep.dir, str(job.hydra.sweep.subdir))

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        """Run a batch of jobs and return their scores. It has the signature of a launcher's method."""
        self.check(job_overrides, initial_job_idx)
        batch = {number: " ".join(varied) for number, varied in enumerate(job_overrides, initial_job_idx)}
        in_turn = is_basic(self.config.hydra.launcher)
        results, failures = [], 0
        for numbers in [[number] for number in batch] if in_turn else [list(batch)]:
            for number in numbers:
                count = f" ({number + 1} of {self.total})" if self.total else ""
                log.info("\n" * in_turn + f"Job {number}{count}: {batch[number]}".removesuffix(": "))
            outcomes = self._run(numbers)
            for number, outcome in zip(numbers, outcomes, strict=True):
                score = self._report(number, batch[number], outcome)
                # A job with no score counts as the worst. Optuna's plugin crashes if a grid's last trial has none.
                results.append(
                    JobReturn(status=JobStatus.COMPLETED, _return_value=-math.inf if score is None else score)
                )
            codes = [outcome.code for outcome in outcomes if outcome.code]
            failures += len(codes)
            if failures > self.failure_rate * len(batch) or any(outcome.stopped for outcome in outcomes):
                raise Exit(codes[0])
        return results

    def _run(self, numbers: list[int]) -> list[Outcome]:
        launcher = Plugins.instance().instantiate_launcher(self.context, run_job, self.config)
        jobs = [JobLoader.overrides_for(self.settings[number]) for number in numbers]
        with submitit_launcher.submitting(self.config.hydra):
            return [result.return_value for result in launcher.launch(jobs, numbers[0])]

    def _report(self, number: int, varied: str, outcome: Outcome) -> Any:
        """Say how the job ended, and return its score if it has one."""
        if outcome.code:
            say(f"Job {number} {outcome.description()}")
            return None
        folder = self.settings[number].run_dir
        assert folder
        if (score := Run(folder).score) is None or math.isnan(score):
            log.info(f"Job {number} is done, in {folder}")
            return None
        log.info(f"Job {number} is done, with val/score {score:.4f}, in {folder}")
        self.scores.append((score, varied, folder))
        return score
