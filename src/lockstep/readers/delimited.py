"""CSV, TSV and their relatives: first the delimiter and the quoting, and then which row is the header."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lockstep.errors import InputError
from lockstep.readers.cells import MAX_ROW_CHARS, TOO_LONG
from lockstep.readers.columns import (
    HEAD_ROWS,
    Column,
    Request,
    Row,
    fault,
    has_content,
    matching,
    names_found,
    optional_position,
    peek,
    positions,
)
from lockstep.readers.lines import read_lines
from lockstep.readers.sources import ReadOptions, format_by_name

Cells = tuple[int, Sequence[Any]]  # a line number, and all that a table holds there

DELIMITERS = "\t;|,"  # a tie goes to the one that is rarest in prose and numbers
SURVEY_ROWS = 4  # how far below the header to look for a survey tool's further ones
_SURVEY_HEADER = re.compile(r'\s*(\{"ImportId"\s*:|Open-Ended Response\s*$)')  # Qualtrics and SurveyMonkey
_CELL = r'(?:"(?:[^"]|"")*+"|[^"\t\n]*+)'
_STRICT_TSV_LINE = re.compile(rf'(?:{_CELL}\t)*+(?:{_CELL}\n?|(?P<open>"(?:[^"]|"")*+))')


def read_delimited(path: Path, request: Request, options: ReadOptions) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARS)
    lines = read_lines(path, options.encoding)
    head = list(islice(lines, HEAD_ROWS))
    delimiter = options.delimiter
    if head and (hint := re.match(r'"?sep=(.)"?\1*$', head[0], re.IGNORECASE)):  # Excel's way to name it
        delimiter, head[0] = delimiter or hint[1], "\n"
    delimiter = delimiter or _detect(head, request.columns, (options.format or format_by_name(path)) == "tsv")
    if options.quoting:
        quoted = options.quoting == "csv"
    elif delimiter == "\t":
        status = path.stat()
        quoted = _is_strict_tsv(path, options.encoding, status.st_size, status.st_mtime_ns)
    else:
        # Prose holds commas, so such a file cannot do without quoting, and a broken quote is damage.
        quoted = len(delimiter) == 1
    lines = chain(head, lines)
    rows = _quoted(lines, delimiter, _is_spaced(head, delimiter), path) if quoted else _unquoted(lines, delimiter)
    picked = pick(rows, request, options, path)
    return _decimal_commas(picked, request) if delimiter == ";" else picked


def split_head(head: list[str], delimiter: str) -> list[list[str]]:
    """A tolerant look at the first rows, for guessing."""
    if delimiter == "\t":  # an unclosed quote must not hide the rows after it
        return [[cell.strip('"\n') for cell in line.split("\t")] for line in head if line.strip()]
    with suppress(csv.Error):
        return [row for row in csv.reader(head, delimiter=delimiter) if "".join(row).strip()]
    return []


def _detect(head: list[str], columns: Sequence[Column], named_tsv: bool) -> str:
    """The delimiter that brings out the header's names, or else gives most rows the same width."""
    usual = "\t" if named_tsv else ","
    tabs_only = named_tsv and (len(columns) == 1 or any("\t" in line for line in head))

    def evidence(delimiter: str) -> tuple[int, float, bool]:
        """The names found, the share of rows with the commonest width, and whether it is the one to fall back on."""
        rows = split_head(head, delimiter) or [[]]
        found, header = max(((names_found(columns, row), row) for row in rows), key=lambda pair: pair[0])
        width, count = Counter(map(len, rows)).most_common(1)[0]
        share = count / len(rows)
        one_column = width < 2 or (found and len(header) < 2)
        if one_column or (delimiter != usual and (share <= 0.5 or (tabs_only and not found))):
            return found, 0, delimiter == usual
        return found, share, False

    return max(DELIMITERS, key=evidence)


@lru_cache(maxsize=4096)
def _is_strict_tsv(path: Path, encoding: str | None, size: int, modified: int) -> bool:
    """Whether a CSV writer could have made the whole file. `size` and `modified` key the cache."""
    inside = spans_lines = False
    tabs = set()
    for line in read_lines(path, encoding):
        if line != "\n":
            tabs.add(line.count("\t"))
        if '"' in line:
            if not (match := _STRICT_TSV_LINE.fullmatch(f'"{line}' if inside else line)):
                return False
            inside = match["open"] is not None
            spans_lines |= inside
    # Where every line is a whole row, two stray quotes must not swallow the rows between them.
    return not inside and not (spans_lines and len(tabs) == 1 and tabs != {0})


def _is_spaced(head: list[str], delimiter: str) -> bool:
    """Whether the file was typed as `a, b, c`, where the space belongs to the delimiter."""
    lines = [line for line in head if line.strip()]
    spaced = f"{delimiter} "
    in_every_line = delimiter in ",;|" and all(spaced in line for line in lines)
    return in_every_line and all(first.count(delimiter) == first.count(spaced) for first in lines[:1])


def _quoted(lines: Iterable[str], delimiter: str, spaced: bool, path: Path) -> Iterator[Cells]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise fault(path, line, f"a cell is {TOO_LONG}, or its quote is never closed.") from None
        raise fault(
            path, line, "a quoted cell does not end properly. Mend it, or set `quoting: none` to keep all quotes."
        ) from None


