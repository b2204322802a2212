"""Tokenised examples, and the batch that a rank makes of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch


class Window(NamedTuple):
    """One input of the encoder, special tokens included."""

    ids: Sequence[int]
    types: Sequence[int]
    picks: Sequence[int] = ()  # the positions that a token-level head reads
    cut: bool = False  # whether some of its text is left unread


@dataclass
class Example:
    """One row, tokenised. Its windows lie end to end in `ids`, and `picks` index into that."""

    ids: Any
    types: Any
    lengths: Any
    picks: Any
    target: Any  # numbers, whose meaning is the kind's
    weight: float  # this example's part of the count that divides the summed loss
    truncated: bool = False
    note: str = ""  # whatever else the kind needs for decoding
    file: str = ""
    line: int = 0
    row_weight: float = 1.0  # from the task's `weight` column
    key: int = 0  # a 63-bit seed for this draw of this row, the same on any layout. It keys the dropout masks.
    # How many windows each of its texts or pairs fills, if any fills several. They are pooled to one row of logits.
    windows_per_text: Sequence[int] = ()
    first_window: int = 0  # above 0 if this is a later part of an example whose windows were parted
    soft_targets: Any = None  # from a feature, for its loss: an array with a row per window or pick
    empty: bool = False  # an input to predict on that leaves nothing to answer
    labelled: bool = True  # False for a text that has only soft targets
    vector: Any = None  # what the head read. Inference sets it, for a task whose `confidence` needs it.
    # In a step of joined tasks, this example is an input of the encoder, and these are the tasks that read it.
    shared_by: dict[str, "Example"] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        windows: Sequence[Window],
        target: Sequence[float] = (),
        weight: float = 1.0,
        truncated: bool = False,
        note: str = "",
    ) -> "Example":
        ids: list[int] = []
        types: list[int] = []
        picks: list[int] = []
        for window in windows:
            picks += [len(ids) + pick for pick in window.picks]
            ids += window.ids
            types += window.types
        return cls(ids, types, [len(window.ids) for window in windows], picks, target, weight, truncated, note)

    @classmethod
    def of_texts(cls, texts: Sequence[Sequence[Window]], target: Sequence[float], weight: float = 1.0) -> "Example":
        """An example with one row of logits for each of `texts`, which are what `Task.windows` gave."""
        windows = [window for text in texts for window in text]
        example = cls.of(windows, target, weight, truncated=any(window.cut for window in windows))
        if len(windows) > len(texts):
            example.windows_per_text = [len(text) for text in texts]
        return example

    def weighted(self, row_weight: float) -> "Example":
        """Give a new example its row's weight, which also multiplies its part of the count. Returns the example."""
        self.row_weight, self.weight = row_weight, self.weight * row_weight
        return self


class Batch:
    """Examples end to end, with no padding.

    Sizes stay on the host, so that nothing has to wait for the device to learn a shape. It is no
    dataclass, so that Lightning's precision plugins do not round the targets.
    """

    def __init__(self, examples: Sequence[Example]) -> None:
        self.examples = examples
        self.device = torch.device("cpu")
        self.ids = self._joined("ids", np.int64)
        self.types = self._joined("types", np.int64)
        self.lengths = self._joined("lengths", np.int64)  # of each window
        self.starts = np.cumsum(self.lengths) - self.lengths
        offsets = np.cumsum([0] + [len(example.ids) for example in examples[:-1]])
        self.picks_per_example = [len(example.picks) for example in examples]
        self.picks = self._joined("picks", np.int64) + np.repeat(offsets, self.picks_per_example)
        self.weight = float(sum(example.weight for example in examples))

    def _joined(self, name: str, dtype: type) -> np.ndarray:
        return np.concatenate([np.asarray(getattr(example, name), dtype=dtype) for example in self.examples])

    def examples_of(self, task: str) -> list[Example]:
        """The examples that `task` learns from. That is all of them, unless the step is of joined tasks."""
        return [
            each.shared_by.get(task, each) for each in self.examples if task in each.shared_by or not each.shared_by
        ]

    def same_tokens(self, other: "Batch") -> bool:
        """Whether the encoder's input is the same for `other`."""
        return all(np.array_equal(getattr(self, name), getattr(other, name)) for name in ("lengths", "ids", "types"))

    def to(self, device: torch.device, **_: Any) -> "Batch":
        self.device = device
        return self

    def tensor(self, values: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Copy host values to the batch's device without waiting for it."""
        tensor = torch.as_tensor(values, dtype=dtype)
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def weighted_sum(self, losses: torch.Tensor, per_example: Sequence[int] | int = 1) -> torch.Tensor:
        """The sum of `losses`, each multiplied by its example's `row_weight`.

        Args:
            losses: One loss per example, window or pick, in the batch's order.
            per_example: How many of them belong to each example.
        """
        weights = np.array([example.row_weight for example in self.examples])
        if (weights == 1).all():
            return losses.sum()
        return (losses * self.tensor(np.repeat(weights, per_example), losses.dtype)).sum()

    @cached_property
    def target(self) -> np.ndarray:
        """All the examples' targets, end to end."""
        return self._joined("target", np.float64)
