"""The task key `joins`: several tasks train in one step, on the same rows.

A row is drawn if any of the tasks has a label for it. The tasks that tokenise it alike share one input of the
encoder. Any other task, such as one that cuts a long row differently, gets an input of its own in the same step.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from lockstep.data.cache import Cache
from lockstep.data.doc_set import DocSet
from lockstep.data.feeds import CachedFeed, Chain, Drawn, SourceFeed, StreamFeed, TaskFeed, TextFeed
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.mixing import Draw
from lockstep.readers.base import DocReader
from lockstep.readers.sources import Source
from lockstep.tasks.base import examples_of
from lockstep.tasks.batch import Example, part_windows
from lockstep.tasks.kinds import kind_of
from lockstep.tasks.spec import TaskSpec

ABSENT = -1  # in place of a row's number, for a task that has no label for it


def joint_groups(specs: Mapping[str, TaskSpec]) -> dict[str, list[str]]:
    """Each task that has steps of its own, with all that train in them: itself first, then those that join it."""
    groups = {name: [name] for name, spec in specs.items() if spec.joins is None}
    for name, spec in sorted(specs.items()):
        if spec.joins is None:
            continue
        first = specs[spec.joins]
        for key in ("prob", "batch_size"):
            if getattr(spec, key) is not None:
                raise InputError(f"tasks.{name}.{key}: it trains in the steps of {spec.joins}. Set the key there.")
        if any(kind_of(each, specs[each]).loss_over == "batch" for each in (name, spec.joins)):
            raise InputError(f"tasks.{name}.joins: a task with a loss over the whole batch cannot be joined.")
        shared_keys = ["streaming", "rows"]
        if isinstance(spec.val, float) or isinstance(first.val, float):
            shared_keys.append("val")
        for key in shared_keys:
            if getattr(spec, key) != getattr(first, key):
                raise InputError(f"tasks.{name}.{key} must equal tasks.{spec.joins}.{key}, to give the same rows.")
        groups[spec.joins].append(name)
    return groups


def training_feed(feeds: Mapping[str, TaskFeed], cache: Cache) -> TextFeed:
    """What the steps of one of `joint_groups` draw from, given each task's feed.

    The tasks share their own rows. They also share any further ones that are the same rows of the same source.
    """
    own = {name: feed.parts[0] for name, feed in feeds.items()}
    first, *others = own.values()
    if not others:
        return feeds[first.task.name]
    for feed in others:
        if feed.docs.fingerprint != first.docs.fingerprint:
            raise feed.task.error("train", f"it joins {first.task.name}, and must have the same file.")
        if not first.task.spec.rows and (read := feed.survey.all_rows) != (rows := first.survey.all_rows):
            raise feed.task.error("joins", f"it reads {read:,} rows, and {first.task.name} {rows:,}.")
    further: dict[tuple[Any, ...], dict[str, SourceFeed]] = defaultdict(dict)
    for name, feed in feeds.items():
        for part in feed.parts[1:]:
            read_as = (part.survey.all_rows, part.is_stream, part.docs.reader.labelled)
            further[part.survey.fingerprint, part.docs.selected, *read_as][name] = part
    parts = [JointFeed(own, cache, first.task.spec.rows), *(JointFeed(each, cache) for each in further.values())]
    return Chain(parts, list(feeds)) if further else parts[0]


@dataclass(frozen=True)
class _SideBySide:
    """Reads one source for several tasks: each task's document, for every row that one of them can learn from."""

    sets: Sequence[DocSet]

    @property
    def source(self) -> Source:
        return self.sets[0].source

    @property
    def reader(self) -> DocReader:
        return self.sets[0].reader

    def __iter__(self) -> Iterator[tuple[Doc, ...]]:
        rows = zip(*(each.with_unlabelled() for each in self.sets), strict=True)
        return (docs for docs in rows if any(doc.meta.labelled for doc in docs))


class _JointStream(StreamFeed):
    def _cost(self, doc: Any) -> int:
        return super()._cost(doc[0])


