"""Judgements that name their queries and passages by id, as in BEIR, TREC and MS MARCO."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial

from lockstep.errors import InputError
from lockstep.readers.columns import column_names, matching, names_an_id
from lockstep.readers.passages import TEXT_KEYS
from lockstep.readers.rows import Field, Row, Shape
from lockstep.readers.sources import Source

Reader = Callable[[Source, Sequence[Field]], Iterator[Row]]
LISTS = (Shape.TEXTS, Shape.CANDIDATES)


def with_texts(read: Reader, source: Source, fields: Sequence[Field]) -> Iterator[Row]:
    """The rows of `source` with texts in place of ids. Only the texts that they name are held in memory."""
    passages = [at for at, field in enumerate(fields) if field.shape in LISTS]
    query_ids: set[str] = set()
    passage_ids: set[str] = set()
    for row in read(source, fields):
        query_ids.add(row.values[0].strip())
        passage_ids.update(key.strip() for at in passages for key in row.values[at] or ())
    query, passage = _Texts(read, source.queries, query_ids), _Texts(read, source.corpus, passage_ids)
    for row in read(source, fields):
        values = [query.of(row.values[0], row), *row.values[1:]]
        for at in passages:
            values[at] = values[at] and [passage.of(key, row) for key in values[at]]
        yield row._replace(values=tuple(values))


def with_corpus(read: Reader, rows: Iterable[Row], corpus: Source) -> Iterator[Row]:
    """`rows`, with the passages of `corpus` that none of them has, dealt out evenly as their `unjudged`."""
    held = list(rows)
    judged = {text for row in held for value in row.values if isinstance(value, list) for text in value}
    texts = dict.fromkeys(row.values[1] for row in _entries(read, corpus))
    rest = [text for text in texts if text not in judged and text.strip()]
    return (row._replace(unjudged=tuple(rest[number :: len(held)])) for number, row in enumerate(held))


class _Texts:
    """The texts of the `wanted` ids in `source`. With no source, the rows hold the texts themselves."""

    def __init__(self, read: Reader, source: Source | None, wanted: Collection[str]) -> None:
        self.source = source
        self.by_id: dict[str, str] = {}
        for row in _entries(read, source) if source else ():
            key, text = row.values
            if key in wanted and self.by_id.setdefault(key, text) != text:
                raise InputError(f"{row.where}: the id {key!r:.60} already has another text.")

    def of(self, key: str, row: Row) -> str:
        if self.source is None:
            return key
        if key.strip() not in self.by_id:
            raise InputError(f"{row.where}: the id {key!r:.60} is not in {self.source}.")
        return self.by_id[key.strip()]


def _entries(read: Reader, source: Source) -> Iterator[Row]:
    """Each row's id and text. A table with none of the usual names has no header: an id, and then a text."""
    names = column_names(partial(read, source))
    ids = [name for name in names if names_an_id(name)]
    texts = [key for key in TEXT_KEYS if matching(Field("text", Shape.TEXT, key), names)]
    if ids and texts:
        key = next((name for name in ids if name in ("_id", "id")), ids[0])
        return read(source, [Field("id", Shape.GROUP, key), Field("text", Shape.TEXT, texts[0], titled=True)])
    if ids or texts or len(names) > 2:
        found = ", ".join(f"{name!r:.30}" for name in names)
        raise InputError(f"{source} needs a column `id` and a column `text`, or only two unnamed ones. It has {found}.")
    return read(source, [Field("id", Shape.GROUP, 0), Field("text", Shape.TEXT, 1)])
