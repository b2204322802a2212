"""Training examples with a teacher's logits: the labelled rows, and then any unlabelled ones."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow.compute import list_value_length

from lockstep.data.cache import TokenFile
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Example


class TaughtFile:
    """It is used like a `TokenFile`.

    Args:
        task: The student's.
        parts: The tokens of the labelled rows and the path of their logits, and the same for unlabelled rows.
    """

    def __init__(self, task: Task, parts: Sequence[tuple[TokenFile, Path]]) -> None:
        self.parts, self.outputs = parts, task.outputs
        labelled = parts[0][0]
        self.tokens = np.concatenate([file.tokens for file, _ in parts])
        self.truncated = sum(file.truncated for file, _ in parts)
        # An unlabelled row counts as a labelled one would: once, or once for each word.
        words = [list_value_length(each).to_numpy() / self.outputs for each in self._logits[1:]]
        counts = [each if task.targets_per == "pick" else np.ones(len(each)) for each in words]
        self.weights = np.concatenate([labelled.weights, *counts])

    @cached_property
    def _logits(self) -> list[pa.ChunkedArray]:
        return [pa.ipc.open_file(pa.memory_map(str(path))).read_all().column(0) for _, path in self.parts]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_logits"}

    def __getitem__(self, index: int) -> Example:
        part = int(index >= (labelled := len(self.parts[0][0].tokens)))
        row = index - part * labelled
        logits = self._logits[part][row].values.to_numpy().reshape(-1, self.outputs)
        return replace(self.parts[part][0][row], teacher=logits, labelled=not part, weight=float(self.weights[index]))
