"""Whether one model is better than another: both score the same rows, and each row is compared with itself."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from lockstep.addons.analysis.explainer import explainer_of
from lockstep.addons.analysis.intervals import margin, units_for
from lockstep.addons.analysis.recorder import Recording
from lockstep.addons.analysis.statistics import Tally
from lockstep.addons.analysis.table import Table
from lockstep.addons.analysis.usable_docs import feed_of, usable_docs
from lockstep.addons.tables.writing import Record
from lockstep.data.feeds import TaskFeed
from lockstep.data.prepare import Preparer
from lockstep.scoring import Scorer, Scores, task_of
from lockstep.tasks.base import Task, higher_is_better
from lockstep.terminal import figure

MAX_LISTED = 1000  # fixed rows, and broken ones
ENOUGH_ROWS = 6  # with fewer that differ, even all on one side is chance more than one time in twenty
COLUMNS = ["before", "after", "change", "95% interval", "verdict"]


@dataclass(frozen=True)
class Difference:
    """Two models on the same rows of a set."""

    task: Task  # the later model's
    before: dict[str, Any]  # the earlier model's scores
    after: dict[str, Any]
    changes: dict[str, dict[str, Any]]  # by score: the `value` of after minus before, and its `interval` or None
    counts: Counter[str]  # of the rows whose prediction has "changed", and of those that were "fixed" and "broken"
    listed: dict[str, list[Record]]  # the first of the "fixed" rows, and of the "broken" ones

    @property
    def verdict(self) -> str:
        """Of the main score."""
        change = self.changes.get(self.task.metric)
        if not change or not change["interval"]:
            return "cannot tell"
        low, high = change["interval"]
        if low == high == 0:
            return "the same"
        if low <= 0 <= high:
            return "within noise"
        if 0 < self.counts["changed"] < ENOUGH_ROWS and self.task.metric != "loss":
            return "too few rows differ"
        return "better" if (low > 0) == higher_is_better(self.task) else "worse"

    def cells(self) -> list[str]:
        """The `COLUMNS` of a table's row, for the main score."""
        metric = self.task.metric
        change = self.changes.get(metric, {})
        value = f"{change['value']:+.4f}" if change else ""
        bounds = "{:+.4f} to {:+.4f}".format(*change["interval"]) if change.get("interval") else ""
        return [figure(self.before.get(metric)), figure(self.after[metric]), value, bounds, self.verdict]


def can_compare(task: Task, earlier: Task | None) -> bool:
    """Whether `earlier` answers the same question from the same inputs."""
    if earlier is None or earlier.spec.kind != task.spec.kind:
        return False
    if task.head == "masked_lm":  # it predicts the pieces of its own tokenizer
        return task.tokenizer.fingerprint == earlier.tokenizer.fingerprint
    readers = [each.reader(each.spec) for each in (task, earlier)]
    if readers[0].annotation == "values" and task.labels != earlier.labels:
        return False
    return readers[0].input_count == readers[1].input_count


class _Scored(NamedTuple):
    task: Task
    scores: dict[str, Any]
    table: Table


@dataclass(frozen=True)
class Comparison:
    """Compares a network that has been scored with an earlier one."""

    later: Scorer
    scores: Mapping[str, Scores]  # what `later` has given
    tables: Path  # the folder of its tables
    earlier: Scorer
    preparer: Preparer

    def on(self, split: str, name: str, feed: TaskFeed, left_out: frozenset[int] = frozenset()) -> Difference | None:
        """The difference on one set, without the rows `left_out` and those with a label that the earlier one lacks.

        All ranks must call it, and all get the result. It is None if no row is left.
        """
        ranks = self.later.ranks
        old_feed, new_feed = ranks.rank_zero_first(lambda: self._feeds(task_of(name), feed, left_out))
        if old_feed is None or new_feed is None:
            return None

        def scored(scorer: Scorer, own: TaskFeed, folder: Path) -> _Scored:
            recording = Recording(scorer, {split: {name: own}}, folder)
            scores = scorer.scores(recording.splits, [recording.observe])
            recording.write()
            return _Scored(own.task, scores[split][name], Table(folder, split, name))

        with TemporaryDirectory() as folder:
            old = scored(self.earlier, old_feed, Path(folder, "before"))
            new = _Scored(feed.task, self.scores[split][name], Table(self.tables, split, name))
            if len(new_feed) < len(feed):
                new = scored(self.later, new_feed, Path(folder, "after"))
            self.later.beat(f"comparing {name}", True)
            changes = ranks.on_rank_zero(lambda: _changes(old, new))
            counts, listed = ranks.on_rank_zero(lambda: _changed_rows(old.table, new.table, new_feed))
        return Difference(new.task, old.scores, new.scores, changes, counts, listed)

    def _feeds(self, name: str, feed: TaskFeed, left_out: frozenset[int]) -> list[TaskFeed | None]:
        """The same rows, as the earlier and the later network read them."""
        then, task = self.earlier.network.tasks[name], self.later.network.tasks[name]
        if task.labels == then.labels and not left_out:
            return [self.preparer.tokenised(then, feed.docs, feed.survey), feed]
        docs = usable_docs(feed, then, self.preparer.cache, left_out=left_out)
        return [feed_of(docs, each, self.preparer.cache) for each in (then, task)]


def _changes(old: _Scored, new: _Scored) -> dict[str, dict[str, Any]]:
    units = units_for(np.ones(len(new.table), bool))
    before, after = (Tally(each.task, each.table.chunks("statistics"), units) for each in (old, new))
    from_rows = set(before.reproduced(old.scores)) & set(after.reproduced(new.scores))

    def change(name: str) -> dict[str, Any]:
        value, half = new.scores[name] - old.scores[name], math.nan
        if name in from_rows:
            half = margin(lambda kept: after.score(name, kept) - before.score(name, kept), len(after.rows))
        return {"value": value, "interval": [value - half, value + half] if math.isfinite(half) else None}

    defined = [name for name in after.names if None not in (old.scores.get(name), new.scores[name])]
    return {name: change(name) for name in defined}


def _changed_rows(before: Table, after: Table, feed: TaskFeed) -> tuple[Counter[str], dict[str, list[Record]]]:
    counts, explainer = Counter[str](), explainer_of(feed.task)
    listed: dict[str, list[Record]] = {"fixed": [], "broken": []}
    for old, new, doc in zip(before.explained_rows(), after.explained_rows(), feed.docs, strict=False):
        counts["changed"] += old.get("prediction") != new.get("prediction")
        if old["wrong"] == new["wrong"]:
            continue
        change = "fixed" if old["wrong"] else "broken"
        counts[change] += 1
        if counts[change] > MAX_LISTED:
            continue
        row = {"file": new["file"], "line": new["line"], "text": explainer.text_of(doc)}
        row |= {"truth": new["truth"], "before": old["prediction"], "after": new["prediction"]}
        if feed.task.labels and isinstance(new["truth"], list):  # many tags, spans or links
            wrong_side = "before" if old["wrong"] else "after"
            true, wrong = explainer.in_words(doc, row["truth"], row[wrong_side])
            row["in_words"] = {"truth": true, "before": true, "after": true} | {wrong_side: wrong}
        listed[change].append(row)
    return counts, listed
