"""The columns of search data: how embedding and ranking ask for them, and signs that the wrong ones were named."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from lockstep.errors import InputError
from lockstep.readers import read_ungrouped
from lockstep.readers.cells import as_grades
from lockstep.readers.columns import column_names, matching, names_an_id
from lockstep.readers.rows import Field, Joining, Shape
from lockstep.readers.sources import Source
from lockstep.tasks.spec import TaskSpec

Column = int | str | None

SAMPLE = 2000  # rows
GRADED, FRACTIONAL = "has a grade other than 0 and 1", "has a grade that is no whole number"
_CODE = re.compile(r"[\w.:/#-]*\d[\w.:/#-]*", re.ASCII)
_LABEL_NAMES = ("label", "score", "relevance", "grade", "similarity")


def text_field(spec: TaskSpec, shape: Shape, column: Column, joining: Joining = "never") -> Field:
    """A column of queries or passages."""
    if spec.release == 2:
        return Field("text", shape, column)
    return Field("text", shape, column, passages=True, joining=joining)


def triplet_fields(spec: TaskSpec) -> list[Field]:
    """For [query, positives, negatives, …]. The positives come last, so that a row without one is skipped."""
    query, positive, *negatives = spec.text_columns
    return [text_field(spec, Shape.TEXT, query), *(text_field(spec, Shape.TEXTS, c) for c in (*negatives, positive))]


def holds_ids(spec: TaskSpec, column: Column) -> bool:
    """Whether training looks up the texts of `column`. Prediction then takes texts, from a column of another name."""
    return bool(spec.queries or spec.corpus) and (isinstance(column, int) or names_an_id(column))


def grade_traits(label: Any) -> list[str]:
    """For `Task.traits_of`."""
    grades = [each for each in label if isinstance(each, float)] if isinstance(label, list) else []
    traits = []
    if set(grades) - {-1, 0, 1}:
        traits.append(GRADED)
    if not all(grade.is_integer() for grade in grades):
        traits.append(FRACTIONAL)
    return traits


def sampled_texts(spec: TaskSpec, source: Source) -> dict[Column, list[str]]:
    """The first texts of each of the task's `text` columns."""
    fields = [text_field(spec, Shape.TEXTS, column) for column in spec.text_columns]
    rows = list(islice(read_ungrouped(source, fields), SAMPLE))
    return {
        column: [text.strip() for row in rows for text in row.values[at] or ()]
        for at, column in enumerate(spec.text_columns)
    }


def refuse_ids(spec: TaskSpec, texts: dict[Column, list[str]]) -> None:
    """Refuse columns of ids that nothing looks up. A column of codes beside one of texts may be meant."""
    all_are_codes = all(_CODE.fullmatch(text) for cells in texts.values() for text in cells)
    for number, (column, cells) in enumerate(texts.items()):
        is_looked_up = spec.corpus if number else spec.queries
        is_named_so = names_an_id(column) and all(len(cell.split()) == 1 for cell in cells)
        if cells and not is_looked_up and (is_named_so or all_are_codes):
            raise InputError(
                f"the column {column!r} holds ids, such as {cells[0]!r:.40}, and not texts. Set `queries` and `corpus` "
                "to the files that have each id's text, such as queries.jsonl and corpus.jsonl."
            )


def refuse_numbers(spec: TaskSpec, texts: dict[Column, list[str]]) -> None:
    """Refuse a column of passages that holds only numbers, or only true and false."""
    for column, cells in list(texts.items())[1:]:
        is_looked_up = spec.corpus and not any("." in cell for cell in cells)
        if cells and not is_looked_up and _grades(cells):
            raise InputError(
                f"the column {column!r} in `text` holds numbers, such as {cells[0]:.20}. "
                f"If they say how well each pair matches, take it out of `text` and set `label: {column}`."
            )


def unused_labels(spec: TaskSpec, source: Source) -> list[Column]:
    """The columns that the task does not read, and that seem to judge each row."""
    names: Sequence[Any] = column_names(partial(read_ungrouped, source))
    taken = [*spec.text_columns, spec.weight, spec.group]
    if all(isinstance(column, int) for column in spec.text_columns):
        names = range(len(names))
    used = {at for each in taken if each is not None for at in matching(Field("text", Shape.TEXT, each), names)}
    others = [name for at, name in enumerate(names) if at not in used and not names_an_id(name)]
    if not others:
        return []
    fields = [Field("text", Shape.CELL, column) for column in (*spec.text_columns, *others)]
    with suppress(InputError):  # such as two columns of one name, neither of which the task reads
        rows = [row.values[-len(others) :] for row in islice(read_ungrouped(source, fields), SAMPLE)]
        return [name for name, cells in zip(others, zip(*rows, strict=True), strict=True) if _judges(name, cells)]
    return []


def _judges(name: Any, cells: Sequence[Any]) -> bool:
    grades = _grades(cells)
    return grades in ({0, 1}, {-1, 1}) or (len(grades) > 1 and str(name).strip().lower() in _LABEL_NAMES)


def _grades(cells: Sequence[Any]) -> set[float]:
    """The different numbers in `cells`. Empty if any cell holds something else."""
    try:
        return {grade for cell in cells for grade in as_grades(cell) or ()}
    except ValueError:
        return set()
