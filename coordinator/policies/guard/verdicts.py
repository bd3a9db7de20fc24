"""Decides a verdict from an update's signals and its client's running statistics.

A signal above 0 is beyond its test's limit for pay, and above 1 beyond that for a strike. It is NaN
if the test is inactive. When in doubt, pay is withheld and no strike is given.
"""

import math
from dataclasses import astuple, dataclass, field
from typing import Self

from coordinator.policies.base import Evidence, Judgement, accept, reject, suspect
from fl_ledger.contract.reasons import Reason

# The tests that are averaged over a client's updates. The first that fails gives the reason.
AVERAGED_TESTS = {
    "noise": Reason.NO_DATA,
    "twin": Reason.TWIN,
    "stale": Reason.STALE,
    "harm": Reason.WRONG_LABELS,
    "mislabelling": Reason.WRONG_LABELS,
    "confusion": Reason.WRONG_LABELS,
    "reversal": Reason.WRONG_LABELS,
    "synthesis": Reason.NO_DATA,
}
# These do not depend on which probes were drawn, so a good average does not excuse one failure.
_EXACT_TESTS = frozenset({"noise", "twin", "stale"})

# Below this norm relative to the weights, rounding makes an honest update look like noise.
_NEGLIGIBLE_SIZE = 1e-5
_DECAY = 0.7
# The average takes signals within this range, so that no single round dominates it.
_MIN_SIGNAL, _MAX_SIGNAL = -0.5, 2.0
# A signal over the first is unpaid whatever the average, and one under the second is paid.
_CLEAR_FAILURE, _CLEAR_PASS = 0.5, -0.25
# After so many paid updates in a row, a small drift of the probes is no new evidence.
_ESTABLISHED_STREAK, _ESTABLISHED_MEAN = 3, 0.25
# The levels of the cumulative sum of `ascent`. A record of descent outweighs a change of data.
_MIN_ASCENT, _REJECT_ASCENT, _STRIKE_ASCENT = -3, 0.9, 2.5
_NEW_ASCENT_PER_STRIKE = 0.5
# A closer cosine repeats one observation, and where the loss is concave, an honest one can ascend.
_MAX_REPETITION = 0.98


@dataclass
class ClientStatistics:
    """What guard remembers of a client's earlier signals."""

    weight: float = 0
    """The exponentially decayed count of updates."""
    paid_streak: float = 0
    ascent: float = 0
    is_inverted: float = 0
    is_ascending: float = 0
    step_count: float = 0
    """The number of times that the model had changed by the client's last update."""
    means: list[float] = field(default_factory=lambda: [0.0] * len(AVERAGED_TESTS))

    @classmethod
    def from_values(cls, values: list[float]) -> Self:
        """Return the statistics that `to_values` returned as `values`."""
        weight, paid_streak, ascent, is_inverted, is_ascending, step_count, *means = values
        return cls(weight, paid_streak, ascent, is_inverted, is_ascending, step_count, means)

    def to_values(self) -> list[float]:
        """Return the fields as a flat list."""
        *scalars, means = astuple(self)
        return [*scalars, *means]


def _clip(value: float, low: float, high: float) -> float:
    return low if math.isnan(value) else min(max(value, low), high)


def _judge_averages(row: Evidence, statistics: ClientStatistics) -> list[Judgement]:
    judgements = []
    statistics.weight = _DECAY * statistics.weight + 1
    for index, (name, reason) in enumerate(AVERAGED_TESTS.items()):
        signal = _clip(row[name], _MIN_SIGNAL, _MAX_SIGNAL)
        statistics.means[index] += (signal - statistics.means[index]) / statistics.weight
        mean, limit = statistics.means[index], 0 if name in _EXACT_TESTS else _CLEAR_FAILURE
        max_mean = _ESTABLISHED_MEAN * (statistics.paid_streak >= _ESTABLISHED_STREAK)
        if min(signal, mean) > 1:
            judgements.append(suspect(reason))
        elif signal > (_CLEAR_PASS if mean > max_mean else limit):
            judgements.append(reject(reason))
    return judgements


def _judge_ascent(row: Evidence, statistics: ClientStatistics) -> list[Judgement]:
    """Only `ascent` is new in each round. The others compare with old updates, and only confirm."""
    # An inversion fades as the client's history fills with inverted updates.
    is_inverted = row["inversion"] > (_MIN_SIGNAL if statistics.is_inverted else 0)
    statistics.is_inverted = float(is_inverted)
    if not math.isnan(row["ascent"]):
        total = statistics.ascent + _clip(row["ascent"], -2, 1)
        statistics.ascent = _clip(total, 0 if is_inverted else _MIN_ASCENT, _STRIKE_ASCENT + 1)
    limit = 0 if statistics.is_ascending else _REJECT_ASCENT
    statistics.is_ascending = float(statistics.ascent > limit and row["total_ascent"] > 0)
    is_confirmed = is_inverted or row["total_ascent"] > 1
    if statistics.ascent > _STRIKE_ASCENT and is_confirmed and row["repetition"] < _MAX_REPETITION:
        statistics.ascent = _STRIKE_ASCENT - _NEW_ASCENT_PER_STRIKE
        return [suspect(Reason.REVERSED)]
    if is_inverted or statistics.is_ascending:
        return [reject(Reason.REVERSED)]
    return []


def decide_verdict(row: Evidence, statistics: ClientStatistics) -> Judgement:
    """Return the judgement of the evidence `row`, and update its client's `statistics`."""
    if not math.isfinite(row["size"]):
        return reject(Reason.NOT_FINITE)
    if row["size"] <= min(_NEGLIGIBLE_SIZE, row["honest_size"] / 100):
        return reject(Reason.NO_DATA)
    # One update is too little for a strike, and another on the same model is the same observation.
    may_strike = statistics.weight > 0 and row["step_count"] != statistics.step_count
    may_strike &= row["size"] > _NEGLIGIBLE_SIZE
    statistics.step_count = row["step_count"]
    failures = [*_judge_averages(row, statistics), *_judge_ascent(row, statistics)]
    statistics.paid_streak = 0 if failures else statistics.paid_streak + 1
    worst = max(failures, key=lambda judgement: judgement.verdict, default=accept())
    return worst if may_strike or not failures else reject(worst.reason)
