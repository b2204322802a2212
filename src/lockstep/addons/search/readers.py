"""Readers for a query with candidates. Each fills `Doc.texts` with the query, and `Doc.candidates` with the rest."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lockstep.addons.search import query_checks
from lockstep.addons.search.cells import as_grades, as_plain, as_texts, names_an_id, titled
from lockstep.addons.search.lookups import TITLE, with_texts
from lockstep.addons.search.query_rows import QUERY_ID, joined_queries
from lockstep.addons.search.settings import LookupKeys
from lockstep.doc import Candidate, Doc
from lockstep.errors import InputError
from lockstep.readers.base import DocReader, Misfit, Record, read_cell
from lockstep.readers.cells import as_label, as_text, is_empty_text
from lockstep.readers.columns import Column
from lockstep.readers.labels import LabelReader
from lockstep.readers.sources import ReadOptions, Source, locate

NOTHING_TO_RANK = "nothing to rank: one candidate, no relevant one, or only equally relevant ones"


def _passages(cell: Any) -> list[str]:
    return read_cell("text", lambda cell: as_texts(as_plain(cell)), cell)


def _passage(cell: Any) -> str:
    return read_cell("text", lambda cell: as_text(as_plain(cell)), cell)


def _holds_ids(reader: DocReader, name: str | int | None) -> bool:
    """Whether training looks up the texts of a column. Prediction then takes texts, from a column of another name."""
    keys = LookupKeys.of(reader.spec)
    return bool(keys.queries or keys.corpus) and (isinstance(name, int) or names_an_id(name))


class PassageReader(DocReader):
    """One query or passage to embed, from the first of the task's `text` columns."""

    def input_columns(self) -> list[Column]:
        name = self.spec.text_columns[0]
        return [Column("text", "text" if _holds_ids(self, name) else name, is_input=True)]

    def side_columns(self) -> tuple[list[Column], list[Column]]:
        return [], [TITLE] if _holds_ids(self, self.spec.text_columns[0]) else []

    def new_doc(self, record: Record) -> Doc:
        text = _passage(record.inputs[0])
        return Doc((titled(record.others[TITLE.key], text) if record.others else text,))


@dataclass(eq=False)
class QueryReader(DocReader):
    """What the readers of search data share."""

    embeds: bool = False  # whether each text is to be encoded alone; a prediction then reads one text

    max_texts = None

    @property
    def key(self) -> str:
        return f"{super().key} {self.embeds}"

    @property
    def skipped_when(self) -> str:  # type: ignore[override]
        return "no positive, or no label" if self.embeds else f"no label, or {NOTHING_TO_RANK}. A query counts as a row"

    def locate(self, location: Any, root: Path) -> Source:
        """A prediction's input holds texts, and not ids."""
        keys = LookupKeys.of(self.spec)
        if not (self.labelled and (keys.queries or keys.corpus)):
            return super().locate(location, root)
        options = ReadOptions(encoding=self.spec.encoding)  # files of texts are seldom in the format of the judgements
        lookups = tuple(locate(each, root, options) if each else None for each in (keys.queries, keys.corpus))
        return replace(super().locate(location, root), lookups=lookups)

    def read_source(self, source: Source) -> Iterator[Doc]:
        docs = self.joined(super().read_source(source))
        docs = with_texts(docs, source) if source.lookups else docs
        return self._with_something_to_rank(docs, source) if self.labelled and not self.embeds else docs

    def _with_something_to_rank(self, docs: Iterator[Doc], source: Source) -> Iterator[Doc]:
        """A query loses its label if every order of its candidates is equally good. A grade below 0 counts as 0."""
        judged = kept = 0
        for doc in docs:
            if doc.meta.labelled:
                doc.candidates = [Candidate(text, max(grade or 0.0, 0.0)) for text, grade in doc.candidates or ()]
                doc.meta.labelled = len({candidate.grade for candidate in doc.candidates}) > 1
                judged, kept = judged + 1, kept + doc.meta.labelled
            yield doc
        if judged and not kept:
            raise InputError(f"all {judged:,} queries of {source} have {NOTHING_TO_RANK}. {self.remedy}")

    @property
    def remedy(self) -> str:
        """For a file whose queries have nothing to rank."""
        check = "`group` and `label`" if self.annotation == "grades" else "the negatives' columns in `text`"
        return f"Check {check}. For pairs that all match, set `kind: embedding`."

    def joined(self, docs: Iterator[Doc]) -> Iterator[Doc]:
        """A document per query, from one per row."""
        return docs

    def for_prediction(self) -> DocReader:
        return (PassageReader if self.embeds else GradeReader)(self.spec, labelled=False, kept=self.kept)

    def is_empty(self, doc: Doc) -> bool:
        has_no_candidate = not self.embeds and is_empty_text([each.text for each in doc.candidates or ()])
        return has_no_candidate or is_empty_text(doc.texts)

    def check(self, source: Source, task: str) -> list[str]:
        return query_checks.check_columns(self.spec, source, task, self.embeds, isinstance(self, GradeReader))


