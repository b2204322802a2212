"""Readers for a tag per word, and for entities that are marked by their characters."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, ClassVar

from lockstep.addons.raw_text.marked_spans import located_spans, marked_span, offset_unit, span_items, tags_over
from lockstep.addons.raw_text.words import split_at_spaces, split_words
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.readers.base import ANNOTATOR, DocReader, Misfit, Record, by_annotator, read_cell
from lockstep.readers.cells import as_list, as_text, show
from lockstep.readers.columns import GROUP_NAMES, Column, matching
from lockstep.readers.limits import MAX_ROW_CHARS, MAX_SPANS, TOO_LONG
from lockstep.readers.lines import peek
from lockstep.readers.word_rows import sentences

OVERLAPPING = (
    "have spans that overlap. The longest is learnt, and the others count as missed. To learn all, set `kind: spans`"
)


class TagReader(DocReader):
    """Fills `Doc.words` and `Doc.tags`. From a file of character spans it also fills `Doc.spans`.

    Raw text that has no label is left uncut, so its `words` are None.
    """

    annotation = "tags"
    label_names = ("tags", "ner_tags", "labels", "label", "ner_tag", "tag", "entities", "ents", "spans")
    reads_words = True
    marks = "spans"
    takes: ClassVar[tuple[str, ...]] = ("skip_labels", "group")

    def input_columns(self) -> list[Column]:
        if len(self.spec.text_columns) > 1:
            raise InputError(f"text: {self.spec.text} names two columns, and tagging reads one.")
        # A file often has both `text` and `tokens`, and its tags go with the tokens.
        return [Column("text", self.spec.text_columns[0], ("tokens", "words", "text", "token", "word"), is_input=True)]

    def side_columns(self) -> tuple[list[Column], list[Column]]:
        """A file to predict on need not have the `group` column."""
        group = Column("group", self.spec.group, GROUP_NAMES)
        if not self.labelled:
            return [], [group]
        return ([], [group, ANNOTATOR]) if self.spec.group is None else ([group], [ANNOTATOR])

    def prepared(self, records: Iterator[Record], file: str) -> Iterator[Record]:
        records = by_annotator(records, fits=span_items)
        is_grouped = self.labelled and self.spec.group is not None
        head, records = peek(sentences(records, is_grouped, self.kept, file))
        self.unit = offset_unit((record.inputs[0], record.label) for record in head)
        # An empty list is a text with no entities in a file of spans, and an unlabelled row in a file of tags.
        self.has_tags = False
        with suppress(ValueError):
            cells = (record.label for record in head if not self.is_skipped(record.label))
            self.has_tags = any(cell and span_items(cell) is None for cell in cells)
        return records

    def new_doc(self, record: Record) -> Doc:
        return read_cell("text", _as_sentence, record.inputs[0])

    def annotate(self, doc: Doc, cell: Any, record: Record) -> bool:
        items = read_cell("label", span_items, cell)
        if items is None or (self.has_tags and not items):
            return self._add_tags(doc, read_cell("label", lambda cell: _as_tags(cell, self.spec.labels or ()), cell))
        if self._add_spans(doc, items):
            spans, words = doc.spans or [], doc.words or []
            doc.tags = tags_over(words, spans)
            if any(after.start < before.end for before, after in pairwise(spans)):
                doc.meta.remarks += (OVERLAPPING,)
        return doc.spans is not None

    def _add_tags(self, doc: Doc, tags: list[str] | None) -> bool:
        if tags is None:
            return False
        doc.words, doc.tags = split_at_spaces(doc.text) if doc.words is None else doc.words, tags
        if len(tags) != len(doc.words):
            raise ValueError(f"{len(doc.words)} words, but {len(tags)} tags.")
        return True

    def _add_spans(self, doc: Doc, items: Sequence[Any]) -> bool:
        if doc.words is not None:
            if items:
                raise ValueError("character spans need raw text, not a list of words. Set `text` to its column.")
            return False
        located, doc.meta.remarks = located_spans(doc.text, items, self.unit)
        doc.words, doc.spans = split_words(doc.text), sorted(set().union(*located))
        return True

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


class SpanReader(TagReader):
    """Fills `Doc.spans` with all entities, even if they overlap. It refuses a tag per word."""

    max_texts = 1
    takes = ("skip_labels",)

    def annotate(self, doc: Doc, cell: Any, record: Record) -> bool:
        items = read_cell("label", _only_spans, cell)
        return items is not None and self._add_spans(doc, items)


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


def _as_tags(cell: Any, names: Sequence[str] = ()) -> list[str] | None:
    """A list of tags, in which a number stands for one of the `names`."""
    items = as_list(cell)
    tags = as_text(cell).split() if items is None else [as_text(item).strip() for item in items]
    if any(tags) and not all(tags):
        raise ValueError(f"word {tags.index('') + 1} has no tag.")
    if names and any(map(str.isdecimal, tags)) and not any(map(str.isdecimal, names)):
        numbered = {str(number): name for number, name in enumerate(names)}
        tags = [numbered.get(tag, tag) for tag in tags]
    return tags if any(tags) else None


def _only_spans(cell: Any) -> Sequence[Any] | None:
    items = span_items(cell)
    if items is None and _as_tags(cell):
        raise ValueError(f"expected spans like [start, end, label], not {show(cell)}. For tags, set `kind: tagging`.")
    if (count := sum(len(marked_span(item).types) for item in items or ())) > MAX_SPANS:
        raise ValueError(f"there are {count:,} spans, and the limit is {MAX_SPANS:,}. Cut the text into rows.")
    return items
