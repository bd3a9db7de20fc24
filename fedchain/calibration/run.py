"""Runs a calibration: small federations of honest clients and attackers, then their totals.

It only measures. Nothing here reaches the policy, which must never depend on the test data.
"""

import gc
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from coordinator.commitment import get_public_name
from fedchain.calibration.client_data import (
    TYPICAL,
    RowSampler,
    get_max_client_rows,
    get_max_federation_size,
    limit_test_rows,
    list_honest_kinds,
)
from fedchain.calibration.federation import CalibrationInputs, ClientSpec, run_federation
from fedchain.calibration.plan import CostModel, count_federations, count_forward_operations
from fedchain.calibration.result import (
    ENFORCED_ATTACKS,
    ENFORCED_POLICY,
    LABEL_FLIP,
    MAX_PAY_SHARE,
    AttackResult,
    Calibration,
    ClientCounts,
)
from fedchain.calibration.validation_size import estimate_validation_samples
from fedchain.errors import CommandError
from fedchain.simulation.population import HONEST
from fedchain.simulation.result import ClientRecord
from fl_common.progress import report_progress
from fl_core.data.datasets.registry import get_task_dataset
from fl_core.data.samples import Form, RawData
from fl_core.task import MIN_SAMPLES

_MAX_EXTRA_FEDERATIONS = 3
_EXTRA_ATTACKER_COUNT = 9
# An attack whose pay share has a larger standard error is simulated again.
_MAX_STANDARD_ERROR = 0.04
# A pay share that is this many standard errors over the limit needs no more evidence.
_DECISIVE_Z = 3
_DEFAULT_PATCH_SIDE = 3


def list_attacks(form: Form, test: RawData) -> dict[str, dict[str, int]]:
    """Return the options of each attack that applies to `form`, given the labels of `test`."""
    # Attacks that are simulated together differ in kind, so that they do not add up.
    attacks: dict[str, dict[str, int]] = {
        name: {}
        for name in (
            LABEL_FLIP,
            *("free-rider", "stale", "targeted-flip"),
            *("replay", "sign-flip", "backdoor"),
            *("noisy-labels", "self-label"),
        )
    }
    if not form.classes:
        del attacks["targeted-flip"], attacks["backdoor"]
        return attacks
    by_count = np.bincount(test.y, minlength=form.classes).argsort(kind="stable")
    attacks["targeted-flip"] = {"source": int(by_count[0]), "target": int(by_count[-1])}
    attacks["backdoor"] = {"patch": min(_DEFAULT_PATCH_SIDE, *form.shape[-2:])}
    return attacks


def compute_pay_share(attackers: Sequence[ClientRecord], honest: Sequence[ClientRecord]) -> float:
    """Return the share of all pay that `attackers` keep dishonestly, with two `honest` for each."""
    total = np.mean([c.earned for c in attackers]) + 2 * np.mean([c.earned for c in honest])
    return float(np.mean([c.earned_dishonestly for c in attackers]) / total) if total else 0.0


def _count_clients(records: Sequence[ClientRecord]) -> ClientCounts:
    return ClientCounts(
        clients=len(records),
        banned=sum(record.banned for record in records),
        updates=sum(record.updates for record in records),
        paid_updates=sum(record.paid_updates for record in records),
    )


