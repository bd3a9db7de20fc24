"""The tests of what an update was trained on: wrong labels, or synthetic inputs."""

from torch import Tensor

from coordinator.policies.guard.discriminant import Discriminant
from coordinator.policies.guard.discriminant.kernel import DirectionKernel
from coordinator.policies.guard.features import UpdateFeatures
from coordinator.policies.guard.limits import INACTIVE, PAY_QUANTILE, Limits, fit_upper_limits
from coordinator.policies.guard.probe_pool import ProbePool
from coordinator.policies.guard.probes import ProbeKind

# The lowest limits of each test. A discriminant's unit is the score of a typical dishonest probe.
LOWEST_LIMITS = {
    "mislabelling": Limits(0.2, 0.7),
    "harm": Limits(0.4, 0.8),
    "synthesis": Limits(0.72, 1.6),
    "confusion": Limits(3.5, 6.5),
    "reversal": Limits(0.1, 0.4),
}
# `harm` exceeds `mislabelling` by at most this, since a length alone is no evidence.
_MAX_LENGTH_EVIDENCE = 0.5
_SHORT_QUANTILE = 0.05
# Beyond this, noise resembles the real inputs, as in some tables.
_MAX_SYNTHESIS_LIMIT = 1
# Self-labelling sharpens the model as a converged client does, and few probes are converged.
_QUANTILES = {"synthesis": 0.99}


class LabelTests:
    """The discriminants and limits that the probes in `pool` give."""

    def __init__(self, pool: ProbePool) -> None:
        self._kernel = DirectionKernel(pool)
        similarities, is_honest = self._kernel.among_probes, pool.kinds == ProbeKind.HONEST
        self._discriminants = {
            "mislabelling": Discriminant(pool, similarities, ProbeKind.WRONG_LABELS),
            "harm": Discriminant(pool, similarities, ProbeKind.WRONG_LABELS, uses_length=True),
            "synthesis": Discriminant(pool, similarities, ProbeKind.SYNTHETIC),
        }
        nulls = {name: discriminant.null for name, discriminant in self._discriminants.items()}
        nulls |= {"confusion": pool.confusion[is_honest], "reversal": pool.reversal[is_honest]}
        self._limits = {
            name: fit_upper_limits(null, LOWEST_LIMITS[name], _QUANTILES.get(name, PAY_QUANTILE))
            for name, null in nulls.items()
        }
        if pool.reversal.isnan().all():  # With classes, a length adds false positives and no power.
            self._limits["harm"] = INACTIVE
        if self._limits["synthesis"].pay >= _MAX_SYNTHESIS_LIMIT:
            self._limits["synthesis"] = INACTIVE
        self._short_log_length = pool.log_lengths[is_honest].quantile(_SHORT_QUANTILE)

    def compute_signals(self, features: UpdateFeatures) -> dict[str, Tensor]:
        """Return each test's standardised statistic for the updates with `features`."""
        similarities = self._kernel.compute(features)
        values = {
            name: discriminant.score(similarities, features.log_lengths)
            for name, discriminant in self._discriminants.items()
        }
        values |= {"confusion": features.confusion, "reversal": features.reversal}
        # Far below the honest probes' lengths, their directions excuse nothing.
        shortness = (self._short_log_length - features.log_lengths).clamp(0, 1)
        allowance = self._limits["mislabelling"].pay - LOWEST_LIMITS["mislabelling"].pay
        values["mislabelling"] += shortness * allowance
        signals = {name: self._limits[name].standardise(value) for name, value in values.items()}
        signals["harm"] = signals["harm"].minimum(signals["mislabelling"] + _MAX_LENGTH_EVIDENCE)
        return signals
