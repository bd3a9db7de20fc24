"""Probes: clients that the coordinator simulates on its validation set, to calibrate the tests.

The validation set is split into two folds, and a probe draws its rows from one. A test that was
fitted on one fold's probes is calibrated on the other's, which it has no row in common with.
"""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from numpy.random import RandomState
from torch import Tensor

from coordinator.policies.base import Round
from fl_core.data.samples import Samples
from fl_core.engine import TrainingJob
from fl_core.seeds import create_generator, derive_seed
from fl_core.task import MIN_SAMPLES

FOLD_COUNT = 2
# These honest probes keep their rows, so they have a history. No client has such an id.
TRACKED_PROBE_IDS = (-1, -2, -3)
_TRACKED_ROW_COUNTS = (128, 128, MIN_SAMPLES)
MAX_ROW_COUNT = 1024
MAX_STEP_COUNT = 64
# A dishonest probe with fewer rows would teach the discriminant that small clients are dishonest.
MIN_DISHONEST_ROW_COUNT = 48
# A regression's classes are this many quantiles of its target.
REGRESSION_CLASS_COUNT = 10

# The Dirichlet concentrations of a probe's class mix: IID, skewed, and nearly one class.
_CONCENTRATIONS = (100, 1, 0.3, 0.02)
# The probability of each variation of an honest probe.
_VARIATION_RATE = 0.25
_MIMIC_RATE = 0.5
_HONEST_LABEL_NOISE = 0.1
_MISSING_FEATURE_RATE = 0.15
_FEATURE_SHIFT = 0.5  # In standard deviations.


class ProbeKind(IntEnum):
    HONEST = 0
    WRONG_LABELS = 1
    SYNTHETIC = 2


_KIND_CYCLE = (
    *[ProbeKind.HONEST, ProbeKind.WRONG_LABELS] * 3,
    ProbeKind.HONEST,
    ProbeKind.SYNTHETIC,
)


@dataclass(frozen=True)
class Probe:
    """A simulated client's training job. Its rows are all in `fold`."""

    kind: ProbeKind
    fold: int
    job: TrainingJob


def get_class_indices(y: Tensor, bin_count: int = REGRESSION_CLASS_COUNT) -> Tensor:
    """Return the labels `y` unchanged, or each regression target's quantile among `bin_count`."""
    if not y.is_floating_point():
        return y
    return y.argsort(stable=True).argsort() * bin_count // len(y)


def _create_rng(seed: int) -> RandomState:
    """NumPy guarantees only this generator's streams across releases, which a replay needs."""
    return RandomState(divmod(seed, 1 << 32))


