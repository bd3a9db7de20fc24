"""Detects inputs in another unit than the sponsor's, whose updates would be judged as poisoning."""

import math
from collections.abc import Sequence

import numpy as np

from fl_core.data.samples import Array
from fl_core.data.schema import (
    CLIP_DEVIATIONS,
    ArraySchema,
    NumberSchema,
    Schema,
)

_SAMPLED_ROW_COUNT = 1000
INCONCLUSIVE_COUNT = 10  # Of rows or distinct values. This many or fewer are no evidence.
# Square feet against square metres differ by 10.8, and months against years by 12.
_UNIT_MISMATCH_RATIO = 8
_MIN_MEDIAN_SHIFT = 1.5  # In deviations.
_MAX_SCALE_RATIO = 50
_ZERO_TOLERANCE = 1e-4  # In deviations, for the rounding of float32.


def _is_in_other_unit(column: Array, number: NumberSchema) -> bool:
    scaled = column[~np.isnan(column)]
    if len(scaled) <= INCONCLUSIVE_COUNT:
        return False
    median, distinct_count = float(np.median(scaled)), len(np.unique(scaled))
    actual, expected = abs(number.mean + median * number.deviation), abs(number.mean)
    # Flags and small counts have no unit, and a client may hold just their rare values.
    if np.mean(np.abs(scaled) == CLIP_DEVIATIONS) > 0.5:
        return distinct_count > 1 or expected > number.deviation / 2
    if distinct_count <= INCONCLUSIVE_COUNT or abs(median) < _MIN_MEDIAN_SHIFT:
        return False
    # Zero is the same in every unit, and some sites write it for a value that was not measured.
    if actual < _ZERO_TOLERANCE * number.deviation and np.mean(scaled == median) > 0.5:
        return False
    if number.log:
        return abs(actual - expected) > math.log(_UNIT_MISMATCH_RATIO)
    is_too_large = actual > _UNIT_MISMATCH_RATIO * expected and abs(median) > 2 * _MIN_MEDIAN_SHIFT
    return is_too_large or actual * _UNIT_MISMATCH_RATIO < expected


def sample_rows(x: Array) -> Array:
    """Return evenly spaced rows of `x`, enough to estimate its scale."""
    return x[:: len(x) // (_SAMPLED_ROW_COUNT + 1) + 1]


def compute_spread_ratio(x: Array, deviations: Sequence[float]) -> float:
    """Return the median ratio of the deviations of the varying channels of `x` to `deviations`."""
    channels = np.ma.masked_invalid(x.reshape(len(x), len(deviations), -1))
    ratios = channels.std(axis=(0, 2), dtype=float).filled(0) / deviations
    return float(np.median(ratios[ratios > 0])) if ratios.any() else 1


def _is_on_other_scale(x: Array, arrays: ArraySchema) -> bool:
    ratio = compute_spread_ratio(x, arrays.deviation)
    return len(x) > INCONCLUSIVE_COUNT and not 1 / _MAX_SCALE_RATIO < ratio < _MAX_SCALE_RATIO


def detect_unit_mismatch(x: Array, schema: Schema) -> str | None:
    """Describe an input in `x`, from `extract_inputs`, whose unit differs from that of `schema`.

    Return None if there is none.
    """
    x = sample_rows(x)
    if schema.arrays and _is_on_other_scale(x, schema.arrays):
        return "x seems to be on another scale than the sponsor's"
    if table := schema.table:
        for index, name in enumerate(table.number_columns):
            if _is_in_other_unit(x[:, index], table.numbers[name]):
                return f"{name} seems to be in another unit than the sponsor's"
    return None
