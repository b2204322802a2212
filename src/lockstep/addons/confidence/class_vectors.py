"""What a classifier's `confidence` compares an input with.

The confidence is the answer's probability, lowered by how far the input's vector lies from the training vectors of that
class. The distance is Mahalanobis's, with one covariance for all classes (Lee et al., 2018).
"""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lockstep.tasks.batch import Example
from lockstep.tasks.tokenizer import Tokenizer

SHRINKAGE = 0.3  # of the covariance towards a sphere, since there may be fewer rows than dimensions
HALVING = 3.0  # the multiple of a training row's usual squared distance that halves the confidence
LEAST_VARIANCE = 1e-10  # under it, a class's rows differ by rounding only


class ClassVectors(NamedTuple):
    """What an input is compared with. Vectors have unit length before they are whitened."""

    whitening: Tensor  # [hidden size, hidden size]. After it, a training row lies at about 1 from its class's mean.
    means: Tensor  # [labels, hidden size], whitened. NaN for a label with no rows.
    out_of_scope: Tensor  # [texts, hidden size], whitened. There may be none.
    needs_words: Tensor  # [labels]. Whether all of the label's rows had a letter or a digit.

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
