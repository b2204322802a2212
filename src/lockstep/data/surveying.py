"""Take the `Survey` of a set: one read through its documents, in constant memory, which shows every fault."""

import hashlib
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import islice
from typing import Protocol, runtime_checkable

from lockstep.data.doc_set import EMPTY_TEXT, TOTALS, DocSet, as_one_text
from lockstep.data.groups import long_cells
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.tasks.base import Task
from lockstep.tasks.labels import Statistics, Survey

MAX_LABELS = 5000  # per task
CELL_SAMPLE = 10_000  # rows
ROWS_PER_CATEGORY = 5  # a column holds categories if its values have more rows than that, on average


@runtime_checkable
class HasStatistics(Protocol):
    """A kind that counts something in its data. `Statistics.of(task.survey)` gives it the counts."""

    Statistics: type[Statistics]


def take_survey(docs: DocSet, kind: type[Task], limit: int | None = None) -> Survey:
    found, reader, texts, total = Survey(docs.fingerprint), docs.reader, hashlib.sha256(), 0.0
    statistics, targets = kind.Statistics() if isinstance(kind, HasStatistics) else Statistics(), list[_Moments]()
    is_weighted = docs.weighted and reader.weight is not None
    cells = _Cells()
    for doc in islice(docs.with_unlabelled(), limit):
        texts.update(f"{as_one_text(reader.inputs(doc)[0])}\0".encode(errors="replace"))
        if reader.has_many_columns and found.all_rows < CELL_SAMPLE:  # unlabelled too, so that joined tasks agree
            cells.add(doc)
        if reader.labelled and not doc.meta.labelled:
            _count_skipped(found, doc, reader.skip_reasons)
            continue
        found.rows += 1
        total += doc.meta.weight
        if reader.labelled:
            _count_labels(found, doc, is_weighted)
            _count_values(targets, doc)
            statistics.add(doc)
    if not found.rows:
        for reason in found.skipped_for.keys() & set(reader.skip_reasons):
            raise InputError(f"{found.first_seen[reason]}: no row is left to learn from, and this one has {reason}.")
        what = "texts or labels" if found.skipped_for else "labels"
        raise InputError(f"{docs.source} has no labelled rows: all {found.skipped:,} {what} are empty.")
    if not 0 < total < math.inf:
        raise InputError(f"{docs.source}: the column that `weight` names adds up to {total:g}.")
    found.means, found.stds = [target.mean for target in targets], [target.std for target in targets]
    found.rows_per_target = [target.rows for target in targets]
    found.statistics = {name: value for name, value in vars(statistics).items() if value}
    found.shortest_first = sorted(cells.sizes, key=cells.sizes.__getitem__)
    found.categories = sorted(at for at, long in cells.long.items() if long.total() > ROWS_PER_CATEGORY * len(long))
    found.texts = texts.hexdigest()[:16]
    return found


def _count_skipped(found: Survey, doc: Doc, reasons: tuple[str, ...]) -> None:
    found.skipped += 1
    for reason in {EMPTY_TEXT, TOTALS, *reasons}.intersection(doc.meta.remarks):
        found.first_seen.setdefault(reason, doc.meta.where)
        found.skipped_for[reason] = found.skipped_for.get(reason, 0) + 1


def _count_labels(found: Survey, doc: Doc, is_weighted: bool) -> None:
    """Add the names in a document's annotation to `found`, and the reader's remarks on it."""
    meta = doc.meta
    for name in doc.label_names():
        if name not in found.counts:
            found.first_seen[name] = meta.where
        found.counts[name] = found.counts.get(name, 0) + 1
        if is_weighted:
            found.weighted_counts[name] = found.weighted_counts.get(name, 0.0) + meta.weight
    for name in meta.unmarked or ():
        if name not in found.counts:
            found.first_seen[name], found.counts[name] = meta.where, 0
    for remark in meta.remarks:
        found.first_seen.setdefault(remark, meta.where)
        found.remarks[remark] = found.remarks.get(remark, 0) + 1
    if len(found.counts) > MAX_LABELS:
        raise InputError(
            f"{meta.where}: more than {MAX_LABELS:,} different labels, which is the limit. "
            "Does `label` name the right column?"
        )


class _Cells:
    """For each of many columns, how many characters it has, and how often each of its long cells occurs."""

    def __init__(self) -> None:
        self.sizes, self.long = Counter[int](), defaultdict[int, Counter[int]](Counter)

    def add(self, doc: Doc) -> None:
        self.sizes.update(dict(enumerate(map(len, doc.texts))))
        for column, cell in long_cells(doc.texts).items():
            self.long[column][hash(cell)] += 1


@dataclass
class _Moments:
    """Welford's running mean and variance, with weights."""

    rows: int = 0
    weight: float = 0.0
    mean: float = 0.0
    squares: float = 0.0

    def add(self, value: float, doc: Doc) -> None:
        self.rows += 1
        if not (weight := doc.meta.weight):
            return
        self.weight += weight
        change = value - self.mean
        self.mean += weight * change / self.weight
        self.squares += weight * change * (value - self.mean)
        if not math.isfinite(self.squares):
            raise InputError(f"{doc.meta.where}: {value:g} is too large a number to learn from.")

    @property
    def std(self) -> float:
        return math.sqrt(self.squares / self.weight) if self.weight else 0.0


def _count_values(targets: list[_Moments], doc: Doc) -> None:
    if doc.values is None:
        return
    if not targets:
        targets += [_Moments() for _ in doc.values]
    if len(doc.values) != len(targets):
        raise InputError(f"{doc.meta.where}: {len(doc.values)} number(s), where earlier rows have {len(targets)}.")
    for target, value in zip(targets, doc.values, strict=True):
        if value is not None:
            target.add(value, doc)
