"""Removes backdoor triggers from the step.

Each row of a dense layer's update or gradient is a linear combination of the layer's inputs, so its
row space shows what the client trained on.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from coordinator.policies.base import Round
from coordinator.policies.guard.geometry import compute_orthonormal_basis
from coordinator.policies.guard.probes import get_class_indices
from coordinator.policies.measurements import EPSILON
from fl_core.seeds import create_generator
from fl_core.updates.weights import WeightLayout

GRADIENT_COUNT = 24
# The principal directions are at most this fraction of all.
_MAX_PRINCIPAL_FRACTION = 1 / 12
_MIN_DIRECTIONS = 16
_MAX_DIRECTIONS = 48
_MIN_ROW_COUNT = 32
# Random linear combinations of the rows: in the randomised SVD, and sampled from each gradient.
_COMBINATION_COUNT = 16
_COMBINATIONS_PER_GRADIENT = 6
# A trigger has a singular value of over this many times the eighth largest.
_MIN_TRIGGER_RATIO = 2.5


class TriggerFilter:
    """Filters the widest dense layer of `layout`. `secret` seeds its random projections."""

    def __init__(self, layout: WeightLayout, secret: int, device: torch.device) -> None:
        tensors = zip(layout.offsets, layout.shapes.values(), strict=True)
        dense = [(shape[1], shape[0], offset) for offset, shape in tensors if len(shape) == 2]
        # Few rows span few inputs, and a matrix with far more rows than columns is an embedding.
        usable = [layer for layer in dense if _MIN_ROW_COUNT <= layer[1] <= 4 * layer[0]]
        column_count, row_count, self._offset = max(usable, default=(0, 0, 0))
        self._shape = row_count, column_count
        self._direction_count = min(int(_MAX_PRINCIPAL_FRACTION * column_count), _MAX_DIRECTIONS)
        self.is_enabled = self._direction_count >= _MIN_DIRECTIONS
        rng = create_generator(secret, "rows")
        self._combinations = torch.randn(_COMBINATION_COUNT, row_count, generator=rng).to(device)

    def _get_layer(self, flat: Tensor) -> Tensor:
        return flat.narrow(0, self._offset, self._shape[0] * self._shape[1]).view(self._shape)

    def _sample_inputs(self, gradient: Tensor) -> Tensor:
        rows = self._combinations[:_COMBINATIONS_PER_GRADIENT] @ self._get_layer(gradient)
        return torch.nan_to_num(rows / rows.norm().clamp(min=EPSILON), 0, 0, 0)

    def apply(self, step: Tensor, gradients: Iterable[Tensor]) -> Tensor:
        """Subtract the responses to patterns that real inputs lack from `step`, and return it.

        They are its outlying singular components outside the principal directions of the inputs
        that the flat `gradients` were computed on.
        """
        inputs = torch.cat(list(map(self._sample_inputs, gradients)))
        principal = compute_orthonormal_basis(inputs, self._direction_count)
        rows = self._get_layer(step)
        residuals = rows - rows @ principal.T @ principal
        basis = self._combinations.T
        for _ in range(3):  # The power iterations of a randomised SVD.
            basis = torch.linalg.qr(residuals @ (residuals.T @ basis)).Q
        left, values, right = torch.linalg.svd((basis.T @ residuals).nan_to_num(0, 0, 0), False)
        is_trigger = values > _MIN_TRIGGER_RATIO * values[7]
        rows -= basis @ left * values * is_trigger @ right
        return step


def remove_triggers(round_: Round, step: Tensor) -> Tensor:
    """Return the `step` of `round_`, modified by `TriggerFilter` if that is enabled."""
    engine, validation = round_.engine, round_.validation
    trigger_filter = TriggerFilter(engine.layout, round_.secret, engine.device)
    if not (trigger_filter.is_enabled and step.any() and step.isfinite().all()):
        return step
    order = get_class_indices(validation.y).argsort(stable=True)
    groups = [validation[rows] for rows in order.tensor_split(min(GRADIENT_COUNT, len(order)))]
    return trigger_filter.apply(step, engine.gradients(round_.weights, groups))
