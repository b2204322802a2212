"""Signs, in the first rows of search data, that the wrong columns were named."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

from lockstep.addons.search.cells import as_grades, as_plain, as_texts, names_an_id
from lockstep.addons.search.lookups import column_names
from lockstep.addons.search.settings import LookupKeys
from lockstep.errors import InputError
from lockstep.readers.columns import Column, Request, matching
from lockstep.readers.formats import read_files
from lockstep.readers.labels import LabelReader
from lockstep.readers.sources import Source

if TYPE_CHECKING:
    from lockstep.tasks.spec import TaskSpec

Name = int | str | None
SAMPLE = 2000  # rows
SCORE_NAMES = ("label", "score", "relevance", "labels")  # the usual ones of a pair's grade
_CODE = re.compile(r"[\w.:/#-]*\d[\w.:/#-]*", re.ASCII)
_JUDGING_NAMES = ("label", "score", "relevance", "grade", "similarity")


def check_columns(spec: TaskSpec, source: Source, task: str, embeds: bool, is_graded: bool) -> list[str]:
    """Refuse columns that cannot be the ones that were meant, or return warnings about them."""
    columns = _sample(source, spec.text_columns)
    texts = {
        name: [text.strip() for cell in cells for text in as_texts(as_plain(cell)) if text.strip()]
        for name, cells in zip(spec.text_columns, columns, strict=False)
    }
    _refuse_ids(spec, texts)
    if not embeds:
        if not is_graded:
            _check_triplets(spec, source, task)
        return []
    _refuse_numbers(spec, texts)
    if spec.label is not None or len(spec.text_columns) > 2:
        return []
    unused = _unused_labels(spec, source)
    if is_graded and matching(Column("label", None, SCORE_NAMES), unused):
        return []
    return [
        f"{task} takes every row of {source} as a positive pair, and does not read the column {name!r}. "
        f"If that says which pairs match, set tasks.{task}.label={name}."
        for name in unused
    ]


def _sample(source: Source, names: Iterable[Name]) -> list[tuple[Any, ...]]:
    """The first cells of each of the columns `names`."""
    request = Request(tuple(Column("text", name) for name in names))
    rows = (row.cells for _, rows in read_files(source, request) for row in rows)
    return list(zip(*islice(rows, SAMPLE), strict=True))


def _check_triplets(spec: TaskSpec, source: Source, task: str) -> None:
    label = Column("label", None, LabelReader.label_names)
    if spec.options.get("triplets") is None and matching(label, column_names(source)):
        raise InputError(
            f"tasks.{task}.label: {source} has a label column. If it names the right choice, set this key. "
            f"If {spec.text_columns[1]!r} is always right, set `options.triplets: true`."
        )


def _refuse_ids(spec: TaskSpec, texts: dict[Name, list[str]]) -> None:
    """Refuse columns of ids that nothing looks up. A column of codes beside one of texts may be meant."""
    all_are_codes = all(_CODE.fullmatch(text) for cells in texts.values() for text in cells)
    for number, (name, cells) in enumerate(texts.items()):
        is_looked_up = LookupKeys.of(spec).corpus if number else LookupKeys.of(spec).queries
        is_named_so = names_an_id(name) and all(len(cell.split()) == 1 for cell in cells)
        if cells and not is_looked_up and (is_named_so or all_are_codes):
            raise InputError(
                f"the column {name!r} holds ids, such as {cells[0]!r:.40}, and not texts. Set `queries` and `corpus` "
                "to the files that have each id's text, such as queries.jsonl and corpus.jsonl."
            )


def _refuse_numbers(spec: TaskSpec, texts: dict[Name, list[str]]) -> None:
    """Refuse a column of passages that holds only numbers, or only true and false."""
    for name, cells in list(texts.items())[1:]:
        is_looked_up = LookupKeys.of(spec).corpus and not any("." in cell for cell in cells)
        if cells and not is_looked_up and _grades(cells):
            raise InputError(
                f"the column {name!r} in `text` holds numbers, such as {cells[0]:.20}. "
                f"If they say how well each pair matches, take it out of `text` and set `label: {name}`."
            )


def _unused_labels(spec: TaskSpec, source: Source) -> list[Name]:
    """The columns that the task does not read, and that seem to judge each row."""
    names: Sequence[Any] = column_names(source)
    if all(isinstance(name, int) for name in spec.text_columns):
        names = range(len(names))
    taken = [name for name in (*spec.text_columns, spec.weight, spec.group) if name is not None]
    used = {at for name in taken for at in matching(Column("text", name), names)}
    others = [name for at, name in enumerate(names) if at not in used and not names_an_id(name)]
    if not others:
        return []
    with suppress(InputError):  # such as two columns of one name, neither of which the task reads
        columns = _sample(source, [*spec.text_columns, *others])[-len(others) :]
        return [name for name, cells in zip(others, columns, strict=True) if _judges(name, cells)]
    return []


def _judges(name: Any, cells: Sequence[Any]) -> bool:
    grades = _grades([cell for cell in cells if cell == cell])  # NaN is an empty cell
    return grades in ({0, 1}, {-1, 1}) or (len(grades) > 1 and str(name).strip().lower() in _JUDGING_NAMES)


def _grades(cells: Sequence[Any]) -> set[float]:
    """The different numbers in `cells`. Empty if any cell holds something else."""
    try:
        return {grade for cell in cells for grade in as_grades(cell) or ()}
    except ValueError:
        return set()
