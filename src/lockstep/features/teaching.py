"""Which teacher each task has, and the training feed that holds its logits."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch

from lockstep.data.feeds import CachedFeed, TaskFeed
from lockstep.data.prepare import Preparer, about
from lockstep.data.taught import TaughtFile
from lockstep.data.unlabelled import unlabelled_rows
from lockstep.errors import InputError
from lockstep.features.distillation import Teacher

log = logging.getLogger(__name__)


def taught_feeds(
    feeds: Mapping[str, TaskFeed], default: Path | None, preparer: Preparer, trust_code: bool, device: torch.device
) -> tuple[dict[str, TaskFeed], dict[str, str]]:
    """The training feeds that have a teacher, and the fingerprints of what that adds.

    A task's own `teacher` must fit it. The `default` one teaches those of the other tasks that it can.
    """
    open_teacher: Callable[[Path], Teacher] = cache(partial(Teacher, trust_code=trust_code, device=device))
    taught: dict[str, TaskFeed] = {}
    fingerprints, obstacles = {}, []
    for name, feed in feeds.items():
        task, own = feed.task, feed.task.spec.teacher
        with about(f"tasks.{name}.teacher" if own else "teacher"):
            teacher = open_teacher(path) if (path := Path(own).expanduser() if own else default) else None
        obstacle = teacher.obstacle(task) if teacher else "there is no `teacher`"
        if teacher is None or obstacle:
            for key in ("teacher", "unlabelled", "teacher_weight", "teacher_temperature"):
                if getattr(task.spec, key) != type(task.spec).model_fields[key].default:
                    raise task.error(key, f"{obstacle}.")
            obstacles += [f"{name} has no teacher: {obstacle}."] * bool(teacher)
            continue
        sources = [feed.rows]
        if task.spec.unlabelled is not None:
            with about(f"tasks.{name}.unlabelled"):
                sources.append(unlabelled_rows(task, task.spec.unlabelled, preparer.root))
                preparer.cache.survey(sources[-1], type(task))  # finds any fault before the teacher runs
            fingerprints[f"content of tasks.{name}.unlabelled"] = sources[-1].fingerprint
        fingerprints[f"content of tasks.{name}.teacher"] = teacher.fingerprint
        source = (teacher.fingerprint, teacher.saved[name]["max_length"], device.type)
        with about(f"tasks.{name}.teacher"):
            parts = [
                (preparer.cache.tokens(rows, task), preparer.cache.logits(rows, task, source, teacher.logits))
                for rows in sources
            ]
        file = TaughtFile(task, parts)
        taught[name] = CachedFeed(task, feed.rows, replace(feed.survey, rows=len(file.tokens)), file)
    if default and not any(not feed.task.spec.teacher for feed in taught.values()):
        raise InputError(f"teacher: it teaches no task. {' '.join(obstacles[:1]) or 'Each has its own.'}")
    for obstacle in obstacles:
        log.warning(obstacle)
    return taught, fingerprints
