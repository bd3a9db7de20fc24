"""The aggregation weights of accepted updates: norm clipping and reweighting. Pay is unaffected."""

from collections.abc import Callable

import torch
from torch import Tensor

from coordinator.policies.measurements import EPSILON

# An update is clipped to this many times the median norm, or a probe's norm if that is larger.
MAX_NORM_RATIO = 3
# The median counts as at most this many times a probe's norm.
MAX_MEDIAN_RATIO = 10
# The largest weight, relative to a uniform one.
MAX_RELATIVE_WEIGHT = 2.0
# Zero weights cost as much as this many misclassified validation samples. If the penalty were
# proportional to the loss, the weights would overfit a good model's few errors and shrink the step.
L2_PENALTY = 2
_ITERATION_COUNT = 24


def compute_clip_factors(sizes: Tensor, honest_size: Tensor) -> Tensor:
    """Return the factors that clip the norms `sizes`. `honest_size` is a probe's norm."""
    # With the median alone, a majority of tiny or huge updates would decide the limit.
    typical_size = sizes.median().clamp(honest_size, MAX_MEDIAN_RATIO * honest_size)
    return (MAX_NORM_RATIO * typical_size / sizes).clamp(max=1)


def _estimate_error_cost(losses: Tensor) -> Tensor:
    """Return one badly predicted sample's term in the mean of `losses`: a loss-weighted mean."""
    return losses.square().mean() / losses.abs().sum().clamp(min=EPSILON)


@torch.enable_grad()
def optimise_mixing_weights(
    base_logits: Tensor, changes: Tensor, compute_losses: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return the weights that minimise the validation loss plus an L2 penalty towards uniform.

    The logits are linearised as `base_logits` plus the weighted sum of `changes`, and
    `compute_losses` maps them to per-sample losses. This limits sabotage that passes every test.
    """
    uniform = changes.new_full([len(changes)], 1 / len(changes))
    penalty = L2_PENALTY * _estimate_error_cost(compute_losses(base_logits))
    factors = torch.ones_like(uniform, requires_grad=True)
    for iteration in range(_ITERATION_COUNT):
        logits = base_logits + torch.tensordot(uniform * factors, changes, dims=1)
        objective = compute_losses(logits).mean() + penalty * (factors - 1).square().mean()
        (gradient,) = torch.autograd.grad(objective, factors)
        # Sign descent needs no learning rate that depends on the scale of the loss.
        factors.detach().sub_(gradient.sign().nan_to_num(), alpha=0.25 * 0.85**iteration)
        factors.detach().clamp_(0, MAX_RELATIVE_WEIGHT)
    return uniform * factors.detach()
