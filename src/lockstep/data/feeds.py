"""A task's examples, from the token cache or from a stream, and any further rows that features give it."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from lockstep.data.doc_set import DocSet
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.mixing.feeds import Feed, GlobalBatch
from lockstep.mixing.plan import Draw
from lockstep.seeds import generator_for, seed_for
from lockstep.tasks.base import Task, examples_of
from lockstep.tasks.batch import Batch, Example, fitting, part_windows
from lockstep.tasks.labels import Survey


class Drawn(NamedTuple):
    """A draw that has been read: what every rank learns about a global batch without tokenising it."""

    draw: Draw
    ids: list[int]
    costs: list[int]  # of each row: its tokens or, in a stream, its characters
    # What each task's summed loss is divided by. For a stream it is known only after tokenising.
    weights: dict[str, float] | None = None
    docs: Sequence[Doc] = ()  # of a stream
    members: Mapping[str, Any] = {}  # for joined tasks, each one's own `Drawn`
    parts: Mapping[int, Any] = {}  # for a `Chain`, the `Drawn` of each part that has rows in it
    first_id: int = 0  # for such a part, the number of its first row in the chain


class TextFeed(Feed):
    """Every rank calls `read` for the whole global batch, and then tokenises only its own rows, with `inputs`."""

    is_stream = False  # whether it reads a draw's places in order, and cannot look up its `ids`

    @property
    def parts(self) -> Sequence[Any]:
        """The feeds that its rows come from, each of one source. The first has the task's own rows."""
        return [self]

    @abstractmethod
    def read(self, draw: Draw) -> Drawn: ...

    @abstractmethod
    def inputs(self, drawn: Drawn, positions: Sequence[int], max_tokens: int | None) -> list[tuple[int, Example]]:
        """(row number, example) pairs. A long example is parted into `max_tokens`, where its loss allows that."""

    def load(self, draw: Draw | Drawn) -> GlobalBatch:
        drawn = draw if isinstance(draw, Drawn) else self.read(draw)

        def collate(positions: Sequence[int]) -> Batch:
            return Batch([example for _, example in self.inputs(drawn, positions, None)])

        def cut(positions: Sequence[int], size: int | None, tokens: int | None) -> list[tuple[list[int], Batch]]:
            return fitting(self.inputs(drawn, positions, tokens), tokens, size)

        weights: Mapping[str, float | None] = drawn.weights or dict.fromkeys(drawn.members or [drawn.draw.task])
        return GlobalBatch(drawn.ids, drawn.costs, weights, collate, cut)


class TaskFeed(TextFeed):
    """The examples of one set of one task."""

    shared: frozenset[int] = frozenset()  # in a validation or test set, the rows whose texts the model has trained on
    unmarked_labels: Sequence[str] = ()  # the task's labels that its source never had, though its texts may
    is_sorted = False  # whether it is a training stream whose order a shuffle buffer cannot mend

    def __init__(self, task: Task, docs: DocSet, survey: Survey) -> None:
        self.task, self.docs, self.survey = task, docs, survey

    def __len__(self) -> int:
        return self.survey.rows

    @property
    @abstractmethod
    def truncated(self) -> float:
        """The share of rows that `max_length` cuts."""

    def with_rows(self, *further: "TaskFeed") -> "TaskFeed":
        """This training feed with the rows of the `further` ones, which are of the same task. Any may be a stream."""
        return _WithFurtherRows([part for feed in (self, *further) for part in feed.parts]) if further else self


class SourceFeed(TaskFeed):
    """The examples of one source."""

    @abstractmethod
    def _tokenised(self, drawn: Drawn, positions: Sequence[int]) -> list[Example]: ...

    def examples(self, drawn: Drawn, positions: Sequence[int]) -> list[Example]:
        """The examples at these positions of the global batch, augmented and with their dropout keys."""
        draw = drawn.draw
        # Evaluation has no seed, so what `augment` does there never changes.
        prefix = ("evaluation",) if draw.seed is None else (draw.seed, self.task.name, draw.pass_index)
        keys = [(*prefix, drawn.first_id + drawn.ids[position]) for position in positions]
        return [
            replace(
                self.task.augment(example, key), key=seed_for("dropout", *key), unmarked_labels=self.unmarked_labels
            )
            for example, key in zip(self._tokenised(drawn, positions), keys, strict=True)
        ]

    def inputs(self, drawn: Drawn, positions: Sequence[int], max_tokens: int | None) -> list[tuple[int, Example]]:
        # Scoring needs an example's logits whole. Masked LM is the exception: its logits would not fit.
        parted = drawn.draw.seed is not None or (self.task.head == "masked_lm" and self.docs.reader.labelled)
        limit = max_tokens if parted and self.task.targets_per != "example" and self.task.loss_over != "batch" else None
        return [
            (drawn.ids[position], part)
            for position, example in zip(positions, self.examples(drawn, positions), strict=True)
            for part in part_windows(example, limit, self.task.targets_per)
        ]


