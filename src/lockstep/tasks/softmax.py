"""Softmax losses that several kinds share."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def log_softmax_within(logits: Tensor, sizes: Sequence[int]) -> Tensor:
    """The log-softmax over each run of `sizes` rows."""
    padded = pad_sequence(list(logits.split(list(sizes))), batch_first=True, padding_value=-math.inf)
    return torch.cat([run[:size] for run, size in zip(padded.log_softmax(1), sizes, strict=True)])


def softened_divergence(logits: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """The KL divergence from the teacher's softmax over the last dimension, at `temperature` (Hinton et al., 2015)."""
    own, wanted = ((each / temperature).log_softmax(-1) for each in (logits, teacher))
    return (wanted.exp() * (wanted - own)).sum(-1) * temperature**2
