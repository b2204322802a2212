"""CSV, TSV and their relatives."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from lockstep.readers.columns import Cells, Column, Request, Row, names_found, pick
from lockstep.readers.limits import HEAD_ROWS, MAX_ROW_CHARS, TOO_LONG
from lockstep.readers.lines import fault, read_lines
from lockstep.readers.options import ReadOptions, format_by_name

DELIMITERS = "\t;|,"  # a tie goes to the one that is rarest in prose and numbers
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
