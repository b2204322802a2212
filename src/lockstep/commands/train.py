"""Train a mix of tasks, score it and save a model.

  lockstep train task=mixed trainer.devices=4
  lockstep train task=my/tasks.yaml model=bert_base tasks.intent.prob=0.7 run_dir=outputs/first

Repeat a command with the same run_dir to continue it. The groups are task, model, mixing, strategy,
logger, speed, experiment and debug. `--cfg job` prints every setting.
"""

import itertools
import logging
from dataclasses import replace
from pathlib import Path

from lockstep.config.arguments import Arguments, setting
from lockstep.config.checking import settings_from
from lockstep.errors import InputError
from lockstep.launch import launch, launch_apart
from lockstep.seeds import digest
from lockstep.settings import Settings

log = logging.getLogger(__name__)

TRAIN = "lockstep.training:train"


def run(arguments: Arguments) -> int:
    if arguments.multirun:
        return _sweep(arguments)
    return launch(TRAIN, settings_from(arguments, Settings))


def _sweep(arguments: Arguments) -> int:
    """One numbered folder per job. The sweep's folder is named from its arguments, so repeating it continues."""
    axes = []
    for override in arguments.parsed():
        if not override.is_sweep_override():
            axes.append([str(override.input_line)])
        elif override.is_discrete_sweep():
            axes.append([f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()])
        else:
            raise InputError(f"{override.input_line}: a sweep takes listed values or range().")
    folder = Path(arguments.value("run_dir") or f"outputs/sweep-{digest(sorted(arguments.overrides))}")
    jobs = []
    for number, overrides in enumerate(itertools.product(*axes)):
        job = replace(arguments, overrides=overrides).plus(setting("run_dir", folder / str(number)))
        varied = " ".join(override for override, axis in zip(overrides, axes, strict=True) if len(axis) > 1)
        jobs.append((varied, settings_from(job, Settings)))
    for number, (varied, settings) in enumerate(jobs):
        log.info(f"\nJob {number} ({number + 1} of {len(jobs)}): {varied}")
        if code := launch_apart(TRAIN, settings):
            return code
    return 0
