"""brat's standoff format: each `.txt` file is a text, and the `.ann` file beside it has its entities and links."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.errors import InputError
from lockstep.readers.cells import MAX_ROW_CHARS, show
from lockstep.readers.columns import Request, Row, fault, pick_from_row
from lockstep.readers.lines import read_lines, read_start
from lockstep.readers.sources import ReadOptions, format_by_name
from lockstep.readers.unannotated import IF_UNANNOTATED

COLUMNS = ("text", "entities", "relations", "file", "folder")
IN_PARTS = "have an entity in several parts, which is read as one span from the first to the last"
EMPTY_FILE = f"have an empty .ann file, and are taken to have nothing. {IF_UNANNOTATED}"
MAX_EQUIVALENT = 100  # entities on one line, since each pair of them is a link

_ENTITY = re.compile(r"(T\S*)\s+(\S+) +(\d{1,9} +\d{1,9}(?:; *\d{1,9} +\d{1,9})*)(?:\s(.*))?", re.DOTALL)
_RELATION = re.compile(r"R\S*\s+(\S+) +[^\s:]+:(\S+) +[^\s:]+:(\S+)(?:\t.*)?")
_EVENT = re.compile(r"(E\S*)\s+[^\s:]+:(\S+)((?: +[^\s:]+:\S+)*)(?:\t.*)?")
_EQUIVALENCE = re.compile(rf"\*\s+(\S+)((?: +\S+){{2,{MAX_EQUIVALENT}}})(?:\t.*)?")
_UNREAD = re.compile(r"(?:[AMN]\S*\t|[AMN]\d+ |#).*")  # attributes, normalisations and notes


class _Entity(NamedTuple):
    id: str
    label: str
    edges: list[int]  # the start and the end of each part
    quoted: str  # the parts' text, with a space between them


@dataclass
class _Annotations:
    entities: list[_Entity] = field(default_factory=list)
    links: list[tuple[str, str, str]] = field(default_factory=list)  # the ids of the head and the tail, and the type
    triggers: dict[str, str] = field(default_factory=dict)  # the entity that stands for each event


def paired_files(files: list[Path]) -> list[Path]:
    """The texts among `files`, each with its `.ann` file, so that an edit to either one is noticed."""
    texts = dict.fromkeys(_beside(file, ".txt") for file in files if file.suffix.lower() in (".txt", ".ann"))
    for text in texts:
        if not text.is_file():
            raise InputError(f"{_beside(text, '.ann')} has no text beside it: {text.name} is missing.")
    for file in files:
        if not texts or format_by_name(file) not in (None, "brat"):  # brat's own settings lie there too
            raise InputError(f"{file} is not in brat's format, which has .txt and .ann files. A set has one format.")
    return [file for text in texts for file in (text, _beside(text, ".ann")) if file.is_file()]


def _beside(file: Path, suffix: str) -> Path:
    lower, upper = file.with_suffix(suffix), file.with_suffix(suffix.upper())
    return upper if upper.exists() and not lower.exists() else lower


def read_brat(path: Path, request: Request, options: ReadOptions) -> Iterator[Row]:
    """A row for a `.txt` file. It is unlabelled if there is no `.ann` file."""
    if path.suffix.lower() == ".ann":
        return
    if request.annotation not in (None, "tags", "links"):
        raise InputError(f"{path} is in brat's format, which has entities and links. Set `kind: spans` or `relations`.")
    text, beside = read_start(path, options.encoding, MAX_ROW_CHARS + 1), _beside(path, ".ann")
    entities = links = None
    remarks: tuple[str, ...] = ()
    if request.annotation and beside.is_file():
        found = _annotations(beside, options.encoding)
        located = _in_characters(found.entities, text)
        entities = [_as_span(entity, text) for entity in located]
        ends = found.triggers
        links = [{"from_id": ends.get(a, a), "to_id": ends.get(b, b), "type": name} for a, b, name in found.links]
        if any(text[end:start].strip() for each in located for end, start in _pairs(each.edges[1:-1])):
            remarks = (IN_PARTS,)
        elif not entities:
            remarks = (EMPTY_FILE,)
    if text.strip() or entities or options.keep_blank_rows:
        cells = [text, entities, links, path.stem, path.parent.name]
        yield Row(1, pick_from_row(cells, request, COLUMNS, str(path)), COLUMNS, remarks, whole=cells)


def _annotations(path: Path, encoding: str | None) -> _Annotations:
    found = _Annotations()
    for number, line in enumerate(map(str.strip, read_lines(path, encoding)), 1):
        if match := _ENTITY.fullmatch(line):
            edges = list(map(int, re.findall(r"\d+", match[3])))
            found.entities.append(_Entity(match[1], match[2], edges, match[4] or ""))
        elif match := _RELATION.fullmatch(line):
            found.links.append((match[2], match[3], match[1]))
        elif match := _EVENT.fullmatch(line):
            found.triggers[match[1]] = match[2]
            for role, _, argument in (each.partition(":") for each in match[3].split()):
                found.links.append((match[1], argument, role.rstrip("0123456789") or role))  # a second Theme is Theme2
        elif match := _EQUIVALENCE.fullmatch(line):
            found.links += [(head, tail, match[1]) for head, tail in permutations(match[2].split(), 2)]
        elif line and not _UNREAD.fullmatch(line):
            raise fault(path, number, f"expected an annotation such as 'T1\\tPER 0 4\\tLena', but found {show(line)}.")
    return found


def _pairs(edges: list[int]) -> Iterator[tuple[int, int]]:
    return zip(edges[::2], edges[1::2], strict=True)


def _fits(entity: _Entity, text: str) -> bool:
    return " ".join(text[start:end] for start, end in _pairs(entity.edges)).split() == entity.quoted.split()


def _in_characters(entities: list[_Entity], text: str) -> list[_Entity]:
    """`text` has neither carriage returns nor a byte order mark, which the offsets may count. The quotes tell."""
    returns = [match.start() + before for before, match in enumerate(re.finditer("\n", text))]
    readings = [
        [
            each._replace(edges=[max(0, at - mark - bisect_left(counted, at - mark)) for at in each.edges])
            for each in entities
        ]
        for mark in (0, 1)
        for counted in ([], returns)
    ]
    return max(readings, key=lambda reading: sum(_fits(entity, text) for entity in reading))


def _as_span(entity: _Entity, text: str) -> dict[str, Any]:
    """An entity whose quote does not fit keeps it, so that the reader of spans mends or refuses it."""
    start, end = min(entity.edges), max(entity.edges)
    quoted = text[start:end] if _fits(entity, text) else entity.quoted
    return {"id": entity.id, "start": start, "end": end, "label": entity.label, "text": quoted}