class Examples(Protocol):
    """Tokenised rows, such as a `TokenFile` of the cache."""

    tokens: np.ndarray  # of each example
    weights: np.ndarray
    truncated: int  # how many were cut

    def __getitem__(self, index: int) -> Example: ...


class InMemory:
    """A few examples that no file holds."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self.examples = examples
        self.tokens = np.array([len(example.ids) for example in examples])
        self.weights = np.array([example.weight for example in examples])
        self.truncated = sum(example.truncated for example in examples)

    def __getitem__(self, index: int) -> Example:
        return self.examples[index]


class CachedFeed(SourceFeed):
    def __init__(self, task: Task, docs: DocSet, survey: Survey, file: Examples) -> None:
        super().__init__(task, docs, survey)
        self.file = file

    @property
    def truncated(self) -> float:
        return self.file.truncated / len(self)

    def read(self, draw: Draw) -> Drawn:
        ids = draw.ids.tolist()
        return Drawn(draw, ids, self.file.tokens[ids].tolist(), {draw.task: math.fsum(self.file.weights[ids])})

    def _tokenised(self, drawn: Drawn, positions: Sequence[int]) -> list[Example]:
        return [self.file[drawn.ids[position]] for position in positions]


class StreamFeed(SourceFeed):
    """Reads forwards, one shuffle buffer at a time.

    Each rank reads the rows once, in the same order, so the place in the stream follows from the step and no rank
    runs dry. A row is tokenised only by the worker that loads it. A resumed run reads, without tokenising, from the
    start of the pass up to its place.
    """

    is_stream = True

    def __init__(self, task: Task, docs: DocSet, survey: Survey) -> None:
        super().__init__(task, docs, survey)
        self._size = docs.reader.spec.shuffle_buffer
        self._at: tuple[float, int] = (math.inf, 0)  # the pass and the number of the buffer that is held
        self._buffer: list[tuple[int, Doc]] = []
        self._reader: Iterator[tuple[int, Doc]] = iter(())
        self._stamps = self._file_stamps()

    def __getstate__(self) -> dict[str, Any]:
        """An open file cannot be sent to another process, so a copy starts again from the top."""
        return vars(self) | {"_at": (math.inf, 0), "_buffer": [], "_reader": iter(())}

    @property
    def truncated(self) -> float:
        sample = self.task.encode(list(islice(self.docs, 256)))
        return sum(example.truncated for example in sample) / len(sample)

    def read(self, draw: Draw) -> Drawn:
        drawn = [self._fill(draw, place // self._size)[place % self._size] for place in range(draw.start, draw.stop)]
        ids, docs = [index for index, _ in drawn], [doc for _, doc in drawn]
        return Drawn(draw, ids, list(map(self._cost, docs)), docs=docs)

    def _cost(self, doc: Doc) -> int:
        return len(str(self.docs.reader.inputs(doc)))

    def _tokenised(self, drawn: Drawn, positions: Sequence[int]) -> list[Example]:
        docs = [drawn.docs[position] for position in positions]
        for doc in docs if self.task.spec.rows and drawn.draw.seed is not None else ():
            for label in doc.label_names():  # only the start of such a training stream was checked
                self.task.labels.id(label, doc)
        return examples_of(self.task, docs)

    def _fill(self, draw: Draw, number: int) -> list[tuple[int, Doc]]:
        held_pass, held = self._at
        if (draw.pass_index, number) == self._at:
            return self._buffer
        if draw.pass_index != held_pass or number < held:
            self._reader, held = enumerate(self.docs), -1
        skip, size = (number - held - 1) * self._size, min(self._size, len(self) - number * self._size)
        try:
            buffer = list(islice(self._reader, skip, skip + size))
        except InputError:
            self._refuse_changed_files()
            raise
        if len(buffer) < size:
            raise InputError(
                f"{self.docs.source} ended before row {len(self):,}: it has changed, "
                f"or tasks.{self.task.name}.rows is too high."
            )
        self._refuse_changed_files()
        if draw.seed is not None:
            generator_for(draw.seed, "order", draw.task, draw.pass_index, number).shuffle(buffer)
        self._at, self._buffer = (draw.pass_index, number), buffer
        return buffer

    def _file_stamps(self) -> list[tuple[int, int] | None]:
        """Any write moves a file's change time, even if the writer then restores the modification time."""
        stats = (file.stat() if file.exists() else None for file in self.docs.source.files)
        return [stat and (stat.st_size, stat.st_ctime_ns) for stat in stats]

    def _refuse_changed_files(self) -> None:
        for file, before, now in zip(self.docs.source.files, self._stamps, self._file_stamps(), strict=True):
            if now != before:
                raise InputError(
                    f"{file} has changed during the run, and the task {self.task.name} streams it. "
                    "Restore it and repeat the command, or train on a copy that stays as it is."
                )


