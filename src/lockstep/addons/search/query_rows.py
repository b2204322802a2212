"""Tables with a row for each candidate of a query. A query's rows make one document, wherever they stand."""

import math
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from lockstep.doc import Doc
from lockstep.files import Spool
from lockstep.readers.cells import MAX_ROW_CHARS, TOO_LONG, is_empty_text, shared_cell
from lockstep.readers.columns import fault

Run = tuple[Hashable, list[Doc]]  # adjacent rows of one query, with what tells that query from all others
QUERY_ID = "query_id"  # in a row's `extras`, if the task has a `group`
REMEMBERED_QUERIES = 1_000_000  # of a stream, to notice that one comes back


def joined_queries(rows: Iterable[Doc], labelled: bool, is_stream: bool, embeds: bool) -> Iterator[Doc]:
    """A document per query, in the order of their first rows. A stream joins only adjacent rows."""
    runs = _runs(_keyed(rows, labelled, is_stream, embeds))
    if not is_stream:
        members = _gathered(runs)
    elif embeds:  # pairs can be learnt from apart
        members = (docs for _, docs in runs)
    else:
        members = _each_once(runs)
    for docs in members:
        try:
            yield _joined(docs)
        except ValueError as error:
            raise fault(docs[0].meta.file, docs[0].meta.line, error) from None


def _keyed(rows: Iterable[Doc], labelled: bool, is_stream: bool, embeds: bool) -> Iterator[tuple[Hashable, Doc]]:
    """Each row with its query's id, or else its text. A row that joins no other has its own number."""
    key = file = None
    for number, doc in enumerate(rows):
        if doc.meta.file != file:
            key, file = None, doc.meta.file
        if QUERY_ID in doc.extras:
            key = doc.extras.pop(QUERY_ID) or key  # some tables give the id only beside a query's first row
            if key is None and labelled:
                raise fault(doc.meta.file, doc.meta.line, "the first row has no value for `group`.")
        query, candidates = doc.texts[0], [candidate.text for candidate in doc.candidates or ()]
        copied = () if labelled else doc.meta.columns.values()  # `slices` and `split_by` must not change the rows
        is_blank = not doc.meta.labelled and is_empty_text([query, *candidates, *copied])
        # Many rows may ask "Which is right?", each with a whole list of its own.
        is_whole = not key and not (is_stream and embeds) and (len(candidates) > 1 or not query.strip())
        is_skipped_pair = embeds and not doc.meta.labelled  # the rest of its query can be learnt from
        yield number if is_blank or is_whole or is_skipped_pair else key or query, doc


def _runs(keyed: Iterable[tuple[Hashable, Doc]]) -> Iterator[Run]:
    for (file, key), members in groupby(keyed, lambda pair: (pair[1].meta.file, pair[0])):
        docs, size = [], 0
        for _, doc in members:
            docs.append(doc)
            size += sum(len(candidate.text) for candidate in doc.candidates or ()) + 1
            if size > MAX_ROW_CHARS:
                raise fault(file, docs[0].meta.line, f"the query is {TOO_LONG}. Does `group` name the right column?")
        # Several files may each number their queries from 0, so the text counts too.
        yield (key, next((doc.texts[0] for doc in docs if doc.texts[0]), "")), docs


def _gathered(runs: Iterable[Run]) -> Iterator[list[Doc]]:
    """The runs wait on disk, so that rows are in memory only while an earlier query, or their own, has more to come."""
    with Spool[Run]() as spool:
        to_come = Counter(hash(key) for key, _ in spool.recording(runs))
        waiting: OrderedDict[Hashable, list[Doc]] = OrderedDict()
        for key, docs in spool:
            waiting.setdefault(key, []).extend(docs)
            to_come[hash(key)] -= 1
            while waiting and to_come[hash(next(iter(waiting)))] <= 0:
                yield waiting.popitem(last=False)[1]
        yield from waiting.values()


def _each_once(runs: Iterable[Run]) -> Iterator[list[Doc]]:
    seen: set[int] = set()
    for key, docs in runs:
        if hash(key) in seen:
            problem = f"the query {docs[0].texts[0]!r:.60} comes back, and a stream needs each query's rows together"
            raise fault(docs[0].meta.file, docs[0].meta.line, f"{problem}. Sort the file, or set `streaming: false`.")
        if len(seen) < REMEMBERED_QUERIES:
            seen.add(hash(key))
        yield docs


def _joined(docs: Sequence[Doc]) -> Doc:
    if len(docs) == 1:
        return docs[0]
    query = shared_cell([doc.texts[0] for doc in docs], "text", "query") or ""
    if len({doc.meta.labelled for doc in docs}) > 1:
        raise ValueError("some of this query's candidates have a relevance, and some have none.")
    weight = shared_cell([doc.meta.weight for doc in docs if not math.isnan(doc.meta.weight)], "weight", "query")
    columns = {name: _kept_cell([doc.meta.columns[name] for doc in docs]) for name in docs[0].meta.columns}
    meta = replace(docs[0].meta, weight=math.nan if weight is None else weight, columns=columns)
    return Doc((query,), candidates=[candidate for doc in docs for candidate in doc.candidates or ()], meta=meta)


def _kept_cell(cells: list[Any]) -> Any:
    """The value that a query's rows share, or else a list of their values, such as each candidate's id."""
    given = [cell for cell in cells if cell not in (None, "")]
    return cells if len(set(map(repr, given))) > 1 else next(iter(given), None)
