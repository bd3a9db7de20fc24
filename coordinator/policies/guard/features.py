"""Reduces updates to the features that guard's tests read: sketches and changes of outputs."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from coordinator.policies.base import Round
from coordinator.policies.guard.confusion import ConfusionStatistic
from coordinator.policies.guard.geometry import normalise
from coordinator.policies.guard.probes import get_class_indices
from coordinator.policies.guard.sketch import CountSketch
from coordinator.policies.measurements import EPSILON
from fl_core.data.samples import Samples

MAX_REFERENCE_ROWS = 200
OUTPUT_SKETCH_SIZE = 2039
# The finite difference's step, relative to the weights' norm.
_DERIVATIVE_STEP = 3e-3
# The change that all rows share reflects the class balance, and would dominate the direction.
_SHARED_CHANGE_WEIGHT = 0.2

get_sketcher = functools.lru_cache(maxsize=2)(CountSketch)


@dataclass(frozen=True)
class UpdateFeatures:
    """The features of several updates, with a row for each. Buffers are left out."""

    norms: Tensor
    directions: Tensor
    """The sketch of the update, scaled to unit norm."""
    randomised: Tensor
    """Several sketches of the same with random signs."""
    output_directions: Tensor
    """The outputs' derivative along the update, sketched and scaled to unit norm."""
    log_lengths: Tensor
    """The logarithm of the outputs' change, to first order."""
    confusion: Tensor
    reversal: Tensor
    uniformity: Tensor
    """1 if all nonzero coordinates have one magnitude, and 0.79 if they are Gaussian."""

    @classmethod
    def concatenate(cls, parts: Iterable[Self]) -> Self:
        """Return the rows of all `parts`."""
        names, parts = [field.name for field in fields(cls)], list(parts)
        return cls(*(torch.cat([getattr(part, name) for part in parts]) for name in names))

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))


def _select_reference_rows(samples: Samples) -> Samples:
    """Return at most `MAX_REFERENCE_ROWS` of `samples`, taken from each class in turn."""
    classes, order = get_class_indices(samples.y).sort(stable=True)
    ranks = torch.arange(len(order), device=order.device) - torch.searchsorted(classes, classes)
    return samples[order[ranks.argsort(stable=True)[:MAX_REFERENCE_ROWS]]]


class FeatureExtractor:
    """Measures outputs on warm-up rows, since probes train on the validation set."""

    def __init__(self, round_: Round) -> None:
        self._engine, self._weights = round_.engine, round_.weights
        self._parameter_size = round_.engine.layout.parameter_size
        self._reference = _select_reference_rows(round_.warmup)
        self._outputs = self._predict(round_.weights[None])[0]
        self._confusion = ConfusionStatistic(self._outputs, self._reference.y)
        self._step = _DERIVATIVE_STEP * float(round_.weights[: self._parameter_size].norm() or 1)
        secret, device = round_.secret, round_.engine.device
        self.sketcher = get_sketcher(self._parameter_size, secret, device)
        self._output_sketcher = get_sketcher(
            self._outputs.numel(), secret, device, OUTPUT_SKETCH_SIZE
        )

    def _predict(self, models: Tensor) -> Tensor:
        """Return the outputs of `models`. Logits are centred, as a softmax ignores their mean."""
        outputs = self._engine.logits(models, self._reference.x)
        return outputs - outputs.mean(-1, keepdim=True) if outputs.shape[-1] > 1 else outputs

    def extract(self, block: Tensor) -> UpdateFeatures:
        """Return the features of the updates in the rows of `block`, which is not modified."""
        size = self._parameter_size
        norms = torch.linalg.vector_norm(block[:, :size], dim=1)
        units = (block / norms[:, None]).nan_to_num_(0, 0, 0)
        units[:, size:] = 0
        directions, randomised = self.sketcher.sketch_with_random_signs(units)
        derivatives = self._predict(self._weights.add(units, alpha=self._step)) - self._outputs
        derivatives /= self._step
        shared = (1 - _SHARED_CHANGE_WEIGHT) * derivatives.mean(1, keepdim=True)
        output_sketches = self._output_sketcher((derivatives - shared).flatten(1))
        magnitudes = units.abs_()
        return UpdateFeatures(
            norms=norms,
            directions=directions,
            randomised=randomised,
            output_directions=normalise(output_sketches),
            log_lengths=(norms * output_sketches.norm(dim=1)).nan_to_num().add(EPSILON).log(),
            confusion=self._confusion.compute(derivatives),
            reversal=self._compute_reversal(block),
            uniformity=1 / (magnitudes.sum(1) * magnitudes.pow_(3).sum(1)).clamp(min=EPSILON),
        )

    def _compute_reversal(self, block: Tensor) -> Tensor:
        """Return minus the slope of each updated regression on the current one, or NaN for classes.

        Targets from a narrow range flatten the predictions, but only wrong ones reverse them.
        """
        if not self._reference.y.is_floating_point():
            return block.new_full([len(block)], torch.nan)
        current = self._outputs.flatten() - self._outputs.mean()
        updated = self._predict(self._weights + block).flatten(1)
        return -(updated @ current) / (current @ current).clamp(min=EPSILON)
