"""Measures how much of a sketch lies where training on real data moves the model.

The public subspace is spanned by the weights and the recent steps, from which anyone can forge an
update. A residual is a sketch minus its projection on that. The data subspace is spanned by the
residuals of probes.
"""

import itertools
import math

import torch
from torch import Tensor
from torch.nn import functional

from coordinator.policies.guard.geometry import (
    compute_orthonormal_basis,
    compute_squared_norm,
    normalise,
)

# Added to squared norms, so that the rounding error of an exact copy does not count as data.
MIN_SQUARED_NORM = 1e-9
# Below this cosine, no source is subtracted from an update.
MIN_COPY_COSINE = 0.25
# The rest of the dimensions show noise.
_MAX_DIMENSION_SHARE = 1 / 2


def _fit_sources(gram: Tensor) -> Tensor:
    """Return the coefficients that subtract its least-squares fit from `gram`'s last vector."""
    gram = gram + MIN_SQUARED_NORM * torch.eye(gram.shape[1], device=gram.device)
    solution = torch.linalg.solve_ex(gram[:, :-1, :-1], gram[:, :-1, -1:]).result
    return functional.pad(-solution.mT, (0, 1), value=1)


class PublicSubspace:
    """The span of the sketches `vectors`."""

    def __init__(self, vectors: Tensor) -> None:
        # Steps can be nearly parallel, and only Householder's method keeps them exact.
        self._basis: Tensor = torch.linalg.qr(normalise(vectors).T).Q
        self.residual_dimension = vectors.shape[1] - self._basis.shape[1]

    def compute_residuals(self, sketches: Tensor) -> Tensor:
        """Return `sketches` without their projections on this subspace."""
        return sketches - sketches @ self._basis @ self._basis.T


class DataSubspace:
    """The span of the probes' `residuals`, within a space of `dimension`."""

    def __init__(self, residuals: Tensor, dimension: int) -> None:
        units = normalise(residuals)
        basis = compute_orthonormal_basis(units, int(_MAX_DIMENSION_SHARE * dimension))
        # The nearest basis to the probes: rounding cannot rotate it, and no direction dominates.
        left, _, right = torch.linalg.svd((units[: len(basis)] @ basis.T).cpu().double())
        self._basis: Tensor = basis.T @ (left @ right).T.to(basis)
        self.dimension = len(basis)
        inside = max(self._basis.shape[1], 1)
        outside = max(dimension - inside, 1)
        self._white_odds = inside / outside
        self._noise_deviation = math.sqrt(2 / inside + 2 / outside)

    def project(self, residuals: Tensor) -> Tensor:
        """Return the coordinates of `residuals` in this subspace."""
        return residuals @ self._basis

    def _compute_noise_odds(self, randomised: Tensor) -> Tensor:
        """Return the ratio of squared norms, inside to outside, of (updates, draws) residuals.

        They are those of the updates with random signs. The result is at least white noise's.
        """
        inside = compute_squared_norm(self.project(randomised)).sum(1)
        outside = (compute_squared_norm(randomised).sum(1) - inside).clamp(min=MIN_SQUARED_NORM)
        return (inside / outside).clamp(min=self._white_odds)

    def _compute_z(self, inside: Tensor, outside: Tensor, noise_odds: Tensor | float) -> Tensor:
        """Return Fisher's z of the variance ratio. For noise, it is nearly standard normal."""
        odds = inside / (outside.clamp(min=1e-5 * inside) + MIN_SQUARED_NORM)
        return ((odds / noise_odds).clamp(min=1e-3).log() / self._noise_deviation).float()

    def score(self, residuals: Tensor, randomised: Tensor) -> Tensor:
        """Return the z-score of the share of `residuals` in this subspace.

        The null hypothesis is that their signs are random, as those of `randomised` are.
        """
        noise_odds = self._compute_noise_odds(randomised)
        inside = compute_squared_norm(self.project(residuals))
        return self._compute_z(inside, compute_squared_norm(residuals) - inside, noise_odds)

    def score_remainder(self, gram: Tensor, projections: Tensor) -> Tensor:
        """Return the z-score, against white noise, of what its sources leave of each residual.

        `gram` is (updates, vectors, vectors) and `projections` is (updates, vectors, directions),
        where the last vector is the update and the others are its sources. The result is NaN for
        an update that resembles no source.
        """
        squared_norms = gram.diagonal(dim1=1, dim2=2).clamp(min=MIN_SQUARED_NORM)
        cosines = gram[:, -1, :-1] / (squared_norms[:, :-1] * squared_norms[:, -1:]).sqrt()
        outside_gram = gram - projections @ projections.mT
        combination = _fit_sources(gram)
        outside = (combination @ outside_gram @ combination.mT)[:, 0, 0]
        # A noisy source would otherwise make a clean update look like a copy with noise added.
        outside = outside.minimum(2 * outside_gram[:, -1, -1])
        # Noise in a source biases that fit, and would leave data in the remainder. So fit mainly on
        # half of the data directions, where there is little noise, and test on the other half.
        halves = projections[..., ::2], projections[..., 1::2]
        first, second = (
            (_fit_sources(gram + fitted @ fitted.mT / self._white_odds) @ tested)
            .square()
            .sum((1, 2))
            for fitted, tested in itertools.permutations(halves)
        )
        scores = self._compute_z(first + second, outside, self._white_odds)
        return scores.where(cosines.amax(1) > MIN_COPY_COSINE, torch.nan)
