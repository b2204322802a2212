"""What becomes of an input that is longer than `max_length`: it is cut, or read in several windows."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from lockstep.doc import Doc
from lockstep.tasks.base import Task
from lockstep.tasks.batch import Batch, Example, Segments, Window
from lockstep.tasks.spec import Truncation

Ids = list[int]


@dataclass(frozen=True)
class Pooling:
    """A `pool_windows` that serves all texts of a batch at once. A plain method is called once for each long text.

    Attributes:
        of_texts: Given the windows of each text and their logits, it gives [texts, outputs].
    """

    of_texts: Callable[[Segments, Tensor], Tensor]

    def __call__(self, logits: Tensor) -> Tensor:
        on_device = Batch([Example.of([])]).to(logits.device)
        return self.of_texts(Segments([len(logits)], on_device), logits)[0]


class ReadsInWindows(Task):
    """A kind with a row of logits for each text or pair. It honours the task key `truncate`.

    Attributes:
        pool_windows: It gives one text's logits [outputs], from those of its several windows [windows, outputs].
    """

    pool_windows: Callable[[Tensor], Tensor] = Pooling(Segments.mean)

    def windows(self, *texts: Ids) -> list[Window]:
        """The encoder's inputs for the ids of one text or a pair, for `Example.of_texts`."""
        room = self.max_length - self.tokenizer.special_tokens(len(texts))
        windows = [self.tokenizer.window(*parts) for parts in fitted(texts, room, self.decided.truncate)]
        if self.decided.truncate and sum(map(len, texts)) > room:
            return [windows[0]._replace(cut=True)]
        return windows


def check_long_input(task: Task, doc: Doc) -> None:
    """Refuse `max_length` and `truncate` where they would do nothing, as under an `encode` of the user's own.

    `doc` is a training row. Its texts are made too long, and encoded with and without `truncate`.
    """
    if not isinstance(task, ReadsInWindows):
        return
    long = " ".join(["one"] * task.max_length + ["two"] * task.max_length)
    doc = replace(doc, texts=tuple(f"{text} {long}" for text in doc.texts))
    remedy = "Its `encode` must make its windows with `self.windows`, as that of SequenceTask does"

    def encoded(truncate: Truncation) -> Example:
        changed = copy.copy(task)
        changed.decided = replace(task.decided, truncate=truncate)
        return changed.encode([doc])[0]

    own = encoded(task.decided.truncate)
    if task.spec.truncate is not None:
        other = encoded(False if task.spec.truncate else "right")
        if list(own.ids) == list(other.ids):
            raise task.error("truncate", f"the kind {task.spec.kind} does not apply it. {remedy}. Or remove the key.")
    if max(own.lengths) > task.max_length:
        problem = f"makes windows of more than {task.max_length} tokens"
        raise task.error("max_length", f"the kind {task.spec.kind} {problem}. {remedy}.")


def pooled(task: Task, logits: Tensor, batch: Batch) -> Tensor:
    """The head's `logits` for whole examples, with one row for each text in place of one for each window."""
    if not batch.windows_per_text:
        return logits
    assert isinstance(task, ReadsInWindows)
    counts = batch.windows_per_text
    if isinstance(task.pool_windows, Pooling):
        return task.pool_windows.of_texts(Segments(counts, batch), logits)
    return torch.stack([task.pool_windows(own) if len(own) > 1 else own[0] for own in logits.split(counts)])


def fitted(texts: Sequence[Ids], room: int, truncate: Truncation) -> list[Sequence[Ids]]:
    """What each window holds of each text: at most `room` tokens in all, without the special ones.

    From the shortest on, each text may take an equal share of the room that is left. One that fits is whole in every
    window, and the others are cut, or read from start to end side by side. `transformers` cuts a pair in the same way.
    """
    if sum(map(len, texts)) <= room:
        return [texts]
    parts: list[list[Ids]] = [[] for _ in texts]
    for done, (at, ids) in enumerate(sorted(enumerate(texts), key=lambda text: len(text[1]))):
        share = room // (len(texts) - done)
        parts[at] = [_cut(ids, min(share, len(ids)), truncate)] if truncate else _even_parts(ids, share)
        room -= max(map(len, parts[at]))
    count = max(map(len, parts))
    return [[own[window * len(own) // count] for own in parts] for window in range(count)]


def behind_prefix(ids: Ids, prefix: Ids, room: int) -> list[Ids]:
    """`ids` in parts of at most `room`, which each repeat its `prefix`, or as much of that as fills half of one."""
    size = 0
    while size < min(len(prefix), room // 2) and ids[size] == prefix[size]:  # its last space may join the next word
        size += 1
    return [ids[:size] + part for part in _even_parts(ids[size:], room - size)]


def _cut(ids: Ids, size: int, side: str) -> Ids:
    """`size` tokens of `ids`, with the others taken from that `side`."""
    at_the_end = {"right": 0, "middle": size // 2, "left": size}[side]
    return ids[: size - at_the_end] + ids[len(ids) - at_the_end :]


def _even_parts(ids: Ids, room: int) -> list[Ids]:
    """The fewest parts of at most `room`. They are equally long, so that no scrap counts as much as a full window."""
    count = max(1, math.ceil(len(ids) / room))
    return [ids[start:stop] for start, stop in pairwise(len(ids) * part // count for part in range(count + 1))]


def log_mean_exp(texts: Segments, logits: Tensor) -> Tensor:
    """It is near the mean of a text's windows while they agree, and near the highest when one stands out."""
    highest = texts.max(logits.detach())
    return texts.mean((logits - texts.spread(highest)).exp()).log() + highest
