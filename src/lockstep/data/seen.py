"""The record of the texts that a model has trained on. Whatever needs rows that are new to the model asks it.

It holds a hash of each group key of each training row, so case, spacing and punctuation do not count. Neither do the
file and the task. Only texts that were read without labels, as masked LM reads them, have hashes of their own: they
teach no label, so they are still new to a task that has labels.
"""

import hashlib
import io
import zipfile
import zlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from lockstep.data.groups import text_keys_of
from lockstep.doc import Doc
from lockstep.errors import InputError
from lockstep.seeds import seed_for
from lockstep.tasks.base import Task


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
        """The content of a saved model's `seen.npz`."""
        content = io.BytesIO()
        np.savez(content, trained=self.trained, held_out=self.held_out)
        return content.getvalue()

    @classmethod
    def from_file(cls, content: bytes, path: Path | str) -> "Seen":
        try:
            with np.load(io.BytesIO(content)) as saved:
                return cls() | cls(saved["trained"], saved["held_out"])
        except (ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile, zlib.error):
            raise InputError(f"{path} is damaged. Restore it from a copy.") from None


def _sorted_set(*parts: np.ndarray) -> np.ndarray:
    """As `np.unique`, whose hash table is far slower than a sort of millions of numbers."""
    hashes = np.sort(np.concatenate(parts))
    return np.delete(hashes, np.flatnonzero(hashes[1:] == hashes[:-1]))