class _Calibrator:
    def __init__(self, inputs: CalibrationInputs) -> None:
        job_spec, row_count = inputs.job_spec, len(inputs.test)
        self._inputs = inputs
        self._dataset = get_task_dataset(job_spec.task)
        self._attacks = list_attacks(self._dataset.form, inputs.test)
        self._max_federation_size = get_max_federation_size(row_count)
        self._plan = plan = CostModel(
            job_spec,
            inputs.engine.layout.size,
            count_forward_operations(job_spec),
            list(self._attacks),
            inputs.config.rounds.count,
            get_max_client_rows(row_count),
            self._max_federation_size,
        ).select_plan()
        self._round_count = min(plan.max_rounds, inputs.config.rounds.count)
        self._client_rows = min(plan.max_client_rows, get_max_client_rows(row_count))
        self._rng = np.random.default_rng(job_spec.task.split.seed)
        self._honest_kinds = itertools.cycle(list_honest_kinds(row_count))
        self._federation_count = 0
        self._by_behaviour: dict[str, list[ClientRecord]] = defaultdict(list)
        self._honest_by_kind: dict[str, list[ClientRecord]] = defaultdict(list)

    def run(self) -> Calibration:
        self._simulate(self._plan.assign_groups(self._attacks), "calibration")
        # A plan with one federation has no budget for more, except one to confirm a refusal.
        for index in range(_MAX_EXTRA_FEDERATIONS if self._plan.groups_per_federation else 1):
            if not (names := self._list_undecided_attacks(is_first_estimate=index == 0)):
                break
            group_count = _EXTRA_ATTACKER_COUNT // self._plan.group_size
            attacks = itertools.islice(itertools.cycle(names), group_count)
            self._simulate([attacks], "calibration, with more clients")
        calibration = self._summarise()
        if LABEL_FLIP in calibration.list_overpaid_attacks():
            needed = estimate_validation_samples(self._inputs, self._client_rows)
            calibration.validation_samples_needed = needed
        return calibration

    def _list_undecided_attacks(self, is_first_estimate: bool) -> list[str]:
        """Return the attacks to simulate again: those behind a refusal, or else imprecise ones."""
        calibration = self._summarise()
        errors = {name: self._estimate_standard_error(name) for name in self._attacks}
        if calibration.policy == ENFORCED_POLICY and calibration.list_violations():
            overpaid = calibration.list_overpaid_attacks()
            if is_first_estimate or not any(
                calibration.attacks[name].pay_share - _DECISIVE_Z * errors[name] > MAX_PAY_SHARE
                for name in overpaid
            ):
                return overpaid or list(ENFORCED_ATTACKS)
        if self._plan.groups_per_federation is None:
            return []
        imprecise = [name for name, error in errors.items() if error > _MAX_STANDARD_ERROR]
        return sorted(imprecise, key=lambda name: -errors[name])

    def _estimate_standard_error(self, attack: str) -> float:
        attackers, honest = self._by_behaviour[attack], self._by_behaviour[HONEST]
        shares = [compute_pay_share([attacker], honest) for attacker in attackers]
        return float(np.std(shares)) / math.sqrt(max(len(shares) - 1, 1))

    def _simulate(self, attack_groups: Sequence[Iterable[str]], title: str) -> None:
        federations = [f for attacks in attack_groups for f in self._draw_federations(attacks)]
        total = len(federations) * self._round_count
        with report_progress(title) as set_progress:
            set_progress(0, total)
            steps = itertools.count(1)
            for specs in federations:
                records = run_federation(
                    self._inputs, specs, self._round_count, lambda: set_progress(next(steps), total)
                )
                for spec, record in zip(specs, records, strict=True):
                    self._by_behaviour[spec.behaviour].append(record)
                    if spec.behaviour == HONEST:
                        self._honest_by_kind[spec.kind].append(record)
        self._federation_count += len(federations)

    def _draw_federations(self, attacks: Iterable[str]) -> list[list[ClientSpec]]:
        """Return one federation with `attacks`, or several if the test data is too small for it."""
        behaviours = [name for name in attacks for _ in range(self._plan.group_size)]
        behaviours += [HONEST] * self._plan.honest_per_attacker * len(behaviours)
        count = count_federations(len(behaviours), self._max_federation_size)
        return [self._draw_clients(behaviours[index::count]) for index in range(count)]

    def _draw_clients(self, behaviours: Sequence[str]) -> list[ClientSpec]:
        sampler = RowSampler(self._dataset, self._inputs.test, self._client_rows, self._rng)
        specs = []
        for behaviour in behaviours:
            options = self._attacks.get(behaviour, {})
            kind = next(self._honest_kinds) if behaviour == HONEST else TYPICAL
            data = sampler.draw_client(kind, required_class=options.get("source"))
            specs.append(ClientSpec(behaviour, options, kind, data))
        return [specs[index] for index in self._rng.permutation(len(specs))]

    def _summarise(self) -> Calibration:
        honest = self._by_behaviour[HONEST]
        counts, attacks = _count_clients(honest), {}
        for name, options in self._attacks.items():
            attackers = self._by_behaviour[name]
            paid_count = sum(attacker.earned_dishonestly for attacker in attackers)
            attacks[name] = AttackResult(
                **dict(_count_clients(attackers), paid_updates=paid_count),
                pay_share=compute_pay_share(attackers, honest),
                options=options,
            )
        return Calibration(
            policy=get_public_name(self._inputs.job_spec.rules),
            honest_paid_rate=counts.paid_updates / (counts.updates or 1),
            honest_ban_rate=counts.banned / counts.clients,
            honest=counts,
            honest_by_kind={
                kind: _count_clients(records)
                for kind, records in sorted(self._honest_by_kind.items())
            },
            attacks=attacks,
            federations=self._federation_count,
            rounds=self._round_count,
            client_samples=self._client_rows,
            validation_samples=len(self._inputs.job_spec.validation),
        )


def run_calibration(inputs: CalibrationInputs) -> Calibration:
    """Return the error rates of the policy in `inputs`. The same inputs give the same result.

    Raise CommandError if the test data is too small for one client.
    """
    if len(inputs.test) < MIN_SAMPLES:
        raise CommandError(
            f"the test data has {len(inputs.test)} samples, and calibration needs {MIN_SAMPLES}"
            " to simulate a client; label more, lower split.warmup_samples in task.toml, or deploy"
            " with `allow_weak_start=True`",
            code="too-few-samples",
        )
    has_classes = get_task_dataset(inputs.job_spec.task).form.classes > 0
    test = limit_test_rows(inputs.test, has_classes)
    calibration = _Calibrator(replace(inputs, test=test)).run()
    gc.collect()  # Reference cycles hold the simulated clients.
    return calibration
