"""The data that abstaining needs: enough validation rows, and any texts of no class."""

from collections.abc import Mapping
from pathlib import Path

from lockstep.addons.confidence.calibration import has_confidence, lacks_threshold
from lockstep.addons.confidence.fitting import rows_needed
from lockstep.data.feeds import TaskFeed
from lockstep.data.prepare import about
from lockstep.data.unlabelled import stream_of, unlabelled_docs
from lockstep.errors import InputError
from lockstep.evaluation.selection import task_of
from lockstep.tasks.base import Task


def out_of_scope_feeds(tasks: Mapping[str, Task], root: Path) -> dict[str, TaskFeed]:
    """The checked `out_of_scope` texts of those of `tasks` that have the key."""
    feeds: dict[str, TaskFeed] = {}
    for name, task in tasks.items():
        if task.spec.out_of_scope is None:
            continue
        if not has_confidence(task):
            raise task.error("out_of_scope", f"the kind {task.spec.kind} gives no `confidence`. Remove the key.")
        with about(f"tasks.{name}.out_of_scope"):
            docs = unlabelled_docs(task, task.spec.out_of_scope, root)
            if all(map(docs.reader.is_empty, docs)):
                raise InputError(f"{docs.source} has no texts.")
            feeds[name] = stream_of(task, docs)
    return feeds


def check_validation_rows(task: Task, val: Mapping[str, TaskFeed], is_kept: bool) -> None:
    """Refuse a task that is to abstain, and has too few validation rows to fit its threshold."""
    if not lacks_threshold(task):
        return
    if not has_confidence(task):
        raise task.error("options.abstain", f"the kind {task.spec.kind} gives no `confidence`. Remove the key.")
    rows = sum(len(feed) for name, feed in val.items() if task_of(name) == task.name)
    if rows < (needed := rows_needed(task.options.abstain)):
        remedy = "Give it a larger `val`, such as a share of `train`."
        if is_kept:
            remedy = "This update moves the encoder, so put its validation data back, or set model.freeze=true."
        problem = f"a threshold for {task.options.abstain:g} takes {needed:,} validation rows, and it has {rows:,}"
        raise task.error("options.abstain", f"{problem}. {remedy}")
