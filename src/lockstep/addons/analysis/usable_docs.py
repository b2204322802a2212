"""The documents of one task's set that another task, such as that of an earlier model, can read."""

from collections.abc import Container
from dataclasses import replace

import numpy as np

from lockstep.data.cache import Cache
from lockstep.data.doc_set import DocSet, Spellings
from lockstep.data.feeds import CachedFeed, TaskFeed
from lockstep.data.groups import bare
from lockstep.doc import Doc
from lockstep.row_mask import RowMask
from lockstep.seeds import seed_for
from lockstep.tasks.base import Task


def text_key(docs: DocSet, doc: Doc) -> int:
    """Equal for copies: documents whose inputs differ at most in case, spacing and punctuation.

    A group key, from `groups.text_keys_of`, is wider. It also joins the questions about one context.
    """
    inputs = docs.reader.inputs(doc)
    return seed_for(*(bare(" ".join(each) if isinstance(each, list) else str(each)) for each in inputs))


def usable_docs(
    feed: TaskFeed, other: Task | None, cache: Cache, known_texts: Container[int] = (), left_out: Container[int] = ()
) -> DocSet | None:
    """Those of the feed's documents that have no label but `other`'s, if that is given. None if there are none.

    It leaves out those whose `text_key` is in `known_texts`, and those whose number in the feed is in `left_out`.
    """
    docs, labels = cache.with_table(feed.docs), feed.task.labels
    assert docs.table is not None
    usable = np.zeros(len(docs.table), bool)
    for number, doc in enumerate(replace(docs, additions=None)):
        is_known = other is None or all(labels.name(name) in other.labels.ids for name in doc.label_names())
        usable[docs.rows[number]] = is_known and number not in left_out and text_key(docs, doc) not in known_texts
    # The other task would count the labels' numbers in another way.
    spellings = Spellings(tuple(labels), labels.by_number)
    return replace(docs, selected=RowMask.of(usable), spellings=spellings) if usable.any() else None


def feed_of(docs: DocSet | None, task: Task, cache: Cache) -> CachedFeed | None:
    """`docs` as `task` encodes them."""
    return CachedFeed(task, docs, cache.survey(docs, type(task)), cache.tokens(docs, task)) if docs else None
