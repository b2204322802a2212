"""Rows that can be read, but must not be learnt as they stand: empty texts, totals, and labels in two spellings."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any

from lockstep.readers.rows import Marks, Row
from lockstep.tasks.base import Task
from lockstep.tasks.survey import folded

EMPTY_TEXT = "an empty text"
TOTALS = "a table's totals in place of a text and its label"

_TOTAL = re.compile(r"(?:grand|sub-?)?(?:totals?|totale|totaal|sum|summe|gesamt|итого|合计|合計)[\W\d]*(?:rows)?\W*")
_FIGURE = re.compile(r"[\W\d]*")


def without_blanks_and_totals(rows: Iterable[Row], inputs: int, kind: type[Task]) -> Iterator[Row]:
    """`rows`, of which two sorts lose their label and get the reason as their remark.

    They are those whose first `inputs` values are empty to the `kind`, and a file's last row if it holds the totals.
    """
    for row, following in pairwise(chain(rows, [None])):
        assert row is not None
        ends_its_file = following is None or following.file != row.file
        if kind.is_empty(row.values[:inputs]):
            yield _skipped(row, EMPTY_TEXT)
        elif ends_its_file and _holds_totals(row):
            yield _skipped(row, TOTALS)
        else:
            yield row


def as_one_text(value: Any) -> str:
    """A row's value as text. The items of a list, such as a sentence's words, are joined."""
    if isinstance(value, list | tuple):
        return " ".join(map(str, value))
    return "" if value is None else str(value)


def _skipped(row: Row, reason: str) -> Row:
    return row._replace(values=(*row.values[:-1], None), remarks=(reason,))


def _holds_totals(row: Row) -> bool:
    """Whether the row has a word such as "Total", and beside it only numbers."""
    cells = [folded(as_one_text(value)) for value in row.values]
    words = [cell for cell in cells if not _FIGURE.fullmatch(cell)]
    return 0 < len(words) < len(cells) and all(_TOTAL.fullmatch(word) for word in words)


def commonest_spellings(counts: Mapping[str, int]) -> list[str]:
    """The labels, with only the commonest of those that differ in nothing but case or spacing."""
    spellings: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        spellings.setdefault(folded(label), label)
    return list(spellings.values())


def respelled(rows: Iterable[Row], labels: Sequence[str]) -> Iterator[Row]:
    """`rows`, where a label that differs from one of `labels` only in case or spacing becomes that one."""
    known = {*labels, "True", "False"}  # a task takes these two for YAML's `true` and `false`
    spellings = {folded(label): label for label in labels}
    for row in rows:
        label = row.values[-1]
        names = [label] if isinstance(label, str) else label or []
        changes = {name: spellings[folded(name)] for name in names if name not in known and folded(name) in spellings}
        if not changes or isinstance(label, Marks):
            yield row
            continue
        mended = list(dict.fromkeys(changes.get(name, name) for name in names))
        remarks = [
            f"have the label {old!r}, which is read as {new!r}, since they differ only in case or spacing. "
            "To keep them apart, list both in `labels`"
            for old, new in changes.items()
        ]
        values = (*row.values[:-1], mended[0] if isinstance(label, str) else mended)
        yield row._replace(values=values, remarks=(*row.remarks, *remarks))
