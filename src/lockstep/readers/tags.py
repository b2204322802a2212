"""Sentences that come cut into words, with a tag for each word."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, pairwise
from typing import Any, ClassVar

from lockstep import registry
from lockstep.doc import Doc, Offsets
from lockstep.errors import InputError
from lockstep.readers.base import DocReader, Misfit, Record, read_cell
from lockstep.readers.cells import MAX_ROW_CHARS, TOO_LONG, as_list, as_text, is_scalar, parsed, shared_cell, show
from lockstep.readers.columns import ALL_COLUMNS, GROUP_NAMES, Column, fault, has_content, matching, peek
from lockstep.readers.tag_roles import role_and_type


@registry.extensible
class TagReader(DocReader):
    """Fills `Doc.words` and `Doc.tags`. A text with tags is cut at white space, and one without is left uncut."""

    annotation = "tags"
    label_names = ("tags", "ner_tags", "labels", "label", "ner_tag", "tag", "entities", "ents", "spans")
    reads_words = True
    takes: ClassVar[tuple[str, ...]] = ("skip_labels", "group")

    def input_columns(self) -> list[Column]:
        if len(self.spec.text_columns) > 1:
            raise InputError(f"text: {self.spec.text} names two columns, and tagging reads one.")
        # A file often has both `text` and `tokens`, and its tags go with the tokens.
        return [Column("text", self.spec.text_columns[0], ("tokens", "words", "text", "token", "word"), is_input=True)]

    def side_columns(self) -> tuple[list[Column], list[Column]]:
        """A file to predict on need not have the `group` column."""
        group = Column("group", self.spec.group, GROUP_NAMES)
        return ([group], []) if self.labelled and self.spec.group is not None else ([], [group])

    def prepared(self, records: Iterator[Record], file: str) -> Iterator[Record]:
        return _sentences(records, self.labelled and self.spec.group is not None, self.kept, file)

    def new_doc(self, record: Record) -> Doc:
        return read_cell("text", _as_sentence, record.inputs[0])

    def annotate(self, doc: Doc, cell: Any, record: Record) -> bool:
        tags = read_cell("label", lambda cell: as_tags(cell, self.spec.labels or ()), cell)
        if tags is None:
            return False
        doc.words, doc.tags = split_at_spaces(doc.text) if doc.words is None else doc.words, tags
        if len(tags) != len(doc.words):
            raise ValueError(f"{len(doc.words)} words, but {len(tags)} tags.")
        return True

    def leave_out(self, doc: Doc, names: Container[str]) -> None:
        """A name stands for a type of entity, whose words are then outside."""
        super().leave_out(doc, names)
        if doc.tags:
            types = (role_and_type(tag)[1] for tag in doc.tags)
            doc.tags = [
                "O" if tag != name and name in names else tag for tag, name in zip(doc.tags, types, strict=True)
            ]

    def inputs(self, doc: Doc) -> tuple[Any, ...]:
        return (doc.text_at(split_at_spaces(doc.text) if doc.words is None else doc.words),)

    def from_parts(self, parts: list[Any], given: Any) -> Doc:
        if not all(isinstance(part, str) for part in parts):
            raise Misfit("one text or a list of words")
        return Doc((given,)) if isinstance(given, str) else Doc.from_words(parts)

    def from_mapping(self, given: Mapping[Any, Any], where: str) -> Doc:
        doc, group = super().from_mapping(given, where), self.spec.group
        is_one_word = doc.words is None and len(doc.text.split()) < 2
        if is_one_word and group is not None and matching(Column("group", group), list(given)):
            raise ValueError(
                f"{where}, whole sentences are needed, and this row is one word of one. "
                f"Give frame.groupby({group!r}, sort=False)[{self.spec.text_columns[0] or 'word'!r}].agg(list)."
            )
        return doc


def split_at_spaces(text: str) -> list[Offsets]:
    """Where the words of `text.split()` are."""
    return [match.span() for match in re.finditer(r"\S+", text)]


def _as_sentence(cell: Any) -> Doc:
    """A list of words, or else raw text."""
    printed = not isinstance(cell, str) or cell.lstrip().startswith(("['", '["', "[]"))  # "( 1 )" is a sentence
    items = as_list(cell) if printed else None
    if items is None:
        return Doc((as_text(cell),))
    words = [as_text(item) for item in items]
    if sum(map(len, words)) > MAX_ROW_CHARS:
        raise ValueError(f"the text is {TOO_LONG}.")
    return Doc.from_words(words)


def as_tags(cell: Any, names: Sequence[str] = ()) -> list[str] | None:
    """A list of tags, in which a number stands for one of the `names`."""
    cell = parsed(cell)
    if isinstance(cell, dict) or not (is_scalar(cell) or all(map(is_scalar, cell))):
        raise ValueError(f"expected a tag for each word, but found {show(cell)}.{registry.note_on_missing()}")
    items = as_list(cell)
    tags = as_text(cell).split() if items is None else [as_text(item).strip() for item in items]
    if any(tags) and not all(tags):
        raise ValueError(f"word {tags.index('') + 1} has no tag.")
    if names and any(map(str.isdecimal, tags)) and not any(map(str.isdecimal, names)):
        numbered = {str(number): name for number, name in enumerate(names)}
        tags = [numbered.get(tag, tag) for tag in tags]
    return tags if any(tags) else None


# Tables in which adjacent rows, of one word each, make a sentence


def _sentences(records: Iterator[Record], is_grouped: bool, kept: Sequence[Column], file: str) -> Iterator[Record]:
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
            cells = [_kept_cell([word.kept[at] for word in words], each) for at, each in enumerate(kept)]
            weight = shared_cell([word.others.get("weight") for word in words], "weight", "sentence")
        except ValueError as error:
            raise fault(file, words[0].line, error) from None
        text, tags = _stripped(word.inputs[0] for word in words), _stripped(word.label for word in words)
        yield Record(words[0].line, [text], tags, cells, {"weight": weight})


def _kept_cell(cells: list[Any], column: Column) -> Any:
    """A sentence's cell, from those of its words. Of whole rows, each column becomes a list."""
    if column.name == ALL_COLUMNS:
        return {name: [row.get(name) for row in cells] for name in cells[0]}
    return shared_cell(cells, column.key, "sentence")


def _stripped(cells: Iterable[Any]) -> list[Any]:
    return [cell.strip(" ") if isinstance(cell, str) else cell for cell in cells]
