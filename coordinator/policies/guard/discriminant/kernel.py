"""The similarity of an update's direction to each probe's, which the discriminants use."""

import torch
from torch import Tensor

from coordinator.policies.guard.features import UpdateFeatures
from coordinator.policies.guard.probe_pool import ProbePool

_SHARPNESS = 2.75
# The weight of the cosine between sketches. The rest is that between changes of the outputs.
_SKETCH_WEIGHT = 0.7
# Directions that hold over this share of the probes' variance, such as class balance, are damped.
_WHITENING_RIDGE = 0.05


class _WhitenedCosine:
    """Cosines with the unit vectors `probes`, under their regularised inverse covariance."""

    def __init__(self, probes: Tensor) -> None:
        self._probes, self._ridge = probes, _WHITENING_RIDGE * len(probes)
        gram = (probes @ probes.T).double()
        self._inverse = torch.linalg.inv(gram + self._ridge * torch.eye(len(gram)).to(gram))
        products, self._norms = self._whiten(gram)
        self.among_probes = products / self._norms[:, None] / self._norms

    def _whiten(self, products: Tensor) -> tuple[Tensor, Tensor]:
        """Return the whitened `products` with the probes, and norms, by Woodbury's identity."""
        solved = products @ self._inverse
        return self._ridge * solved, (1 - (solved * products).sum(1)).sqrt()

    def compute(self, vectors: Tensor) -> Tensor:
        products, norms = self._whiten((vectors @ self._probes.T).double())
        return products / norms[:, None] / self._norms


def _combine_cosines(sketches: Tensor, outputs: Tensor) -> Tensor:
    return (_SHARPNESS * (outputs.lerp(sketches, _SKETCH_WEIGHT) - 1)).exp()


class DirectionKernel:
    """A radial kernel with the probes of `pool`, from 0 to 1."""

    def __init__(self, pool: ProbePool) -> None:
        self._sketches = _WhitenedCosine(pool.directions)
        self._outputs = _WhitenedCosine(pool.output_directions)
        self.among_probes = _combine_cosines(
            self._sketches.among_probes, self._outputs.among_probes
        )

    def compute(self, features: UpdateFeatures) -> Tensor:
        """Return the (updates, probes) similarities of the updates with `features`."""
        return _combine_cosines(
            self._sketches.compute(features.directions),
            self._outputs.compute(features.output_directions),
        )
