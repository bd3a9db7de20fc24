"""Norms, cosines and bases of vectors that lie along the last dimension."""

import torch
from torch import Tensor

from coordinator.policies.measurements import EPSILON

# A smaller share of the largest eigenvalue is rounding error.
_MIN_EIGENVALUE_RATIO = 1e-5


def compute_squared_norm(vectors: Tensor) -> Tensor:
    """Return the squared L2 norm of each of `vectors`."""
    return torch.square(torch.linalg.vector_norm(vectors, dim=-1))


def normalise(vectors: Tensor) -> Tensor:
    """Return `vectors` scaled to unit norm, or zero where the norm is zero or not finite."""
    return (vectors * compute_squared_norm(vectors).rsqrt()[..., None]).nan_to_num_(0, 0, 0)


def compute_cosine(first: Tensor, second: Tensor) -> Tensor:
    """Return the cosine similarity of `first` and `second`, or 0 where it is undefined."""
    norms = compute_squared_norm(first).sqrt() * compute_squared_norm(second).sqrt()
    cosines = torch.div(torch.linalg.vecdot(first, second), norms.clamp(min=EPSILON))
    return cosines.nan_to_num(0, 0, 0)


def compute_orthonormal_basis(vectors: Tensor, max_count: int) -> Tensor:
    """Return at most `max_count` leading principal directions of `vectors`, one in each row."""
    # Other solvers than the CPU's in float64 fail on repeated rows.
    values, eigenvectors = torch.linalg.eigh((vectors @ vectors.T).cpu().double())
    count = min(max_count, int((values > _MIN_EIGENVALUE_RATIO * values[-1]).sum()))
    start = len(values) - count
    return torch.mm((eigenvectors[:, start:] * values[start:].rsqrt()).T.to(vectors), vectors)
