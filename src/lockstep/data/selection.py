"""The rows of a source that a split really uses, and the survey of them."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from lockstep.errors import InputError
from lockstep.readers import read
from lockstep.readers.limits import MAX_LABELS
from lockstep.readers.rows import Field, Row
from lockstep.readers.sources import Source
from lockstep.seeds import seed_for
from lockstep.tasks.base import Survey, Task


@dataclass(frozen=True)
class Holdout:
    """Picks one row from each of `held` equal stretches of a source, so it needs no memory.

    It is keyed by the seed and not by the task: tasks that share a file hold out the same rows.
    """

    rows: int
    held: int
    seed: int

    def __contains__(self, index: int) -> bool:
        stretch = index * self.held // self.rows
        start, stop = (-(-edge * self.rows // self.held) for edge in (stretch, stretch + 1))
        return index == start + seed_for(self.seed, "holdout", stretch) % (stop - start)


@dataclass(frozen=True)
class Selection:
    """Iterates over a source's labelled rows, on one side of a holdout if there is one."""

    source: Source
    fields: tuple[Field, ...]
    streaming: bool = False
    holdout: Holdout | None = None
    held_out: bool = False
    unlabelled: bool = False  # for prediction: every row counts, and its label is None

    def __iter__(self) -> Iterator[Row]:
        if self.unlabelled:
            return (row._replace(values=(*row.values, None)) for row in self._rows())
        return (row for row in self._rows() if row.values[-1] is not None)

    def _rows(self) -> Iterator[Row]:
        rows = read(self.source, self.fields)
        if (holdout := self.holdout) is None:
            return rows
        return (row for index, row in enumerate(rows) if (index in holdout) == self.held_out)

    @cached_property
    def fingerprint(self) -> str:
        return self.source.fingerprint(sampled=self.streaming)

    @property
    def key(self) -> str:
        """Everything that decides which values come out."""
        return repr((self.fingerprint, self.fields, self.holdout, self.held_out, self.unlabelled))

    def survey(self, kind: type[Task], limit: int | None = None) -> Survey:
        """Read the rows once, in constant memory. Every fault in the file shows here."""
        counts: Counter[str] = Counter()
        found, squares = Survey(self.fingerprint), 0.0
        for row in islice(self._rows(), limit):
            label = row.values[-1]
            if label is None:
                found.skipped += 1
                continue
            found.rows += 1
            if self.unlabelled or kind.label_shape is None:
                continue
            if isinstance(label, float):  # Welford's running mean and variance
                change = label - found.mean
                found.mean += change / found.rows
                squares += change * (label - found.mean)
                if not math.isfinite(squares):
                    raise InputError(f"{row.where}: {label:g} is too large a number to learn from.")
            for name in kind.labels_in(label):
                if name not in counts:
                    found.first_seen[name] = row.where
                counts[name] += 1
            for trait in kind.traits_of(label):
                found.traits[trait] = found.traits.get(trait, 0) + 1
            if len(counts) > MAX_LABELS:
                raise InputError(
                    f"{row.where}: more than {MAX_LABELS:,} different labels, which is the limit. "
                    "Does `label` name the right column?"
                )
        if not found.rows:
            raise InputError(f"{self.source} has no labelled rows: all {found.skipped:,} labels are empty.")
        found.counts, found.std = dict(counts), math.sqrt(squares / found.rows)
        return found
