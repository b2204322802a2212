"""Tables in which adjacent rows, of one word each, make a sentence."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, pairwise
from typing import Any

from lockstep.errors import InputError
from lockstep.readers.base import Record
from lockstep.readers.cells import is_scalar, shared_cell
from lockstep.readers.columns import Column, has_content
from lockstep.readers.limits import MAX_ROW_CHARS, TOO_LONG
from lockstep.readers.lines import fault, peek


def sentences(records: Iterator[Record], is_grouped: bool, kept: Sequence[Column], file: str) -> Iterator[Record]:
    """A record per sentence.

    Unless the task names a `group`, a table of single words is joined by a column with a usual name for a sentence's
    id, or else at its empty rows.
    """
    if is_grouped:
        return _joined(_by_id(records, file), kept, file)
    head, records = peek(records, only=_is_filled)
    if len(head) < 2 or sum(_is_word(record.inputs[0]) for record in head) < 0.9 * len(head):
        return records
    with suppress(InputError):  # there is no such column
        if any(before == after for before, after in pairwise([key for key, _ in _by_id(head, file)])):
            return _joined(_by_id(records, file), kept, file)
    if sum(after.line > before.line + 1 for before, after in pairwise(head)) > len(head) / 100:
        # Within a run of adjacent lines, the line number less the row number is constant.
        numbered = enumerate(filter(_is_filled, records))
        return _joined(((record.line - number, record) for number, record in numbered), kept, file)
    return records


def _is_filled(record: Record) -> bool:
    """Among the rows of one sentence, a blank one is only a gap."""
    return has_content([*record.inputs, record.label])


def _is_word(cell: Any) -> bool:
    return is_scalar(cell) and len(str(cell).split()) < 2 and not str(cell).startswith(("['", '["'))


def _by_id(records: Iterable[Record], file: str) -> Iterator[tuple[Any, Record]]:
    """Each record with its sentence's id. Some tables give the id only beside a sentence's first word."""
    key = None
    for record in filter(_is_filled, records):
        if has_content([record.others["group"]]):
            key = record.others["group"]
        if key is None:
            raise fault(file, record.line, "the first row has no value for `group`.")
        yield key, record


def _joined(keyed: Iterable[tuple[Any, Record]], kept: Sequence[Column], file: str) -> Iterator[Record]:
    for _, members in groupby(keyed, key=lambda pair: pair[0]):
        words, size = [], 0
        for _, record in members:
            words.append(record)
            size += len(str(record.inputs[0])) + 1
            if size > MAX_ROW_CHARS:
                raise fault(file, words[0].line, f"the sentence is {TOO_LONG}. Does `group` name the right column?")
        try:
            cells = [shared_cell([w.kept[at] for w in words], each.key, "sentence") for at, each in enumerate(kept)]
            weight = shared_cell([word.others.get("weight") for word in words], "weight", "sentence")
        except ValueError as error:
            raise fault(file, words[0].line, error) from None
        text, tags = _stripped(word.inputs[0] for word in words), _stripped(word.label for word in words)
        yield Record(words[0].line, [text], tags, cells, {"weight": weight})


def _stripped(cells: Iterable[Any]) -> list[Any]:
    return [cell.strip(" ") if isinstance(cell, str) else cell for cell in cells]
