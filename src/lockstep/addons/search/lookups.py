"""Judgements that name their queries and passages by id, as in BEIR, TREC and MS MARCO."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from lockstep.addons.search.cells import TEXT_KEYS, names_an_id, titled
from lockstep.doc import Candidate, Doc
from lockstep.errors import InputError
from lockstep.files import Spool
from lockstep.readers.base import read_cell
from lockstep.readers.cells import as_label, as_text
from lockstep.readers.columns import Column, Request, fault, matching
from lockstep.readers.formats import read_files
from lockstep.readers.sources import Source

TITLE = Column("title", default="")


def with_texts(docs: Iterable[Doc], source: Source) -> Iterator[Doc]:
    """The documents of `source`, with texts in place of ids. Only the texts that they name are held in memory."""
    query_ids: set[str] = set()
    passage_ids: set[str] = set()
    with Spool[Doc]() as spool:
        for doc in spool.recording(docs):
            query_ids.add(doc.texts[0].strip())
            passage_ids.update(candidate.text.strip() for candidate in doc.candidates or ())
        queries, corpus = source.lookups
        query, passage = _Texts(queries, query_ids), _Texts(corpus, passage_ids)
        for doc in spool:
            doc.texts = (query.of(doc.texts[0], doc),)
            doc.candidates = [Candidate(passage.of(key, doc), grade) for key, grade in doc.candidates or ()]
            yield doc


def with_corpus(docs: Iterable[Doc], corpus: Source) -> Iterator[Doc]:
    """`docs`, with the passages of `corpus` that none of them has, dealt out evenly as candidates of grade 0."""
    held = list(docs)
    judged = {candidate.text for doc in held for candidate in doc.candidates or ()}
    texts = dict.fromkeys(text for _, text, _ in _entries(corpus))
    rest = [Candidate(text, 0.0) for text in texts if text not in judged and text.strip()]
    return (replace(doc, candidates=[*(doc.candidates or ()), *rest[at :: len(held)]]) for at, doc in enumerate(held))


class _Texts:
    """The texts of the `wanted` ids in `source`. With no source, the rows hold the texts themselves."""

    def __init__(self, source: Source | None, wanted: Collection[str]) -> None:
        self.source = source
        self.by_id: dict[str | None, str] = {}
        for key, text, where in _entries(source) if source else ():
            if key in wanted and self.by_id.setdefault(key, text) != text:
                raise fault(*where, f"the id {key!r:.60} already has another text.")

    def of(self, key: str, doc: Doc) -> str:
        if self.source is None:
            return key
        if key.strip() not in self.by_id:
            raise InputError(f"{doc.meta.where}: the id {key!r:.60} is not in {self.source}.")
        return self.by_id[key.strip()]


def _entries(source: Source) -> Iterator[tuple[str | None, str, tuple[str, int]]]:
    """Each row's id, its text after any title, and its file and line."""
    is_empty = True
    for file, rows in read_files(source, _request(source)):
        for line, (key, text, *title), *_ in rows:
            try:
                key, text = read_cell("id", as_label, key), read_cell("text", as_text, text)
                yield key, titled(title[0], text) if title else text, (file, line)
            except ValueError as error:
                raise fault(file, line, error) from None
            is_empty = False
    if is_empty:
        raise InputError(f"{source} has no rows: it is empty, or holds only a header.")


def _request(source: Source) -> Request:
    """A table with none of the usual names has no header: an id, and then a text."""
    names = column_names(source)
    ids = [name for name in names if names_an_id(name)]
    texts = [key for key in TEXT_KEYS if matching(Column("text", key), names)]
    if ids and texts:
        key = next((name for name in ids if name in ("_id", "id")), ids[0])
        return Request((Column("id", key), Column("text", texts[0], is_input=True)), (TITLE,))
    if ids or texts or len(names) > 2:
        found = ", ".join(f"{name!r:.30}" for name in names)
        raise InputError(f"{source} needs a column `id` and a column `text`, or only two unnamed ones. It has {found}.")
    return Request((Column("id", 0), Column("text", 1, is_input=True)))


def column_names(source: Source) -> list[str]:
    """The names in a table's header or first record."""
    with suppress(InputError):  # it has no names, or a fault that a real reading reports
        for _, rows in read_files(source, Request((), optional=(Column("text", 0),))):
            for row in rows:
                return [str(name) for name in row.names if name not in (None, "")]
    return []
