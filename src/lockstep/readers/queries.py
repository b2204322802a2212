"""Tables with a row for each candidate of a query. A query's rows make one example, wherever they stand."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from lockstep.readers.cells import is_empty_text
from lockstep.readers.groups import shared_cell
from lockstep.readers.limits import MAX_ROW_CHARS, TOO_LONG
from lockstep.readers.lines import fault
from lockstep.readers.rows import Field, Row, Shape

RowReader = Callable[[Sequence[Field]], Iterator[Row]]
Run = tuple[Hashable, list[Row]]  # adjacent rows of one query, with what tells that query from all others

REMEMBERED_QUERIES = 1_000_000  # of a stream, to notice that one comes back
_LABELS = (Shape.RELEVANCE, Shape.SCORES)


def queries(read: RowReader, fields: Sequence[Field], group: str | int | None) -> Iterator[Row]:
    """A row per query, in the order of their first rows. `fields` are the query, its candidates, and any others."""
    runs = partial(_runs, read, fields, group)
    if fields[1].joining == "anywhere":
        members = _gathered(runs)
    elif fields[1].joining == "sorted":
        members = _each_once(runs())
    else:
        members = (rows for _, rows in runs())
    return (_joined(rows, fields) for rows in members)


def _runs(read: RowReader, fields: Sequence[Field], group: str | int | None) -> Iterator[Run]:
    for (_, key), members in groupby(_keyed(read, fields, group), lambda pair: (pair[1].file, pair[0])):
        rows, size = [], 0
        for _, row in members:
            rows.append(row)
            size += sum(map(len, row.values[1])) + 1
            if size > MAX_ROW_CHARS:
                raise fault(row.file, rows[0].line, f"the query is {TOO_LONG}. Does `group` name the right column?")
        # Several files may each number their queries from 0, so the text counts too.
        yield (key, next((row.values[0] for row in rows if row.values[0]), "")), rows


def _keyed(read: RowReader, fields: Sequence[Field], group: str | int | None) -> Iterator[tuple[Hashable, Row]]:
    """Each row with its query's id, or else its text. A row that joins no other has its own number."""
    labelled = any(field.shape in _LABELS for field in fields)
    # A file to predict on need not have the `group` column.
    ids = [] if group is None else [Field("group", Shape.GROUP, group, default=None if labelled else "")]
    key = file = None
    for number, found in enumerate(read([*fields, *ids])):
        row = found._replace(values=found.values[: len(fields)])
        if row.file != file:
            key, file = None, row.file
        if ids:
            key = found.values[-1] or key  # some tables give the id only beside a query's first row
            if key is None and labelled:
                raise fault(row.file, row.line, "the first row has no value for `group`.")
        yield number if _stands_alone(row, fields, key) else key or row.values[0], row


def _stands_alone(row: Row, fields: Sequence[Field], query_id: str | None) -> bool:
    if any(field.shape is Shape.SCORES and value is None for field, value in zip(fields, row.values, strict=True)):
        return True  # an unlabelled pair is skipped by itself
    if is_empty_text(row.values):
        return True  # a blank row is no candidate of the query above it
    if query_id or fields[1].joining == "adjacent":
        return False
    # Many rows may ask "Which is right?", each with a whole list of its own.
    return len(row.values[1]) > 1 or not row.values[0].strip()


def _gathered(runs: Callable[[], Iterator[Run]]) -> Iterator[list[Row]]:
    """Reads twice, so that rows are held only while an earlier query, or their own, has more to come."""
    to_come = Counter(hash(key) for key, _ in runs())
    waiting: OrderedDict[Hashable, list[Row]] = OrderedDict()
    for key, rows in runs():
        waiting.setdefault(key, []).extend(rows)
        to_come[hash(key)] -= 1
        while waiting and to_come[hash(next(iter(waiting)))] <= 0:
            yield waiting.popitem(last=False)[1]
    yield from waiting.values()


def _each_once(runs: Iterable[Run]) -> Iterator[list[Row]]:
    seen: set[int] = set()
    for key, rows in runs:
        if hash(key) in seen:
            problem = f"the query {rows[0].values[0]!r:.60} comes back, and a stream needs each query's rows together"
            raise fault(rows[0].file, rows[0].line, f"{problem}. Sort the file, or set `streaming: false`.")
        if len(seen) < REMEMBERED_QUERIES:
            seen.add(hash(key))
        yield rows


def _joined(rows: Sequence[Row], fields: Sequence[Field]) -> Row:
    columns = zip(*(row.values for row in rows), strict=True)
    try:
        values = tuple(_one_value(column, field) for column, field in zip(columns, fields, strict=True))
    except ValueError as error:
        raise fault(rows[0].file, rows[0].line, error) from None
    return rows[0]._replace(values=values)


def _one_value(column: Sequence[Any], field: Field) -> Any:
    if field.shape is Shape.CANDIDATES:
        return [text for texts in column for text in texts]
    if field.shape in _LABELS:
        return _labels(column, field.shape)
    if field.shape is Shape.CELL and len({repr(cell) for cell in column if cell not in (None, "")}) > 1:
        return list(column)  # such as each candidate's id
    value = shared_cell(column, field, "query")
    return "" if value is None and field.shape is Shape.TEXT else value


def _labels(column: Sequence[list[float] | None], shape: Shape) -> list[float] | None:
    numbers = [number for each in column for number in each or ()]
    if numbers and None in column:
        raise ValueError("some of this query's candidates have a relevance, and some have none.")
    if shape is Shape.SCORES:
        return numbers or None
    grades = [max(number, 0.0) for number in numbers]
    return grades if any(grades) else None
