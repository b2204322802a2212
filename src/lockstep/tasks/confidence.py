"""A classifier's `confidence`, and the threshold at or under which it abstains.

The confidence is the answer's probability, lowered by how far the input's vector lies from the training vectors of that
class. The distance is Mahalanobis's, with one covariance for all classes (Lee et al., 2018).
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from lockstep.tasks.batch import Batch, Example
from lockstep.tasks.tokenizer import Tokenizer

if TYPE_CHECKING:
    from lockstep.tasks.base import Task

SHRINKAGE = 0.3  # of the covariance towards a sphere, since there may be fewer rows than dimensions
HALVING = 3.0  # the multiple of a training row's usual squared distance that halves the confidence
LEAST_VARIANCE = 1e-10  # under it, a class's rows differ by rounding only
MIN_ROWS = 50  # of validation, for a threshold


class ClassVectors(NamedTuple):
    """What an input is compared with. Vectors have unit length before they are whitened.

    Attributes:
        whitening: [hidden size, hidden size]. After it, a training row lies at about 1 from the mean of its class.
        means: [labels, hidden size], whitened. NaN for a label with no rows.
        out_of_scope: [texts, hidden size], whitened. There may be none.
        needs_words: [labels]. Whether all of the label's rows had a letter or a digit.
    """

    whitening: Tensor
    means: Tensor
    out_of_scope: Tensor
    needs_words: Tensor

    @classmethod
    def fit(
        cls, vectors: Tensor, classes: Tensor, has_words: Tensor, out_of_scope: Tensor, labels: int
    ) -> "ClassVectors | None":
        """From each training row's vector, class and `has_words`. None if no class has rows that differ."""
        vectors, counts = normalize(vectors), classes.bincount(minlength=labels).double()
        means = vectors.new_zeros(labels, vectors.shape[1]).index_add(0, classes, vectors) / counts[:, None]
        offsets = vectors - means[classes]
        varies = offsets.square().mean(1) > LEAST_VARIANCE
        if not varies.any():
            return None
        offsets, sizes = offsets[varies], counts[classes][varies]
        covariance, identity = offsets.T @ offsets / len(offsets), torch.eye(vectors.shape[1], dtype=vectors.dtype)
        covariance = (1 - SHRINKAGE) * covariance + SHRINKAGE * covariance.diagonal().mean() * identity
        whitening = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), identity, upper=False).T

        # A row lies nearer to a fit that it was part of. This is its distance if it had been left out.
        own, factor = (offsets @ whitening).square().sum(1), sizes / (sizes - 1)
        leverage = (1 - SHRINKAGE) * factor * own / len(offsets)
        whitening = whitening / (own * factor**2 / (1 - leverage).clamp(min=0.01)).median().sqrt()

        parts = (whitening, means @ whitening, normalize(out_of_scope) @ whitening)
        whitening, means, out_of_scope = (part.float().contiguous() for part in parts)
        return cls(whitening, means, out_of_scope, classes[~has_words].bincount(minlength=labels) == 0)

    def likeness(self, vectors: Tensor, classes: Tensor, has_words: Tensor) -> Tensor:
        """For each input, from 0 to 1: how like the training rows of its class it is."""
        points = normalize(vectors) @ self.whitening.double()
        squared = (points - self.means[classes]).square().sum(1)
        likeness = 1 / (1 + (squared / HALVING) ** 2)
        if len(self.out_of_scope):
            nearest = torch.cdist(points, self.out_of_scope.double()).amin(1).square()
            likeness /= 1 + (squared / nearest) ** 2
        # A small encoder gives "???" the very vector of a class whose rows are questions.
        return likeness.nan_to_num(1.0) * (has_words | ~self.needs_words[classes])

    def sha256(self) -> str:
        return hashlib.sha256(b"".join(part.numpy().tobytes() for part in self)).hexdigest()


