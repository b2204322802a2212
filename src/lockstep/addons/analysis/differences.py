"""Whether one model is better than another: both score the same rows, and each row is compared with itself."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from operator import ne
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from lockstep.addons.analysis.explainer import explainer_of
from lockstep.addons.analysis.intervals import TINY, change_interval
from lockstep.addons.analysis.recorder import Recording
from lockstep.addons.analysis.statistics import Tally
from lockstep.addons.analysis.summary import around, chances_to_fail, label_scores
from lockstep.addons.analysis.table import Table
from lockstep.addons.analysis.units import Grouping, Units
from lockstep.addons.analysis.usable_docs import feed_of, usable_docs
from lockstep.addons.tables.writing import Record
from lockstep.data.feeds import TaskFeed
from lockstep.data.prepare import Preparer
from lockstep.scoring import Scorer, Scores, task_of
from lockstep.tasks.base import Task, higher_is_better
from lockstep.terminal import figure

MAX_LISTED = 1000  # fixed rows, and broken ones
ENOUGH_GROUPS = 6  # with fewer that differ, even all on one side is chance more than one time in twenty
COLUMNS = ["before", "after", "change", "95% interval", "verdict"]


@dataclass(frozen=True)
class Difference:
    """Two models on the same rows of a set."""

    task: Task  # the later model's
    before: dict[str, Any]  # the earlier model's scores
    after: dict[str, Any]
    changes: dict[str, dict[str, Any]]  # by score: the `value` of after minus before, and its `interval` or None
    changed: int  # how many groups, or units of them, have changed their part of the main score
    counts: Counter[str]  # of the rows that were "fixed" and "broken"
    listed: dict[str, list[Record]]  # the first of the "fixed" rows, and of the "broken" ones

    @property
    def verdict(self) -> str:
        """Of the main score."""
        change = self.changes.get(self.task.metric)
        if not change or not change["interval"]:
            return "cannot tell"
        low, high = change["interval"]
        if not self.changed and math.isclose(change["value"], 0, abs_tol=TINY):
            return "the same"
        if low <= 0 <= high:
            return "within noise"
        if self.changed < ENOUGH_GROUPS:
            return f"too few {'rows' if self.counts.total() < ENOUGH_GROUPS else 'groups'} differ"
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
    return readers[0].reads_like(readers[1])


class Scored(NamedTuple):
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
    old_labels_only: bool = False  # whether to leave out the rows with a label that the earlier network lacks

    def on(self, split: str, name: str, feed: TaskFeed, left_out: frozenset[int] = frozenset()) -> Difference | None:
        """The difference on one set, without the rows `left_out`.

        All ranks must call it, and all get the result. It is None if no row is left.
        """
        ranks = self.later.ranks
        old_feed, new_feed = ranks.rank_zero_first(lambda: self._feeds(task_of(name), feed, left_out))
        if old_feed is None or new_feed is None:
            return None

        def scored(scorer: Scorer, own: TaskFeed, folder: Path) -> Scored:
            recording = Recording(scorer, {split: {name: own}}, folder)
            scores = scorer.scores(recording.splits, [recording.observe])
            recording.write()
            return Scored(own.task, scores[split][name], Table(folder, split, name))

        with TemporaryDirectory() as folder:
            old = scored(self.earlier, old_feed, Path(folder, "before"))
            new = Scored(feed.task, self.scores[split][name], Table(self.tables, split, name))
            if len(new_feed) < len(feed) or not all(map(feed.task.labels.knows, old_feed.task.labels)):
                new = scored(self.later, new_feed, Path(folder, "after"))
            self.later.beat(f"comparing {name}", True)
            tasks = self.later.network.tasks.values()
            changes, changed = ranks.on_rank_zero(
                lambda: changes_between(old, new, Grouping.of(new_feed, tasks).units())
            )
            counts, listed = ranks.on_rank_zero(lambda: _changed_rows(old.table, new.table, new_feed))
        return Difference(new.task, old.scores, new.scores, changes, changed, counts, listed)

    def _feeds(self, name: str, feed: TaskFeed, left_out: frozenset[int]) -> list[TaskFeed | None]:
        """The same rows, as the earlier and the later network read them."""
        then, task = self.earlier.network.tasks[name], self.later.network.tasks[name]
        then.spec = then.spec.model_copy(update={"slices": None})  # these rows need not have its columns

        def is_out_of_scope(label: str) -> bool:
            return type(task).is_out_of_scope(task, label) and not then.labels.knows(label)

        then.is_out_of_scope = task.is_out_of_scope = is_out_of_scope  # type: ignore[method-assign]  # the same rows
        if task.labels == then.labels and not left_out:
            return [self.preparer.tokenised(then, feed.docs, feed.survey), feed]
        docs = usable_docs(feed, then if self.old_labels_only else None, self.preparer.cache, left_out=left_out)
        return [feed_of(docs, each, self.preparer.cache) for each in (then, task)]


def changes_between(old: Scored, new: Scored, units: Units) -> tuple[dict[str, dict[str, Any]], int]:
    """`Difference.changes` and `Difference.changed`."""
    before, after = (Tally(each.task, each.table.chunks("statistics"), units.of_row) for each in (old, new))
    from_rows = set(before.reproduced(old.scores)) & set(after.reproduced(new.scores))
    flipped, answered = (_differing(old.table, new.table, column, units) for column in ("wrong", "prediction"))
    changed = {name: _changed_units(before, after, name, flipped, answered) for name in from_rows}
    is_same_model = "loss" in changed and not any(changed.values())  # which no further row would tell apart
    rows = len(new.table)
    labels = label_scores(new.table, np.ones(rows, bool))

    def change(name: str) -> dict[str, Any]:
        value, bounds = new.scores[name] - old.scores[name], None
        if name in from_rows and is_same_model:
            bounds = 0.0, 0.0
        elif name in from_rows:
            bounds = change_interval(before, after, units, name, chances_to_fail(name, labels, rows), changed[name])
        return {"value": value, "interval": bounds and around(value, bounds)}

    defined = [name for name in after.names if None not in (old.scores.get(name), new.scores[name])]
    return {name: change(name) for name in defined}, changed.get(new.task.metric, 0)


def _differing(before: Table, after: Table, column: str, units: Units) -> np.ndarray:
    """For each unit, whether `column` differs in one of its rows."""
    return np.bincount(units.of_row, np.fromiter(map(ne, before.cells(column), after.cells(column)), bool)) > 0


def _changed_units(before: Tally, after: Tally, name: str, flipped: np.ndarray, answered: np.ndarray) -> int:
    """How many units have changed their part of a score. One wrong answer in place of another changes none.

    A unit counts if a row of it has `flipped` between right and wrong, or its own score differs. Where it has no score
    of its own, it counts if a row is `answered` otherwise.
    """
    if not after.has_sums(name):  # every row bears on the others' parts
        return 0 if before.score(name) == after.score(name) else len(flipped)

    def has_changed(unit: int) -> bool:
        old, new = (each.score(name, np.arange(len(flipped)) == unit) for each in (before, after))
        return answered[unit] if math.isnan(old) and math.isnan(new) else not math.isclose(old, new, rel_tol=1e-6)

    return sum(bool(flipped[unit] or has_changed(unit)) for unit in range(len(flipped)))


def _changed_rows(before: Table, after: Table, feed: TaskFeed) -> tuple[Counter[str], dict[str, list[Record]]]:
    counts, explainer = Counter[str](), explainer_of(feed.task)
    listed: dict[str, list[Record]] = {"fixed": [], "broken": []}
    for old, new, doc in zip(before.explained_rows(), after.explained_rows(), feed.docs, strict=False):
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
