"""How near two vectors are, by the names of sentence-transformers. Higher is nearer."""

from typing import Literal

import torch
from torch import Tensor

NORMS = {"euclidean": 2, "manhattan": 1}
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]


def similarities(name: str, queries: Tensor, passages: Tensor, scale: float = 1.0) -> Tensor:
    """[queries, passages], times `scale`. For the cosine, the caller has normalised the vectors."""
    if name in NORMS:
        return -scale * torch.cdist(queries, passages, NORMS[name], compute_mode="donot_use_mm_for_euclid_dist")
    return queries * scale @ passages.T


def paired_similarities(name: str, queries: Tensor, passages: Tensor) -> Tensor:
    """That of each query with the passage in its row."""
    if name in NORMS:
        return -torch.linalg.vector_norm(queries - passages, NORMS[name], dim=1)
    return (queries * passages).sum(1)