class JointFeed(TextFeed):
    """Gives the examples of all `feeds`, which read the same rows. A stream may have `stated_rows`."""

    def __init__(self, feeds: Mapping[str, SourceFeed], cache: Cache, stated_rows: int | None = None) -> None:
        first = next(iter(feeds.values()))
        self.feeds, self.is_stream, self._stream = feeds, first.is_stream, None
        if self.is_stream:
            rows = stated_rows or int(_labelled(feeds, cache).any(0).sum())
            together: Any = _SideBySide([feed.docs for feed in feeds.values()])
            self._stream = _JointStream(first.task, together, replace(first.survey, rows=rows))
        else:
            labelled = _labelled(feeds, cache)
            # [task, joint row] -> the row's number in that task's own feed
            self._own_ids = np.where(labelled, labelled.cumsum(1) - 1, ABSENT)[:, labelled.any(0)]

    def __len__(self) -> int:
        return self._own_ids.shape[1] if self._stream is None else len(self._stream)

    def read(self, draw: Draw) -> Drawn:
        """The result has each task's own view of the global batch in `members`."""
        if self._stream is not None:
            drawn, members = self._stream.read(draw), {}
            by_task: Any = zip(*drawn.docs, strict=True)
            for name, docs in zip(self.feeds, by_task, strict=True):
                ids = [i if doc.meta.labelled else ABSENT for i, doc in zip(drawn.ids, docs, strict=True)]
                members[name] = drawn._replace(ids=ids, docs=docs)
            return drawn._replace(docs=(), members=members)
        members, weights, costs = {}, {}, np.zeros(draw.stop - draw.start, int)
        for (name, feed), own in zip(self.feeds.items(), self._own_ids[:, draw.ids], strict=True):
            assert isinstance(feed, CachedFeed)
            members[name] = Drawn(draw, own.tolist(), [])
            weights[name] = math.fsum(feed.file.weights[own[own != ABSENT]])
            costs = np.maximum(costs, np.where(own == ABSENT, 0, feed.file.tokens[own]))
        return Drawn(draw, draw.ids.tolist(), costs.tolist(), weights, members=members)

    def inputs(self, drawn: Drawn, positions: Sequence[int], max_tokens: int | None) -> list[tuple[int, Example]]:
        """Each input's `shared_by` holds the examples of the tasks that read it."""
        by_tokens: dict[tuple[Any, ...], dict[str, Example]] = {}
        for name, feed in self.feeds.items():
            own = drawn.members[name]._replace(first_id=drawn.first_id)
            labelled = [position for position in positions if own.ids[position] != ABSENT]
            for position, example in zip(labelled, feed.examples(own, labelled) if labelled else (), strict=True):
                tokens = (position, tuple(example.ids), tuple(example.types), tuple(example.lengths))
                by_tokens.setdefault(tokens, {})[name] = example
        inputs = []
        for (position, *_), examples in by_tokens.items():
            targets_per = {name: self.feeds[name].task.targets_per for name in examples}
            limit = None if "example" in targets_per.values() else max_tokens
            parted = [part_windows(example, limit, targets_per[name]) for name, example in examples.items()]
            for parts in zip(*parted, strict=True):
                shared_by = dict(zip(examples, parts, strict=True))
                inputs.append((drawn.ids[position], replace(parts[0], shared_by=shared_by)))
        return inputs

    def share_read_twice(self, sample: int = 256) -> float:
        """The share of the first rows that the tasks tokenise differently, so that they take more than one pass."""
        feeds, differing = list(self.feeds.values()), []
        for docs in islice(_SideBySide([feed.docs for feed in feeds]), sample):
            own = [(feed.task, doc) for feed, doc in zip(feeds, docs, strict=True) if doc.meta.labelled]
            examples = [task.augment(examples_of(task, [doc])[0], ("evaluation",)) for task, doc in own]
            differing.append(len({tuple(example.ids) for example in examples}) > 1)
        return sum(differing) / len(differing)


def _labelled(feeds: Mapping[str, TaskFeed], cache: Cache) -> np.ndarray:
    """[task, row]: whether the task has a label for that row of the source."""
    return np.stack([cache.labelled(f.docs) if f.survey.skipped else np.ones(len(f), bool) for f in feeds.values()])


def advice_on_joins(
    own_feeds: Mapping[str, TaskFeed], training_feeds: Mapping[str, TextFeed], active: Sequence[str]
) -> Iterator[str]:
    """Messages about those of the `active` tasks that could share a pass of the encoder and do not."""
    on_rows = defaultdict(list)
    for name in active:
        joint, feed = training_feeds[name].parts[0], own_feeds[name]
        if isinstance(joint, JointFeed) and (twice := joint.share_read_twice()):
            tasks = _listed(list(joint.feeds))
            yield f"{tasks} tokenise about {twice:.0%} of the rows differently, and take a pass each on those."
        task = feed.task
        if task.head in ("sequence", "token") and task.loss_over == "example":
            on_rows[feed.docs.fingerprint, feed.docs.selected, *task.spec.text_columns].append(name)
    for names in on_rows.values():
        if len(names) > 1:
            first, *others = sorted(names, key=lambda name: not isinstance(training_feeds[name].parts[0], JointFeed))
            keys = " ".join(f"tasks.{other}.joins={first}" for other in others)
            yield f"{_listed(names)} train on the same texts. To run the encoder once for them, set {keys}"


def _listed(names: list[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}"