class TripletReader(QueryReader):
    """`text` is [query, positives, negatives, …]. A positive gets the grade 1, and a negative 0."""

    takes = ("skip_labels", "queries", "corpus")

    def input_columns(self) -> list[Column]:
        query, *others = self.spec.text_columns
        if self.embeds and not others:
            raise InputError("text: embedding reads [query, positive], and any further columns as hard negatives.")
        if not self.embeds and (self.spec.label is not None or len(others) < 2):
            raise InputError("options.triplets needs `text: [query, positives, negatives]`, and no `label`.")
        return [Column("text", query, is_input=True), *(Column("text", name) for name in others)]

    def label_columns(self) -> list[Column]:
        return []

    def new_doc(self, record: Record) -> Doc:
        query, positives, *negatives = record.inputs
        graded = [(positives, 1.0), *((cell, 0.0) for cell in negatives)]
        candidates = [Candidate(text, grade) for cell, grade in graded for text in _passages(cell) if text.strip()]
        return Doc((_passage(query),), candidates=candidates)

    def annotate(self, doc: Doc, cell: Any, record: Record) -> bool:
        return any(candidate.grade for candidate in doc.candidates or ())

    def inputs(self, doc: Doc) -> tuple[Any, ...]:
        if self.embeds:
            return doc.texts
        sides = ([each.text for each in doc.candidates or () if each.grade == grade] or None for grade in (0, 1))
        return (*doc.texts, *sides)


class GradeReader(QueryReader):
    """`text` is [query, candidate], and `label` has the grade. A cell may list several candidates or grades.

    To be embedded, a pair keeps its grade as written. To be ranked, a query needs candidates of different grades.
    """

    annotation = "grades"
    takes = ("skip_labels", "queries", "corpus", "group")

    def input_columns(self) -> list[Column]:
        query, *others = self.spec.text_columns
        if self.embeds and len(others) > 1:
            raise InputError("label: it judges pairs, so `text` must be [query, passage], with no further column.")
        if not others:
            raise InputError("text: ranking reads [query, candidate], or [question, a, b, …] for multiple choice.")
        if not self.labelled and (_holds_ids(self, query) or _holds_ids(self, others[0])):
            query, others = "query", ["text"]
        # To predict, a task that was trained on triplets takes its candidates from all their columns.
        return [Column("text", name, is_input=at < 2) for at, name in enumerate([query, *others])]

    def _grade_column(self) -> Column:
        usual = query_checks.SCORE_NAMES if self.embeds else ("label", "labels", "relevance")
        (name,) = self.spec.label if isinstance(self.spec.label, list) else [self.spec.label]
        return Column("label", name, usual, is_number=True, default="1" if self._lists_only_positives else None)

    @property
    def _lists_only_positives(self) -> bool:
        """Judgements by id may have no column of grades."""
        return self.embeds and self.spec.label is None

    def label_columns(self) -> list[Column]:
        return [] if self._lists_only_positives else [self._grade_column()]

    def side_columns(self) -> tuple[list[Column], list[Column]]:
        """A file to predict on need not have the `group` column."""
        group = [] if self.spec.group is None else [Column("group", self.spec.group)]
        if not self.labelled:
            return [], group
        return group, [self._grade_column()] if self._lists_only_positives else []

    def prepared(self, records: Iterator[Record], file: str) -> Iterator[Record]:
        return (replace(record, label=record.others.get("label", record.label)) for record in records)

    def new_doc(self, record: Record) -> Doc:
        query, first, *further = record.inputs
        if not (texts := _passages(first)):  # a blank text stays, so that each candidate has its grade
            raise ValueError("in `text`, the query has no candidates.")
        texts += [text for cell in further for text in _passages(cell) if text.strip()]
        doc = Doc((_passage(query),), candidates=list(map(Candidate, texts)))
        if "group" in record.others:
            doc.extras[QUERY_ID] = read_cell("group", as_label, record.others["group"])
        return doc

    def annotate(self, doc: Doc, cell: Any, record: Record) -> bool:
        if (grades := read_cell("label", as_grades, cell)) is None:
            return False
        texts = [candidate.text for candidate in doc.candidates or ()]
        if len(grades) == 1 and self._lists_only_positives:
            grades *= len(texts)
        if len(grades) != len(texts):
            raise ValueError(f"{len(texts)} candidates, but {len(grades)} labels. Each candidate needs its relevance.")
        doc.candidates = list(map(Candidate, texts, grades))
        return True

    def joined(self, docs: Iterator[Doc]) -> Iterator[Doc]:
        if len(self.input_columns()) > 2:
            return docs
        return joined_queries(docs, self.labelled, self.labelled and self.spec.streaming, self.embeds)

    def inputs(self, doc: Doc) -> tuple[Any, ...]:
        return doc.texts if self.embeds else (*doc.texts, [candidate.text for candidate in doc.candidates or ()])

    def from_parts(self, parts: list[Any], given: Any) -> Doc:
        """The candidates follow the query, either in one list or one by one."""
        texts = parts[1] if len(parts) == 2 and isinstance(parts[1], list | tuple) else parts[1:]
        texts = [as_plain(each) if isinstance(each, dict) else each for each in texts]
        if not (texts and all(isinstance(part, str) for part in (parts[0], *texts))):
            raise Misfit("a query and its candidates")
        return Doc((as_text(parts[0]),), candidates=[Candidate(as_text(text)) for text in texts])


class ChoiceReader(LabelReader):
    """`text` is [question, a, b, …], and `Doc.labels` names the right choice."""

    max_texts = None

    def new_doc(self, record: Record) -> Doc:
        return self.from_parts(list(map(_passage, record.inputs)), None)

    def from_parts(self, parts: list[Any], given: Any) -> Doc:
        question, *choices = super().from_parts(parts, given).texts
        return Doc((question,), candidates=list(map(Candidate, choices)))

    def inputs(self, doc: Doc) -> tuple[Any, ...]:
        return (*doc.texts, *(candidate.text for candidate in doc.candidates or ()))

    def is_empty(self, doc: Doc) -> bool:
        """The question may be missing, as when the likeliest sentence is to be picked."""
        return is_empty_text(self.inputs(doc)[1:])
