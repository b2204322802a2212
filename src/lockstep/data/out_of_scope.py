"""The data that abstaining needs: enough validation rows, and any texts of no class."""

from collections.abc import Mapping
from pathlib import Path

from lockstep.data.feeds import StreamFeed, TaskFeed
from lockstep.data.prepare import about
from lockstep.data.unlabelled import unlabelled_rows
from lockstep.errors import InputError
from lockstep.tasks.base import Task
from lockstep.tasks.confidence import rows_needed


def out_of_scope_feeds(tasks: Mapping[str, Task], root: Path) -> dict[str, TaskFeed]:
    """The checked `out_of_scope` texts of those of `tasks` that have the key."""
    feeds: dict[str, TaskFeed] = {}
    for name, task in tasks.items():
        if task.spec.out_of_scope is None:
            continue
        if task.confidence is None:
            raise task.error("out_of_scope", f"the kind {task.spec.kind} gives no `confidence`. Remove the key.")
        with about(f"tasks.{name}.out_of_scope"):
            rows = unlabelled_rows(task, task.spec.out_of_scope, root)
            if all(task.is_empty(row.values[:-1]) for row in rows):
                raise InputError(f"{rows.source} has no texts.")
            feeds[name] = StreamFeed(task, rows, rows.survey(type(task)))
    return feeds


def check_validation_rows(task: Task, val: Mapping[str, TaskFeed], is_kept: bool) -> None:
    """Refuse a task that is to abstain, and has too few validation rows to fit its threshold."""
    if not (task.confidence and task.confidence.accuracy) or task.confidence.threshold:
        return
    rows = sum(len(feed) for name, feed in val.items() if name.partition("/")[0] == task.name)
    if rows < (needed := rows_needed(task.confidence.accuracy)):
        remedy = "Give it a larger `val`, such as a share of `train`."
        if is_kept:
            remedy = "This update moves the encoder, so put its validation data back, or set model.freeze=true."
        problem = f"a threshold for {task.confidence.accuracy:g} takes {needed:,} validation rows, and it has {rows:,}"
        raise task.error("options.abstain", f"{problem}. {remedy}")