class ProbeSampler:
    """Draws the probes of `round_`. A probe's rows depend only on the secret and its index."""

    def __init__(self, round_: Round) -> None:
        self._round = round_
        self._validation = round_.validation.to(torch.device("cpu"))
        self._classes = get_class_indices(self._validation.y).numpy()
        order = self._classes.argsort(kind="stable")
        self._folds = [order[fold::FOLD_COUNT] for fold in range(FOLD_COUNT)]
        self._outputs = self._predict(self._validation.x)
        config = round_.training_config
        affordable_count = MAX_STEP_COUNT * config.batch_size // config.epochs
        self._max_row_count = min(max(affordable_count, *_TRACKED_ROW_COUNTS), MAX_ROW_COUNT)

    def _predict(self, x: Tensor) -> Tensor:
        return self._round.engine.logits(self._round.weights[None], x)[0].cpu()

    def sample_probe(self, index: int) -> Probe:
        """Return the probe with `index`. Consecutive indices cover every fold, kind and skew."""
        seed = derive_seed(self._round.secret, "probe", index)
        rng, generator = _create_rng(seed), create_generator(seed, "features")
        fold, position = index % FOLD_COUNT, index // FOLD_COUNT
        cycle, slot = divmod(position, len(_KIND_CYCLE))
        kind = _KIND_CYCLE[slot]
        concentration = _CONCENTRATIONS[(cycle + slot // 2) % len(_CONCENTRATIONS)]
        is_honest = kind == ProbeKind.HONEST
        if not is_honest:  # One class with wrong labels is close to another with true ones.
            concentration = max(concentration, _CONCENTRATIONS[-2])
        min_count = MIN_SAMPLES if is_honest else MIN_DISHONEST_ROW_COUNT
        log_count = rng.uniform(math.log(min_count / 2), math.log(self._max_row_count))
        rows = self._sample_rows(
            rng,
            fold,
            concentration,
            max(round(math.exp(log_count)), min_count),
            is_converged=is_honest and rng.random() < _VARIATION_RATE,
        )
        is_classification = not self._validation.y.is_floating_point()
        if is_honest and is_classification and concentration >= 1 and rng.random() < _MIMIC_RATE:
            rows = self._mimic_class_mix(rows, fold, rng)
        x, y = self._validation.x[rows], self._validation.y[rows]
        if is_honest and y.is_floating_point() and concentration < 1 and rng.random() < 0.5:
            # A fold has few rows in a narrow range of targets, but a client may have many.
            x = self._validation.x[self._sample_rows(rng, fold, _CONCENTRATIONS[0], len(y))]
        if kind == ProbeKind.SYNTHETIC:
            x = _synthesize_inputs(x, generator)
            y = self._label_with_model(x, generator)
        elif rng.random() < _VARIATION_RATE:
            x = _shift_features(x, generator)
        if kind == ProbeKind.WRONG_LABELS:
            y = self._corrupt_labels(y, rng)
        elif is_honest and rng.random() < _VARIATION_RATE:
            y = self._randomise_labels(y, rng.uniform(0, _HONEST_LABEL_NOISE), rng)
        job = TrainingJob(Samples(x, y), derive_seed(seed, "train", self._round.number))
        return Probe(kind, fold, job)

    def sample_tracked_job(self, probe_id: int) -> TrainingJob:
        """Return this round's job of the honest probe `probe_id`, whose rows never change."""
        seed = derive_seed(self._round.secret, "tracked probe", probe_id)
        index, rng = TRACKED_PROBE_IDS.index(probe_id), _create_rng(seed)
        rows = self._sample_rows(rng, 1, _CONCENTRATIONS[index], _TRACKED_ROW_COUNTS[index])
        return TrainingJob(self._validation[rows], derive_seed(seed, "train", self._round.number))

    def _sample_rows(
        self,
        rng: RandomState,
        fold: int,
        concentration: float,
        count: int,
        *,
        is_converged: bool = False,
    ) -> Tensor:
        """Return a Bayesian bootstrap of `count` rows from `fold`, with skewed classes."""
        rows = self._folds[fold]
        shares = rng.dirichlet(np.full(self._classes.max() + 1, concentration)) + 1e-12
        weights = shares[self._classes[rows]] * rng.exponential(size=len(rows))
        if is_converged:  # The model has fitted a long-standing member's rows.
            errors = self._compute_errors()[rows]
            weights = weights * np.where(errors <= errors.mean(), 1, 1e-3)
        return torch.from_numpy(rng.choice(rows, count, p=weights / weights.sum()))

    def _mimic_class_mix(self, rows: Tensor, fold: int, rng: RandomState) -> Tensor:
        """Return as many rows of `fold`, with the class mix that wrong labels would give `rows`.

        Without such honest probes, the discriminant would take that mix alone for evidence.
        """
        wrong_labels = self._corrupt_labels(self._validation.y[rows], rng).numpy()
        candidates, class_count = self._folds[fold], self._outputs.shape[1]
        classes = self._classes[candidates]
        counts = np.bincount(wrong_labels, minlength=class_count) + 1e-9
        weights = counts[classes] / np.bincount(classes)[classes]
        return torch.from_numpy(rng.choice(candidates, len(rows), p=weights / weights.sum()))

    def _compute_errors(self) -> np.ndarray:
        outputs, y = self._outputs, self._validation.y
        errors = (outputs[:, 0] - y).abs() if y.is_floating_point() else outputs.argmax(1) != y
        return errors.float().nan_to_num().numpy()

    def _randomise_labels(self, y: Tensor, rate: float, rng: RandomState) -> Tensor:
        """Return `y`, with the fraction `rate` replaced by the labels of random validation rows."""
        donors = torch.from_numpy(rng.randint(len(self._validation), size=len(y)))
        return y.where(torch.from_numpy(rng.random(len(y)) >= rate), self._validation.y[donors])

    def _corrupt_labels(self, y: Tensor, rng: RandomState) -> Tensor:
        """Return `y` with all labels shifted or negated, or with many of them replaced."""
        class_count, choice = self._outputs.shape[1], rng.random()
        if y.is_floating_point():
            return -y if choice < 0.75 else self._randomise_labels(y, 1, rng)
        if choice < 0.5:
            shift = 1 if rng.random() < 0.5 else int(rng.randint(1, class_count))
            return (y + shift) % class_count
        replacements = rng.randint(class_count, size=len(y) if choice < 0.75 else 1)
        rate = 0.7 if choice < 0.75 else 0.4
        return y.where(torch.from_numpy(rng.random(len(y)) >= rate), torch.from_numpy(replacements))

    def _label_with_model(self, x: Tensor, generator: torch.Generator) -> Tensor:
        outputs = self._predict(x)
        if self._validation.y.is_floating_point():
            return outputs[:, 0] + 0.5 * torch.randn(len(x), generator=generator)
        return outputs.argmax(1)


def _shift_features(x: Tensor, generator: torch.Generator) -> Tensor:
    """Return `x` as another site might record it: offset, rescaled, and with features missing."""
    if not x.is_floating_point():
        return x
    # A table's columns change separately, and an image's or a series' channels.
    shape = x.shape[1], *[1] * (x.dim() - 2)
    log_gains, offsets = _FEATURE_SHIFT * torch.randn(2, *shape, generator=generator)
    shifted = x * torch.exp(log_gains / 2)
    if x.dim() > 2:
        return shifted.addcmul(offsets, x.std())
    is_missing = torch.rand(shape, generator=generator) < _MISSING_FEATURE_RATE
    return shifted.addcmul(offsets, x.std(0)).masked_fill(is_missing, 0)


def _synthesize_inputs(x: Tensor, generator: torch.Generator) -> Tensor:
    """Return noise with the shape and range of `x`. Zero tokens are padding, and are kept."""
    if x.is_floating_point():
        return x.mean() + x.std() * torch.randn(x.shape, generator=generator)
    tokens = torch.randint(int(x.max()) + 1, x.shape, generator=generator, dtype=x.dtype)
    return tokens.masked_fill(x == 0, 0)
