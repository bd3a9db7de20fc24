"""Draws the simulated clients' rows from the sponsor's test data, which no policy sees."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from fedchain.calibration.plan import LARGE_CLIENT_FACTOR
from fl_core.data.samples import Array, Dataset, RawData, Samples
from fl_core.task import MIN_SAMPLES

TYPICAL = "typical"
# Drawing one client sorts all rows several times.
MAX_TEST_ROWS = 30_000

# A client has at most this fraction of the rows, or two would look like copies of each other.
_MAX_ROW_FRACTION, _MAX_LARGE_ROW_FRACTION = 1 / 4, 2 / 5
_CANDIDATE_COUNT = 16
_TARGET_BIN_COUNT = 2  # A regression's one-class client has only high or only low targets.
_DIRICHLET_ALPHA = 0.5
_SHIFT_DEVIATIONS = 0.25


@dataclass(frozen=True)
class ClientData:
    """A client's rows. With `later_rows`, it switches to those halfway through the run."""

    rows: Array
    later_rows: Array | None = None
    offset: torch.Tensor | None = None
    """Added to each encoded input."""

    def load_samples(self, dataset: Dataset, test: RawData, is_second_half: bool) -> Samples:
        """Return its rows of `test`, encoded by `dataset`, in the run's first or second half."""
        rows = self.later_rows if is_second_half and self.later_rows is not None else self.rows
        samples = dataset.to_samples(test[rows])
        return samples if self.offset is None else Samples(samples.x + self.offset, samples.y)


def limit_test_rows(test: RawData, has_classes: bool) -> RawData:
    """Return `test`, or a stratified sample of it if it exceeds `MAX_TEST_ROWS`.

    If it `has_classes`, the first row of each is added to the sample.
    """
    if len(test) <= MAX_TEST_ROWS:
        return test
    rows = test.y.argsort(kind="stable")[:: math.ceil(len(test) / MAX_TEST_ROWS)]
    if has_classes:
        rows = np.union1d(rows, np.unique(test.y, return_index=True)[1])
    return test[rows]


def get_max_client_rows(row_count: int) -> int:
    """Return the size of a typical client that `row_count` test rows allow."""
    return max(int(row_count * _MAX_ROW_FRACTION), MIN_SAMPLES)


def get_max_federation_size(row_count: int) -> float:
    """Return the most clients in one federation. With a small `row_count`, they share no row."""
    return math.inf if row_count * _MAX_ROW_FRACTION >= MIN_SAMPLES else row_count // MIN_SAMPLES


def list_honest_kinds(row_count: int) -> list[str]:
    """Return the kinds that honest clients cycle through, given `row_count` test rows."""
    kinds = ["small", "one-class", "label-skewed", "feature-shifted", *[TYPICAL] * 3]
    has_spare_rows = math.isinf(get_max_federation_size(row_count))
    return ["large", "changed-file", *kinds] if has_spare_rows else kinds


class RowSampler:
    """Draws one federation's clients from `test`, with `client_rows` rows for a typical one.

    Two clients share about a quarter of their rows at most, and no row of a rare class, since one
    such row can dominate an update.
    """

    def __init__(
        self, dataset: Dataset, test: RawData, client_rows: int, rng: np.random.Generator
    ) -> None:
        self._dataset, self._test, self._client_rows, self._rng = dataset, test, client_rows, rng
        self._strata = test.y.astype(np.int64)
        if not dataset.form.classes:
            ranks = test.y.argsort(kind="stable").argsort()
            self._strata = ranks * _TARGET_BIN_COUNT // len(test)
        self._counts = np.bincount(self._strata)
        is_rare = self._counts < min(MIN_SAMPLES, len(test) / (4 * len(self._counts)))
        is_disjoint = math.isfinite(get_max_federation_size(len(test)))
        self._is_exclusive = is_rare[self._strata] | is_disjoint
        self._drawn_masks = np.zeros((1, len(test)), bool)

    def draw_client(self, kind: str, required_class: int | None = None) -> ClientData:
        """Return a client of `kind`, with a row of `required_class` if one is left."""
        size, counts, rng = self._client_rows, self._counts, self._rng
        if kind == "small":
            size = MIN_SAMPLES
        elif kind == "large":
            size = min(LARGE_CLIENT_FACTOR * size, int(len(self._test) * _MAX_LARGE_ROW_FRACTION))
        elif kind == "one-class":
            label = rng.choice(np.flatnonzero(counts >= min(2 * MIN_SAMPLES, int(counts.max()))))
            size = max(min(size, int(counts[label]) // 2), MIN_SAMPLES)
            return ClientData(self._draw_rows(size, 1000.0 * (self._strata == label)))
        elif kind == "label-skewed":
            shares = rng.dirichlet(np.full(len(counts), _DIRICHLET_ALPHA))
            return ClientData(self._draw_rows(size, np.log(shares + 1e-9)[self._strata]))
        elif kind == "feature-shifted":
            return self._draw_shifted_client()
        elif kind == "changed-file":
            return ClientData(self._draw_rows(size), self._draw_rows(size))
        return ClientData(self._draw_rows(size, required_class=required_class))

    def _draw_shifted_client(self) -> ClientData:
        """Return a client that favours one side of a feature, and has biased measurements."""
        inputs = self._test.x.reshape(len(self._test), -1)
        feature = np.nan_to_num(inputs[:, self._rng.integers(inputs.shape[1])].astype(float))
        rows = self._draw_rows(self._client_rows, 1.0 * (feature > np.median(feature)))
        x = self._dataset.encode(self._test.x[rows])
        if not x.is_floating_point():
            return ClientData(rows)
        # Each column of a table has its own bias. An image has one, or it would be a watermark.
        shape = x.shape[1:] if x.dim() == 2 else ()
        signs = torch.tensor(self._rng.choice([-1.0, 1.0], shape), dtype=x.dtype)
        deviations = x.std(0) * (x != x.round()).any(0) if shape else x.std()
        return ClientData(rows, offset=_SHIFT_DEVIATIONS * deviations * signs)

    def _draw_rows(
        self, size: int, log_weights: Array | float = 0.0, required_class: int | None = None
    ) -> Array:
        """Return the weighted sample, of several, that overlaps least with an earlier client."""
        available = np.flatnonzero(~(self._is_exclusive & self._drawn_masks.any(0)))
        class_limits = np.maximum(self._counts // 2, MIN_SAMPLES)

        def draw_candidate() -> Array:
            keys = (log_weights + self._rng.gumbel(size=len(self._test)))[available]
            rows: Array = available[np.argsort(-keys)]
            strata = self._strata[rows]
            priorities = np.ones(len(rows))
            for label in np.flatnonzero(class_limits < size):
                priorities[np.flatnonzero(strata == label)[class_limits[label] :]] = 2
            priorities[np.flatnonzero(strata == required_class)[:1]] = 0
            return rows[np.argsort(priorities, kind="stable")[:size]]

        def compute_overlap(rows: Array) -> float:
            shared_counts = self._drawn_masks[:, rows].sum(1)
            return float((shared_counts / np.sqrt(drawn_sizes)).max())

        drawn_sizes = self._drawn_masks.sum(1).clip(1)
        rows = min((draw_candidate() for _ in range(_CANDIDATE_COUNT)), key=compute_overlap)
        mask = np.isin(np.arange(len(self._test)), rows)
        self._drawn_masks = np.vstack([self._drawn_masks, mask])
        return rows