def _unquoted(lines: Iterable[str], delimiter: str) -> Iterator[Cells]:
    for number, line in enumerate(lines, 1):
        yield number, line.removesuffix("\n").split(delimiter)


def _decimal_commas(rows: Iterator[Row], request: Request) -> Iterator[Row]:
    """Spreadsheets write semicolons where the comma is the decimal mark, so 3,800 is not ambiguous here."""
    numbers = [at for at, column in enumerate(request.all_columns) if column.is_number]
    for row in rows:
        for at in numbers:
            row.cells[at] = re.sub(r"^([-+\s\d]+),(\d+\s*)$", r"\1.\2", row.cells[at])
        yield row


# The header of a table, and the rows below it


def pick(rows: Iterator[Cells], request: Request, options: ReadOptions, path: Path) -> Iterator[Row]:
    """The requested cells from each row of a table."""
    head, rows = peek(rows, HEAD_ROWS, only=lambda row: has_content(row[1]))
    if not head:
        return
    header = _has_header(head, request, path) if options.header is None else options.header
    first_line, names = head[_header_row(head, request.columns) if header else 0]
    places = _positions(request, names, header, path, first_line)
    width, sources = len(names), list(zip(places, request.all_columns, strict=True))
    if options.skip_rows and not header:
        raise InputError(f"{path}: `skip_rows` counts rows below the header. If there is one, set `header: true`.")
    # In a table of several columns even a blank row has delimiters, so an empty line is no row there.
    rows, advice = (row for row in rows if width == 1 or len(row[1]) > 1 or has_content(row[1])), ""
    if header:
        rows, advice = _below_header(rows, (first_line, names), request, options, path), advice_on_first_row(options)
    for line, cells in rows:
        if not has_content(cells):
            if not options.keep_blank_rows:
                continue
            cells = [""] * width
        if len(cells) != width:
            expected = "1 column" if width == 1 else f"{width} columns"
            remedy = "Mend the row, or check `delimiter` and `quoting`."
            raise fault(path, line, f"expected {expected} as on line {first_line}, found {len(cells)}. {remedy}")
        picked = [column.default if at is None else cells[at] for at, column in sources]
        yield Row(line, picked, names if header else (), (), advice, cells)
        advice = ""


def advice_on_first_row(options: ReadOptions) -> str:
    return f" If this row is part of the header, set `skip_rows: {options.skip_rows + 1}`."


def _below_header(
    rows: Iterator[Cells], header: Cells, request: Request, options: ReadOptions, path: Path
) -> Iterator[Cells]:
    """The rows below `header`, without the first `skip_rows`. Files that were joined with `cat` repeat them all."""
    header_line, names = header
    head, rows = peek((row for row in rows if row[0] > header_line), SURVEY_ROWS)
    to_skip = left = rows_to_skip(head, request, options, path)
    for line, cells in rows:
        if len(names) > 1 and cells == names:
            left = to_skip
        elif left:
            left -= 1
        else:
            yield line, cells


def rows_to_skip(head: Sequence[Cells], request: Request, options: ReadOptions, path: Path) -> int:
    """How many of the rows below a header are no data. Where no label is read, a survey's own need no key."""
    marked = (number for number, (_, cells) in enumerate(head, 1) if any(map(_SURVEY_HEADER.match, map(str, cells))))
    if (count := max(marked, default=0)) > options.skip_rows and request.annotation:
        raise fault(path, head[count - 1][0], f"this row is part of a survey's header. Set `skip_rows: {count}`.")
    return max(count, options.skip_rows)


def _has_header(head: list[Cells], request: Request, path: Path) -> bool:
    """Columns that are chosen by name need a header, and those chosen by number usually have none."""
    (line, cells), columns = head[0], request.columns
    if not request.is_numbered or any(_is_named_in_first_row(column, head, request) for column in request.optional):
        return True
    if len(columns) == 1:
        return request.is_lone_input and list(cells) == [columns[0].key]
    if all(column.name in matching(replace(column, name=None), cells) for column in columns):
        raise fault(path, line, "this looks like a header. Set `header` to true, or to false.")
    return False


def _is_named_in_first_row(optional: Column, head: list[Cells], request: Request) -> bool:
    """Whether the first row names an `optional` column, beside the numbered ones. The ids of a `group` must repeat."""
    at = None if optional.is_numbered else optional_position(optional, head[0][1])
    if at is None or any(column.name == at for column in request.columns):
        return False
    below = [cells[at] for _, cells in head[1:] if at < len(cells)]
    return optional.key != "group" or len(set(below)) < len(below)


def _positions(request: Request, names: Sequence[Any], header: bool, path: Path, line: int) -> list[int | None]:
    if len(names) == 1 and request.is_lone_input and (request.is_numbered or not header):
        return [0, *(None for _ in request.optional)]
    if not header and not request.is_numbered:
        raise InputError(f"{path}: with `header: false`, give each column by its number from 0.")
    return positions(request, names if header else [None] * len(names), f"{path}, line {line}")


def _header_row(head: list[Cells], columns: Sequence[Column]) -> int:
    """The first row that has the most of the names. Failing that, the first that is wider than a title."""
    found = [names_found(columns, cells) for _, cells in head]
    if max(found):
        return found.index(max(found))
    for index, (_, cells) in enumerate(head):
        if sum(cell not in (None, "") for cell in cells) > 1:
            return index
    return 0
