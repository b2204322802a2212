"""Set the accuracy that a saved classifier's answers must have.

  lockstep abstain run_dir=R accuracy=0.9 [name=TASK]

It fits the threshold on the table that the run saved, and changes the run's model. It reads no data and runs no
encoder. With `accuracy=null`, the model answers every input.
"""

import logging
from dataclasses import asdict
from pathlib import Path

import numpy as np

from lockstep import registry
from lockstep.addons.confidence.answers import MIN_ROWS, Answers, rows_needed
from lockstep.addons.confidence.calibration import Threshold
from lockstep.config.arguments import Arguments
from lockstep.errors import InputError, suggest
from lockstep.files import write_json
from lockstep.schema import Place, Probability, Section, validated
from lockstep.storage.manifest import MANIFEST, find_model, read_manifest
from lockstep.storage.run_folder import locked

log = logging.getLogger(__name__)


class AbstainKeys(Section):
    run_dir: Place
    accuracy: Probability | None
    name: str | None = None


def run(arguments: Arguments) -> int:
    keys = validated(AbstainKeys, dict(arguments.changes()))
    folder = find_model(keys.run_dir).absolute()
    if not (folder.parent / "metrics.json").is_file():
        raise InputError(f"run_dir: {keys.run_dir} is no finished run. Give the run's whole folder.")
    with locked(folder.parent):
        manifest = read_manifest(folder)
        name, answers = _task_and_answers(folder.parent, list(manifest["tasks"]), keys.name)
        record, threshold = manifest["tasks"][name], _threshold(name, answers, keys.accuracy) if keys.accuracy else None
        record["spec"]["options"] = record["spec"].get("options", {}) | {"abstain": keys.accuracy}
        fitted = record.get("confidence") or {"classes": None}
        record["confidence"] = fitted | {"threshold": threshold and asdict(threshold)}
        write_json(folder / MANIFEST, manifest)
    if threshold:
        answered = answers.in_scope & (answers.confidence > threshold.value)
        log.info(
            f"{name} now abstains up to a confidence of {threshold.value:.3g}, fitted on {answers}. It answers "
            f"{answered.sum():,} of those rows, with an accuracy of {answers.right[answered].mean():.3f}. That is "
            "optimistic, so `evaluate` it on a test set."
        )
    else:
        log.info(f"{name} now answers every input.")
    log.info("metrics.json, report.html and earlier exports keep the threshold that they were made with.")
    return 0


def _task_and_answers(run_dir: Path, tasks: list[str], name: str | None) -> tuple[str, Answers]:
    if name not in (None, *tasks):
        raise InputError(f"name: the model has no task {name!r}. {suggest(name, tasks)}")
    found = {}
    for task in [name] if name else tasks:
        if answers := Answers.load(run_dir, task):
            found[task] = answers
        for of_earlier_run in () if answers else registry.all_of("migrations", "answers"):
            if columns := of_earlier_run(run_dir, task):
                found[task] = Answers(*columns)
    if not found:
        raise InputError(
            f"{run_dir} has no table to fit a threshold on. Train a classifier with {MIN_ROWS} or more different "
            "validation texts, or with folds=5."
        )
    if len(found) > 1:
        raise InputError(f"name: give one of the classifiers {', '.join(found)}.")
    return found.popitem()


def _threshold(name: str, answers: Answers, accuracy: float) -> Threshold:
    if (texts := len(np.unique(answers.texts[answers.in_scope]))) < (needed := rows_needed(accuracy)):
        raise InputError(
            f"accuracy: {accuracy:g} takes {needed:,} different validation texts, and {name} has {texts:,}."
        )
    if (threshold := answers.threshold(accuracy)).value == 1:
        raise InputError(
            f"accuracy: no threshold shows {accuracy:g} on {answers}, so the model is left as it is. "
            f"{threshold.limit()}"
        )
    return threshold
