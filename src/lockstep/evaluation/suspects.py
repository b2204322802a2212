"""Probably wrong labels: the rows whose label a model that did not train on them disagrees with most."""

import heapq
from collections.abc import Iterator
from pathlib import Path

from lockstep.data.feeds import TaskFeed
from lockstep.evaluation.explainer import explainer_of
from lockstep.evaluation.table import Table
from lockstep.files import replacing
from lockstep.storage.table_files import Record, SpooledTable, write_delimited

MAX_SUSPECTS = 100_000  # of a task
COLUMNS = ("task", "file", "line", "text", "label", "suggestion", "score")


def suspects_in(table: Table, feed: TaskFeed) -> list[Record]:
    """The rows that the model answers otherwise, and whose label is more likely wrong than right. Likeliest first."""
    explainer = explainer_of(feed.task)

    def suspects() -> Iterator[Record]:
        for scored, doc in zip(table.explained_rows(), feed.docs, strict=True):
            if (scored.get("suspicion") or 0.0) > 0.5:
                answers = explainer.in_words(doc, scored["truth"], scored["prediction"])
                cells = (
                    feed.task.name,
                    scored["file"],
                    doc.meta.line,
                    explainer.text_of(doc),
                    *answers,
                    scored["suspicion"],
                )
                yield dict(zip(COLUMNS, cells, strict=True))

    return heapq.nlargest(MAX_SUSPECTS, suspects(), key=lambda suspect: suspect["score"])


def write_suspects(path: Path, suspects: list[Record]) -> None:
    with SpooledTable(COLUMNS) as table, replacing(path) as partial:
        table.extend(sorted(suspects, key=lambda suspect: -suspect["score"]))
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            write_delimited(table, file, ",")
