"""Sets a test's limits from its null distribution, and puts every statistic on one scale."""

import math
from dataclasses import dataclass

from torch import Tensor

from coordinator.policies.measurements import EPSILON

# Upper-tail z-scores of the honest probes: 3% lie beyond the first, and 3e-5 beyond the second.
PAY_Z = 1.9
STRIKE_Z = 4.0
# Where the tail is heavier than that, the limit for pay is this quantile.
PAY_QUANTILE = 0.97
# Noise has a z-score of about 0, and rarely exceeds this. No higher score is ever required.
MAX_REQUIRED_Z = 5.0
# A smaller cosine with the model's displacement is within a loss's non-convexity.
_MIN_DESCENT = 0.03


@dataclass(frozen=True)
class Limits:
    """A statistic beyond `pay` withholds pay, and one beyond `strike` can earn a strike."""

    pay: float
    strike: float

    def standardise(self, values: Tensor) -> Tensor:
        """Return `values` on the scale where `pay` is 0 and `strike` is 1."""
        return (values - self.pay) / (self.strike - self.pay)


INACTIVE = Limits(math.nan, math.nan)


def fit_upper_limits(null: Tensor, lowest: Limits, quantile: float = PAY_QUANTILE) -> Limits:
    """Return the limits of a half-normal fit to the values of `null` above their median.

    The limit for pay is at least the `quantile` of `null`. Neither it nor its distance to the other
    is below that of `lowest`.
    """
    median = null.nanquantile(0.5)
    deviation = float((2 * (null - median).clamp(min=0).square().nanmean()).sqrt())
    pay = max(float(median) + PAY_Z * deviation, float(null.nanquantile(quantile)), lowest.pay)
    min_gap = lowest.strike - lowest.pay + EPSILON
    return Limits(pay, max(float(median) + STRIKE_Z * deviation, pay + min_gap))


def fit_z_limits(null: Tensor, margin: float = 2) -> Limits:
    """Return the lower limits for a z-score against noise, at most half the lowest in `null`.

    Where the probes are near noise themselves, only an exact copy is beyond that for a strike.
    """
    lowest = float(null.nan_to_num(math.inf).min())
    pay = min(MAX_REQUIRED_Z, lowest / 2, lowest - margin)
    return Limits(pay, MAX_REQUIRED_Z / 2 - 2 * (MAX_REQUIRED_Z - pay))


def fit_ascent_limits(null: Tensor) -> Limits:
    """Return the limits for a secant test, which is inactive unless `null` clearly descends."""
    descent = -float(null.nanmean())
    deviation = float((null + descent).square().nanmean().sqrt())
    return (
        Limits(descent / 5, descent / 2) if descent > max(_MIN_DESCENT, deviation / 2) else INACTIVE
    )
