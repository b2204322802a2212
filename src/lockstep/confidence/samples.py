"""Small samples of a set, in memory. They are the same on any layout."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from lockstep.data.cache import chunks
from lockstep.data.feeds import CachedFeed, InMemory, TaskFeed
from lockstep.seeds import generator_for
from lockstep.tasks.base import examples_of
from lockstep.tasks.batch import Example

MAX_SEARCHED = 50_000  # rows that are looked at, for the sake of a rare class
MAX_SEARCHED_IN_A_STREAM = 10_000  # its first rows, which have to be tokenised


def sample_by_class(feed: TaskFeed, per_class: int) -> TaskFeed:
    """Up to `per_class` random rows of each label of a task with one label per row. Rows of weight 0 are left out."""
    task, taken, examples = feed.task, Counter[int](), []
    for example in _shuffled(feed):
        meta = example.doc.meta
        if meta.labelled and meta.weight and taken[label := task.labels.id(example.doc.label_names()[0])] < per_class:
            taken[label] += 1
            examples.append(example)
            if len(examples) == per_class * len(task.labels):
                break
    return _feed_of(examples, feed)


def sample_of_rows(feed: TaskFeed, numbers: range) -> TaskFeed:
    """The rows with these numbers, but for those whose text is empty."""
    docs = islice(feed.docs, numbers.start, numbers.stop, numbers.step)
    return _feed_of(examples_of(feed.task, [doc for doc in docs if not feed.docs.reader.is_empty(doc)]), feed)


def _feed_of(examples: list[Example], feed: TaskFeed) -> TaskFeed:
    return CachedFeed(feed.task, feed.docs, replace(feed.survey, rows=len(examples)), InMemory(examples))


def _shuffled(feed: TaskFeed) -> Iterator[Example]:
    if isinstance(feed, CachedFeed):
        numbers = generator_for("class sample").choice(len(feed), min(len(feed), MAX_SEARCHED), replace=False)
        return map(feed.file.__getitem__, numbers.tolist())
    docs = islice(feed.docs, min(len(feed), MAX_SEARCHED_IN_A_STREAM))
    return (example for chunk in chunks(docs) for example in examples_of(feed.task, chunk))