@dataclass(frozen=True)
class _ChosenRows(Draw):
    """A draw whose rows are given."""

    chosen: Sequence[int] = field(kw_only=True)

    @property
    def ids(self) -> np.ndarray:
        return np.asarray(self.chosen)


class Chain(TextFeed):
    """Several feeds as one, whose rows are numbered through. Each has rows for some of `tasks`.

    A pass has each row once. The rows are shuffled together, unless a part is a stream. Each part then keeps an order
    of its own, and has its share of every batch.
    """

    def __init__(self, parts: Sequence[TextFeed], tasks: Sequence[str]) -> None:
        self._parts, self._tasks, self._starts = parts, tasks, [0, *accumulate(map(len, parts))]
        self.is_stream = any(part.is_stream for part in parts)

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def parts(self) -> Sequence[Any]:
        return self._parts

    def read(self, draw: Draw) -> Drawn:
        ids, costs, parts = [0] * (draw.stop - draw.start), [0] * (draw.stop - draw.start), {}
        for number, (positions, own) in enumerate(self._side_by_side(draw) if self.is_stream else self._shuffled(draw)):
            if len(positions):
                parts[number] = drawn = self._parts[number].read(own)._replace(first_id=self._starts[number])
                for position, row, cost in zip(positions, drawn.ids, drawn.costs, strict=True):
                    ids[position], costs[position] = drawn.first_id + row, cost
        known = [drawn.weights for drawn in parts.values() if drawn.weights]
        weights = {task: math.fsum(each.get(task, 0.0) for each in known) for task in self._tasks}
        members = dict.fromkeys(self._tasks)
        return Drawn(draw, ids, costs, weights if len(known) == len(parts) else None, members=members, parts=parts)

    def _shuffled(self, draw: Draw) -> Iterator[tuple[Sequence[int], Draw]]:
        """For each part, the positions of its rows in the batch, and its own draw."""
        ids = draw.ids
        for start, stop in pairwise(self._starts):
            positions = np.flatnonzero((start <= ids) & (ids < stop)).tolist()
            place = (0, len(positions), draw.pass_index, draw.seed)
            yield positions, _ChosenRows(draw.task, stop - start, *place, chosen=(ids[positions] - start).tolist())

    def _side_by_side(self, draw: Draw) -> Iterator[tuple[Sequence[int], Draw]]:
        """As `_shuffled`. Each part takes its share of the places that the parts before it have left."""
        start, stop, left, position = draw.start, draw.stop, len(self), 0
        for rows in map(len, self._parts):
            own = replace(draw, rows=rows, start=start * rows // left, stop=stop * rows // left)
            yield range(position, position := position + own.stop - own.start), own
            start, stop, left = start - own.start, stop - own.stop, left - rows

    def inputs(self, drawn: Drawn, positions: Sequence[int], max_tokens: int | None) -> list[tuple[int, Example]]:
        wanted, inputs = {drawn.ids[position]: place for place, position in enumerate(positions)}, []
        for number, own in drawn.parts.items():
            if chosen := [position for position, row in enumerate(own.ids) if own.first_id + row in wanted]:
                found = self._parts[number].inputs(own, chosen, max_tokens)
                inputs += [(own.first_id + row, example) for row, example in found]
        return sorted(inputs, key=lambda pair: wanted[pair[0]])


class _WithFurtherRows(Chain, TaskFeed):
    """Its `docs` and its survey's counts are those of the task's own rows."""

    def __init__(self, parts: Sequence[TaskFeed]) -> None:
        own = parts[0]
        Chain.__init__(self, parts, [own.task.name])
        TaskFeed.__init__(self, own.task, own.docs, replace(own.survey, rows=len(self)))
        self.is_sorted = own.is_sorted

    @property
    def truncated(self) -> float:
        return sum(part.truncated * len(part) for part in self.parts) / len(self)
