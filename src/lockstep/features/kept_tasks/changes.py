"""The table after an update: each set's main score in the earlier model and in the new one, on the same rows."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lockstep.data.feeds import TaskFeed
from lockstep.evaluation.scoring import Scorer
from lockstep.evaluation.selection import task_of
from lockstep.feature import ScoredRun
from lockstep.features.kept_tasks.earlier_data import UsableRows, feed_of
from lockstep.files import write_json
from lockstep.storage.saved_model import load_network
from lockstep.tasks.base import Task
from lockstep.terminal import figure, show_table

COLUMNS = ["task", "score", "before", "after", "change"]


def show_changes(run: ScoredRun, folder: Path) -> None:
    """Score the model in `folder` on this run's validation and test sets, and write `before.json`."""
    network, ranks = run.scorer.network, run.scorer.ranks
    earlier = ranks.on_every_rank(lambda: load_network(folder)).to(network.device)
    earlier.encoder.pack()
    scorer = replace(run.scorer, network=earlier)
    before, rows = {}, []
    for task in network.tasks.values():
        sets = [(split, name) for split in ("val", "test") for name in run.metrics[split] if task_of(name) == task.name]
        if not sets:
            rows.append([task.name, task.metric, "", "no validation data", ""])
        for split, name in sets:
            title, after = name if split == "val" else f"{name} (test)", run.metrics[split][name]
            old, new = _on_the_same_rows(run, scorer, split, name)
            if old is None or new["examples"] != after["examples"]:
                rows.append([title, task.metric, "new", figure(after[task.metric]), ""])
                title += ", old labels"
            if old is not None:
                before[title] = old
                rows.append([title, task.metric, *_compared(old.get(task.metric), new[task.metric])])
    ranks.on_rank_zero(lambda: write_json(run.dir / "before.json", before))
    ranks.on_rank_zero(lambda: show_table("Before and after this update", COLUMNS, rows, text_columns=2))


def _on_the_same_rows(run: ScoredRun, earlier: Scorer, split: str, name: str) -> tuple[Any, Any]:
    """Both models' scores on the rows of a set that the earlier one could get right. Without any, it has None."""
    feed, after = run.data.splits[split][name], run.metrics[split][name]
    task, then = run.scorer.network.tasks[task_of(name)], earlier.network.tasks.get(task_of(name))
    if then is None or then.spec.kind != task.spec.kind:
        return None, after
    if task.is_like(then):
        return earlier.scores({split: {name: feed}})[split][name], after
    if not task.survey.forerunner:
        return None, after
    rows = UsableRows.of(feed, then)

    def feed_for(reader: Task) -> TaskFeed | None:
        return run.scorer.ranks.rank_zero_first(lambda: feed_of(rows, reader, run.data.preparer))

    old_feed, new_feed = feed_for(then), feed_for(task)
    if old_feed is None or new_feed is None:
        return None, after
    if len(new_feed) < len(feed):
        after = run.scorer.scores({split: {name: new_feed}})[split][name]
    return earlier.scores({split: {name: old_feed}})[split][name], after


def _compared(old: float | None, new: float | None) -> list[str]:
    return [figure(old), figure(new), "" if old is None or new is None else f"{new - old:+.4f}"]
