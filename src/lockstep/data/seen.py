"""The record of the texts that a model has trained on. Whatever needs rows that are new to the model asks it.

It holds a hash of each group key of each training row, so case, spacing and punctuation do not count. Neither do the
file and the task. Only texts that were read without labels, as masked LM reads them, have hashes of their own: they
teach no label, so they are still new to a task that has labels.
"""

import hashlib
import zlib
from array import array
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from lockstep.data.cache import Cache
from lockstep.data.doc_set import DocSet
from lockstep.data.feeds import TaskFeed
from lockstep.data.groups import kind_key, text_keys_of
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.files import replacing
from lockstep.row_mask import RowMask
from lockstep.seeds import seed_for
from lockstep.tasks.base import Task
from lockstep.tasks.labels import STREAM_SAMPLE

MOST_RECORDED_ROWS = 10_000_000  # of a training stream; each takes 8 bytes


class RowHashes(NamedTuple):
    """The row with the number `rows[i]` has the hash `hashes[i]`. A row may have several, or none."""

    rows: np.ndarray
    hashes: np.ndarray

    @classmethod
    def of(cls, task: Task, docs: Iterable[Doc]) -> Self:
        rows, hashes, text_keys = array("q"), array("q"), text_keys_of(task)
        prefix = "labelled" if task.reader(task.spec).annotation else "unlabelled"
        for number, doc in enumerate(docs):
            for key in text_keys(doc):
                rows.append(number)
                hashes.append(seed_for(prefix, key))
        return cls(np.asarray(rows), np.asarray(hashes))

    def rows_in(self, known: np.ndarray) -> np.ndarray:
        """The numbers of the rows that have one of the sorted hashes `known`."""
        found = np.searchsorted(known, self.hashes, "left") < np.searchsorted(known, self.hashes, "right")
        return np.unique(self.rows[found])


@dataclass(frozen=True, eq=False, repr=False)
class Seen:
    """Sorted hashes, of a model and of all the models that it came from. `a | b` has those of both.

    Attributes:
        trained: Of the texts that were trained on.
        held_out: Of the other texts that a `val` share held out. A later run holds them out again.
    """

    trained: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    held_out: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    def __or__(self, other: "Seen") -> "Seen":
        """The hashes of `other` may be in any order."""
        trained = _sorted_set(self.trained, other.trained)
        return Seen(trained, np.setdiff1d(_sorted_set(self.held_out, other.held_out), trained, assume_unique=True))

    def __bool__(self) -> bool:
        return bool(len(self.trained) or len(self.held_out))

    def __repr__(self) -> str:
        """It names the content, for the keys of the cache."""
        return f"Seen({hashlib.sha256(self.file).hexdigest()})"

    @cached_property
    def file(self) -> bytes:
        """The content of a saved model's `seen.safetensors`."""
        checksum = zlib.crc32(self.held_out.tobytes(), zlib.crc32(self.trained.tobytes()))
        return save({"trained": self.trained, "held_out": self.held_out, "checksum": np.array([checksum], np.int64)})

    @classmethod
    def from_file(cls, content: bytes, path: Path | str) -> "Seen":
        with suppress(SafetensorError, KeyError):
            saved = load(content)
            seen = cls(saved["trained"], saved["held_out"])
            if load(seen.file)["checksum"] == saved["checksum"]:
                return seen
        raise InputError(f"{path} is damaged. Restore it from a copy.")


def cached_hashes(task: Task, docs: DocSet, cache: Cache, is_training: bool = False) -> RowHashes:
    """Those of a set's texts. Of a training stream that states its length, or is vast, only the start is read."""
    docs, spec, limit = replace(docs, additions=None), docs.reader.spec, None
    if is_training and spec.streaming:
        limit = min(spec.rows, STREAM_SAMPLE) if spec.rows else MOST_RECORDED_ROWS

    def build(path: Path) -> None:
        with replacing(path) as partial, partial.open("wb") as file:
            np.save(file, RowHashes.of(task, islice(docs, limit)))

    return RowHashes(*np.load(cache.entry(("hashes", docs.key, kind_key(task), limit), ".npy", build)))


def seen_rows(task: Task, docs: DocSet, seen: Seen, cache: Cache) -> frozenset[int]:
    """The numbers of those of a set's `docs` that a model with the record `seen` has trained on."""
    return frozenset(cached_hashes(task, docs, cache).rows_in(seen.trained).tolist()) if seen else frozenset()


def record_splits(splits: Mapping[str, Mapping[str, TaskFeed]], seen: Seen, cache: Cache) -> Seen:
    """`seen` with the texts of `splits`. Each validation and test set learns which of its rows are `shared`."""
    for part in (part for feed in splits.get("train", {}).values() for part in feed.parts):
        seen |= Seen(trained=cached_hashes(part.task, part.docs, cache, is_training=True).hashes)
    for feed in (feed for split in ("val", "test") for feed in splits.get(split, {}).values()):
        feed.shared = seen_rows(feed.task, feed.docs, seen, cache)
        if feed.docs.is_share and "train" in splits:
            seen |= Seen(held_out=cached_hashes(feed.task, feed.docs, cache).hashes)
    return seen


def record_of_file(task: Task, docs: DocSet, rows: int, held_out: str, cache: Cache) -> Seen:
    """The record of training on the first `rows` of `docs`, but for those `held_out`, which is a `RowMask.text`."""
    if task.spec.rows and not held_out:  # a stream that was never read to its end
        return Seen() | Seen(cached_hashes(task, docs, cache, is_training=True).hashes)
    held = RowMask(held_out).mask(rows) if held_out else np.zeros(rows, bool)
    sides = (replace(docs, selected=RowMask.of(side)) for side in (~held, held))
    return Seen() | Seen(*(cached_hashes(task, side, cache).hashes for side in sides))


def _sorted_set(*parts: np.ndarray) -> np.ndarray:
    """As `np.unique`, whose hash table is far slower than a sort of millions of numbers."""
    hashes = np.sort(np.concatenate(parts))
    return np.delete(hashes, np.flatnonzero(hashes[1:] == hashes[:-1]))
