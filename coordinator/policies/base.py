"""The policy interface: a `Policy` reads a `Round`, and returns a `Judgement` for each update."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from torch import Tensor

from coordinator.verification.updates import Updates
from fl_common.settings import Settings
from fl_core.data.samples import Samples
from fl_core.engine import Engine
from fl_core.training_config import TrainingConfig
from fl_ledger.contract.reasons import Reason
from fl_ledger.contract.records import Verdict

Evidence = dict[str, float]
"""One update's measured signals, with `client` and the reports that the policy `asks` for."""


@dataclass(frozen=True)
class Round:
    """A policy's input. It contains neither test data nor the attackers' identities."""

    number: int
    weights: Tensor
    clients: list[int]
    updates: Updates
    engine: Engine
    training_config: TrainingConfig
    validation: Samples
    warmup: Samples
    secret: int
    """A seed that clients do not know, the same in every round."""
    measured_alone: dict[str, Tensor] | None = None
    """The result of the policy's `measure_alone` for these updates, if it has run."""


@dataclass(frozen=True)
class Judgement:
    """`score`, from 0 to 1, updates the reputation. `weight` is the aggregation weight."""

    verdict: Verdict
    reason: Reason
    score: float = 0.0
    weight: float = 0.0


def accept(weight: float = 1.0, score: float = 1.0) -> Judgement:
    """Return a judgement that pays, with an aggregation `weight` and a reputation `score`."""
    return Judgement(Verdict.ACCEPTED, Reason.PASSED, score, weight)


def reject(reason: Reason = Reason.OWN_POLICY) -> Judgement:
    """Return a judgement that withholds pay for `reason`."""
    return Judgement(Verdict.REJECTED, reason)


def suspect(reason: Reason = Reason.OWN_POLICY) -> Judgement:
    """Return a judgement that withholds pay and adds a strike for `reason`."""
    return Judgement(Verdict.SUSPECT, reason)


class Policy:
    """In each round with updates, the coordinator calls `measure`, `judge` and `aggregate`.

    A policy does no I/O. Its state belongs in `memory`, which survives a restart. This base class
    accepts and averages every update.
    """

    version: ClassVar[int] = 1
    """Stored with each round. Increase it when the same uploads would give other results."""
    earlier_releases: ClassVar[Mapping[int, str]] = {}
    """For each earlier version, the release that can replay its rounds."""
    settings_class: ClassVar[type[Settings]] = Settings
    warms_up: ClassVar[bool] = False
    """Whether the first model is trained on the sponsor's warm-up data."""
    forgive_after: ClassVar[int] = 5
    """The default of the contract's term of that name."""
    asks: ClassVar[tuple[str, ...]] = ()
    """What clients must report about their data: `samples`, `loss`, both or neither."""
    offers_trials: ClassVar[bool] = True
    """False denies trial verdicts, as a policy must if it may refuse an update for being alone."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings
        self.memory: dict[str, Tensor] = {}

    @classmethod
    def migrate_settings(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Convert the deployed `settings`, from any earlier version, to this version.

        They include every default of their time, so a missing key was added later, and takes its
        default unless this method sets it. A key that was dropped must be removed here.
        """
        return settings

    def migrate_memory(self, memory: dict[str, Tensor], from_version: int) -> dict[str, Tensor]:
        """Convert the `memory` that `from_version` wrote to that of `from_version + 1`."""
        return memory

    def prepare(self, round_: Round) -> None:
        """Precompute while clients train. This `round_` has no updates."""

    def measure_alone(self, round_: Round) -> dict[str, Tensor]:
        """Return named tensors with a row for each update in `round_`, independent of the others.

        It is called as updates arrive, in any order, so it must have no side effects.
        """
        return {}

    def measure(self, round_: Round) -> dict[str, Tensor]:
        """Return named signals, with a value for each update in `round_`.

        The default is the result of `measure_alone`.
        """
        if round_.measured_alone is None:
            return prepare_and_measure(self, round_)
        return dict(round_.measured_alone)

    def judge(self, evidence: list[Evidence]) -> list[Judgement]:
        """Return a judgement for each row of `evidence`. A signal may be NaN."""
        return [accept() for _ in evidence]

    def aggregate(self, round_: Round, judgements: list[Judgement]) -> Tensor:
        """Return the step for `round_`: by default, the mean weighted by `judgements`."""
        total = sum(judgement.weight for judgement in judgements) or 1.0
        return round_.updates.weighted_sum([judgement.weight / total for judgement in judgements])

    def is_finished(self) -> bool:
        """Return whether training should stop before its last round."""
        return False


def prepare_and_measure(policy: Policy, round_: Round) -> dict[str, Tensor]:
    """Run `policy`'s `prepare`, and return its `measure_alone` for all of `round_` at once."""
    policy.prepare(replace(round_, clients=[], updates=round_.updates.subset([])))
    return policy.measure_alone(round_)
