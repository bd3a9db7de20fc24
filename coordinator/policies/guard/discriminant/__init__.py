"""Kernel discriminants, which tell honest probes from dishonest ones on the sponsor's task.

Each is a kernel ridge regression on one fold's probes, with a negative target for the honest ones.
Scores are scaled so that the other fold's dishonest probes have a median of 1. An update unlike
every probe scores 0.
"""

import torch
from torch import Tensor

from coordinator.policies.guard.probe_pool import ProbePool
from coordinator.policies.guard.probes import FOLD_COUNT, ProbeKind

_RIDGE = 0.3
_MIN_DISHONEST_SCORE = 0.1
# Longer updates count as this long, so that scaling one up does not make it unlike every probe.
_MAX_LENGTH_QUANTILE = 0.75


class Discriminant:
    """Tells the probes of `kind` in `pool` from the honest ones, by direction.

    `similarities` is the pool's kernel with itself. If `uses_length`, lengths are compared too.
    """

    def __init__(
        self, pool: ProbePool, similarities: Tensor, kind: ProbeKind, *, uses_length: bool = False
    ) -> None:
        is_honest, is_dishonest = pool.kinds == ProbeKind.HONEST, pool.kinds == kind
        self._pool_lengths = pool.log_lengths
        self._max_length = None
        if uses_length:
            self._max_length = pool.log_lengths[is_dishonest].quantile(_MAX_LENGTH_QUANTILE)
        kernel = self._compute_kernel(similarities, pool.log_lengths)
        self._coefficients = kernel.new_zeros(len(kernel), FOLD_COUNT)
        dishonest_target = is_honest.sum() / is_dishonest.sum()  # The targets sum to 0.
        for fold, coefficients in enumerate(self._coefficients.T):
            rows = (pool.folds == fold) & (is_honest | is_dishonest)
            gram = kernel[rows][:, rows]
            gram.diagonal().add_(_RIDGE)
            targets = torch.where(is_dishonest[rows], dishonest_target, -1).double()
            coefficients[rows] = torch.linalg.solve(gram, targets)
        scores = (kernel @ self._coefficients).gather(1, 1 - pool.folds[:, None])[:, 0]
        unit = scores[is_dishonest].quantile(0.5).clamp(min=_MIN_DISHONEST_SCORE)
        self._coefficients /= unit
        self.null = scores[is_honest] / unit
        """The score of each honest probe, by the regression on the other fold."""

    def _compute_kernel(self, similarities: Tensor, log_lengths: Tensor) -> Tensor:
        if self._max_length is None:
            return similarities
        first, second = (x.clamp(max=self._max_length) for x in (log_lengths, self._pool_lengths))
        return similarities * (-(first[:, None] - second).square() / 2).exp()

    def score(self, similarities: Tensor, log_lengths: Tensor) -> Tensor:
        """Return the folds' mean score of updates with `similarities` and `log_lengths`."""
        kernel = self._compute_kernel(similarities, log_lengths)
        return (kernel @ self._coefficients.mean(1)).float()
