"""The statistic `confusion`: whether an update teaches one class on the inputs of another.

A client with imbalanced classes honestly raises those it holds and forgets the rest, so a higher
loss proves nothing. But true labels raise a class's logit most on its own inputs.
"""

import torch
from torch import Tensor
from torch.nn import functional

from coordinator.policies.measurements import EPSILON

# With fewer classes, the discriminant's probes cover every pair.
MIN_CLASS_COUNT = 3


class ConfusionStatistic:
    """Compares changes with the model's logits `outputs` on rows with the labels `y`."""

    def __init__(self, outputs: Tensor, y: Tensor) -> None:
        self._is_active = not y.is_floating_point() and len(y.unique()) >= MIN_CLASS_COUNT
        if not self._is_active:
            return
        self._classes, indices = y.unique(return_inverse=True)
        self._membership = functional.one_hot(indices).to(outputs)  # (rows, classes)
        self._class_mean = (self._membership / self._membership.sum(0)).T
        means, count = self._class_mean @ outputs[:, self._classes], len(self._classes)
        margins = means.diagonal()[:, None] - means
        separations = margins + margins.T
        mean_separation = (separations.sum() / (count * (count - 1))).abs().clamp(min=EPSILON)
        # Honest updates also confuse the classes that the model confuses.
        self._pair_weights = (separations / mean_separation).clamp(0, 1).square()

    def compute(self, changes: Tensor) -> Tensor:
        """Return the statistic for each of `changes` to the logits, or NaN if it is inactive.

        It is the largest weighted excess of a logit's mean gain on another class over its gain on
        its own, divided by the changes' pooled within-class standard deviation.
        """
        if not self._is_active:
            return changes.new_full([len(changes)], torch.nan)
        changes = changes[..., self._classes]
        gains = self._class_mean @ changes  # (updates, true class, logit)
        # Forgetting a class is honest, so a fall on its own inputs is no evidence.
        excess = gains - gains.diagonal(dim1=1, dim2=2).clamp(min=0)[:, None]
        deviations = (changes - self._membership @ gains).square().mean((1, 2)).sqrt()
        return (excess * self._pair_weights).amax((1, 2)) / deviations.clamp(min=EPSILON)
