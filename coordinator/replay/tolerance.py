"""The tolerances of a replay, since other thread counts and devices round differently."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from coordinator.policies.base import Evidence

RELATIVE_TOLERANCE = 0.02
# Near zero, a measurement's rounding error is large relative to its value.
ABSOLUTE_TOLERANCE = 0.005
# The step's relative tolerance is this fraction of one update's share, and at least the minimum.
STEP_TOLERANCE_PER_UPDATE = 0.1
MIN_STEP_TOLERANCE = 0.002
_EXACT_TOLERANCE = 1e-9

# Training can amplify rounding errors without bound. Perturbing the weights measures how much.
PERTURBATION_SCALE = 1e-6
PERTURBATION_COUNT = 8
PERTURBATION_MARGIN = 8
# A difference of this many tolerances could hide tampering, even where rounding can explain it.
MAX_TOLERANCE_MULTIPLE = 5

Memory = dict[str, Tensor]
ValueKey = tuple[Literal["signal", "step", "memory"], int, str]
"""The kind, the row of a signal, and the name."""

STEP: ValueKey = ("step", 0, "")


@dataclass(frozen=True)
class RoundValues:
    """A round's results, as stored in the archive or as replayed."""

    evidence: list[Evidence]
    step: Tensor
    memory: Memory

    def flatten(self) -> dict[ValueKey, float | Tensor]:
        """Return the step, every signal and every memory tensor in one dict."""
        values: dict[ValueKey, float | Tensor] = {STEP: self.step}
        for row, signals in enumerate(self.evidence):
            values |= {("signal", row, name): value for name, value in signals.items()}
        return values | {("memory", 0, key): tensor for key, tensor in self.memory.items()}


def _compute_norm(values: Tensor) -> float:
    return float(values.double().nan_to_num(0, 0, 0).norm())


def compute_distance(first: float | Tensor | None, second: float | Tensor | None) -> float:
    """Return the L2 distance of `first` and `second`, or inf if their types or shapes differ.

    NaN equals NaN.
    """
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return math.inf
        first, second = first.cpu().double(), second.cpu().double()
        is_same = (first == second) | (first.isnan() & second.isnan())
        distance = float(torch.where(is_same, 0, first - second).norm())
    elif isinstance(first, int | float) and isinstance(second, int | float):
        is_equal = first == second or (math.isnan(first) and math.isnan(second))
        distance = 0 if is_equal else abs(first - second)
    else:
        distance = math.inf
    return math.inf if math.isnan(distance) else distance


def is_same_memory(first: Memory, second: Memory) -> bool:
    """Return whether `first` and `second` have the same keys and exactly equal tensors."""
    return not any(compute_distance(first.get(key), second.get(key)) for key in first | second)


def find_changed_keys(before: Memory, after: Memory) -> set[str]:
    """Return the keys of `after` that are new or changed since `before`, on any devices."""
    return {
        key for key in after if key not in before or not before[key].cpu().equal(after[key].cpu())
    }


def iter_tolerances(
    expected: RoundValues,
    weights: Tensor,
    measured_keys: set[str],
    decisive_rows: set[int],
    asks: Collection[str] = (),
) -> Iterator[tuple[ValueKey, float]]:
    """Yield the tolerance for each value in `expected`, a round that started from `weights`.

    Memory outside `measured_keys` follows from stored numbers alone, and must be equal. So must
    integers, and the signed reports in `asks`. In `decisive_rows` the stored signals give another
    verdict, so there is no absolute tolerance.
    """
    share = max(STEP_TOLERANCE_PER_UPDATE / max(len(expected.evidence), 1), MIN_STEP_TOLERANCE)
    yield (
        STEP,
        share * _compute_norm(expected.step)
        + torch.finfo(weights.dtype).eps * _compute_norm(weights),
    )
    for row, signals in enumerate(expected.evidence):
        for name, value in signals.items():
            floor = 0 if row in decisive_rows else ABSOLUTE_TOLERANCE
            limit = max(RELATIVE_TOLERANCE * abs(value), floor)
            is_exact = name == "client" or name in asks or not math.isfinite(value)
            yield ("signal", row, name), 0 if is_exact else limit
    for key, tensor in expected.memory.items():
        if key in measured_keys and tensor.is_floating_point():
            limit = RELATIVE_TOLERANCE * _compute_norm(tensor) + ABSOLUTE_TOLERANCE
        else:
            limit = _EXACT_TOLERANCE * _compute_norm(tensor)
        yield ("memory", 0, key), limit


def _select_exceeding(
    distances: dict[ValueKey, float], limits: dict[ValueKey, float]
) -> dict[ValueKey, float]:
    return {key: distance for key, distance in distances.items() if distance > limits.get(key, 0)}


def mask_rounding_errors(difference: Tensor, weights: Tensor, model: Tensor) -> Tensor:
    """Return `difference`, with zeros where it is within an ulp of `weights` or `model`.

    The test is per coordinate, so that one huge weight does not widen the others' tolerance.
    """
    ulp = torch.finfo(weights.dtype).eps * weights.abs().maximum(model.abs())
    return difference.masked_fill(difference.abs() <= ulp, 0)


def find_differences(
    stored: RoundValues,
    expected: RoundValues,
    tolerances: dict[ValueKey, float],
    run_perturbed: Callable[[int], RoundValues],
) -> tuple[dict[ValueKey, float], dict[ValueKey, float]]:
    """Return the distances of `stored` from `expected` that exceed `tolerances`, in two groups.

    The first are mismatches. The second are within the sensitivity that `run_perturbed(seed)`
    shows.
    """
    expected_values, stored_values = expected.flatten(), stored.flatten()
    distances = {
        key: compute_distance(stored_values.get(key), expected_values.get(key))
        for key in expected_values | stored_values
    }
    distances = all_distances = _select_exceeding(distances, tolerances)
    for seed in range(PERTURBATION_COUNT):
        if not distances:
            break
        perturbed_values = run_perturbed(seed).flatten()
        limits = {
            key: tolerances[key]
            + PERTURBATION_MARGIN
            * compute_distance(perturbed_values.get(key), expected_values[key])
            for key in distances.keys() & expected_values.keys()
        }
        distances = _select_exceeding(distances, limits)
    return distances, {
        key: distance for key, distance in all_distances.items() if key not in distances
    }


def perturb_weights(weights: Tensor, seed: int) -> Tensor:
    """Return `weights` with small multiplicative Gaussian noise from `seed`."""
    noise = torch.randn(len(weights), generator=torch.Generator().manual_seed(seed))
    return weights * (1 + PERTURBATION_SCALE * noise.to(weights.device))
