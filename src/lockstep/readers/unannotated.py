"""An empty list of labels may mean "none", or that nobody has annotated the row yet."""

import math
from collections.abc import Iterable, Iterator

from lockstep.readers.limits import SAMPLE_ROWS
from lockstep.readers.rows import Marks, Row, Tags

EMPTY = "[]"  # in `skip_labels`
IF_UNANNOTATED = f'If nobody has annotated them yet, skip them with `skip_labels: ["{EMPTY}"]`'
EMPTY_STRETCH = f"come one after another with nothing marked, and are taken to have nothing. {IF_UNANNOTATED}"
AT_THE_END, ELSEWHERE = 10, 30  # the fewest rows; within a file, one document's sentences may well all be empty
CHANCE = 1e-6


def _is_empty(label: list[str] | None) -> bool:
    if isinstance(label, Tags):
        return not label.spans
    return label == [] and not isinstance(label, Marks)  # a 0 for each label is an annotation


def with_empty_stretches_remarked(rows: Iterable[Row], label: int) -> Iterator[Row]:
    """Remark on the rows of each empty stretch that is too long to be chance, given the rows before it.

    Args:
        rows: One file's rows.
        label: The place of the spans or of the list of labels among their values.
    """
    waiting: list[Row] = []
    stretch = 0
    empty, seen = 1, 2  # the share of empty rows starts at a half
    for row in rows:
        if not _is_empty(row.values[label]):
            yield from waiting
            yield row
            waiting, empty, seen, stretch = [], empty + len(waiting), seen + len(waiting) + 1, 0
            continue
        waiting.append(row)
        stretch += 1
        if stretch >= min(SAMPLE_ROWS, max(ELSEWHERE, math.log(CHANCE, empty / seen))):
            yield from map(_remarked, waiting)
            waiting = []
    is_long = stretch >= max(AT_THE_END, math.log(CHANCE, empty / seen))
    yield from map(_remarked, waiting) if is_long else waiting


def _remarked(row: Row) -> Row:
    return row._replace(remarks=(*row.remarks, EMPTY_STRETCH))