def have_words(examples: Sequence[Example], tokenizer: Tokenizer) -> Tensor:
    """For each example, whether it has a letter or a digit that the tokenizer knows."""

    def has_words(ids: Any) -> bool:
        return any(map(str.isalnum, tokenizer.pretrained.decode(ids, skip_special_tokens=True)))

    return torch.tensor([has_words(each.ids[:8]) or has_words(each.ids) for each in examples], dtype=torch.bool)


@dataclass(frozen=True)
class Threshold:
    """A task answers where its confidence is above `value`. At 1, it never does.

    Attributes:
        value: From 0 to 1.
        sources: The fingerprints of the validation sets and the out-of-scope texts that it was fitted on.
    """

    value: float
    sources: list[str]


@dataclass(frozen=True)
class Confidence:
    """Until `classes` is fitted, the confidence is the answer's probability.

    Attributes:
        accuracy: The option `abstain`.
        classes: Fitted at the end of a run.
        threshold: The same, if there is an `accuracy`.
    """

    accuracy: float | None = None
    classes: ClassVectors | None = None
    threshold: Threshold | None = None

    @property
    def lacks_threshold(self) -> bool:
        return self.accuracy is not None and self.threshold is None

    def of(self, scores: Tensor, best: Tensor, batch: Batch, tokenizer: Tokenizer) -> Tensor | None:
        """For each example's `best` class and its probability. None if the logits came without the vectors."""
        if self.classes is None:
            return scores
        examples = batch.examples
        if any(example.vector is None for example in examples):
            return None
        vectors = torch.stack([example.vector for example in examples])
        return scores * self.classes.likeness(vectors, best, have_words(examples, tokenizer))

    def with_abstention(self, result: dict[str, Any]) -> dict[str, Any]:
        """Under `abstain`, `result` with `abstained`, and without its prediction if that is true."""
        if self.accuracy is None:
            return result
        least = self.threshold.value if self.threshold else -math.inf
        if result["confidence"] is not None and result["confidence"] > least:
            return result | {"abstained": False}
        return result | {"prediction": None, "abstained": True}

    def as_json(self) -> dict[str, Any] | None:
        """What `tasks.json` holds, or None if nothing was fitted."""
        if not (self.classes or self.threshold):
            return None
        classes = self.classes.sha256() if self.classes else None
        return {"classes": classes, "threshold": asdict(self.threshold) if self.threshold else None}


def wanted_accuracy(task: "Task") -> float | None:
    """The option `abstain`, checked."""
    accuracy = task.options["abstain"]
    if accuracy is not None and not (isinstance(accuracy, float) and 0 < accuracy < 1):
        problem = f"{accuracy!r:.60} is not between 0 and 1"
        raise task.error("options.abstain", f"{problem}. Give the accuracy that you want of the answers, such as 0.95.")
    return accuracy


def rows_needed(accuracy: float) -> int:
    """With fewer validation rows, not even a model that gets them all right can show `accuracy`."""
    return max(MIN_ROWS, math.ceil(accuracy / (1 - accuracy) - 1e-6))


def fit_threshold(confidence: np.ndarray, right: np.ndarray, accuracy: float) -> tuple[float, float]:
    """The lowest threshold above which the rows show `accuracy`, or else 1. And the highest accuracy that any shows.

    Rows show the accuracy that is one standard error below their own, by Wilson's formula. Without that margin, the
    threshold would follow their luck, and new rows would miss the accuracy more often than not.
    """
    values, places = np.unique(confidence[confidence > 0], return_inverse=True)
    rows, hits = (np.bincount(places, each)[::-1].cumsum()[::-1] for each in (None, right[confidence > 0]))
    shown = (hits + 0.5 - np.sqrt(hits * (rows - hits) / rows + 0.25)) / (rows + 1)
    reached = np.flatnonzero(shown >= accuracy - 1e-12)
    if not len(reached):
        return 1.0, float(shown.max(initial=0))
    # If every row is answered, an input that is stranger than all of them still is not.
    below = values[reached[0] - 1] if reached[0] else values[0] * 0.99
    return float(below + values[reached[0]]) / 2, float(shown.max())
