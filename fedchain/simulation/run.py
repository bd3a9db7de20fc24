"""Runs one experiment: deploys the contract in process, runs the rounds, and audits the result."""

import gc
import importlib
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor

from coordinator.evaluation import summarise_model_quality
from coordinator.job_spec import create_job_spec
from coordinator.policies.base import Evidence, Policy
from coordinator.policies.registry import POLICIES, load_policy
from coordinator.rounds import Coordinator
from coordinator.rules import Rules
from fedchain.simulation.chain import SimulatedChain
from fedchain.simulation.clients import create_transport, load_behaviours, should_cache_inputs
from fedchain.simulation.experiment import Experiment
from fedchain.simulation.oracle import ORACLE, Oracle
from fedchain.simulation.population import HONEST
from fedchain.simulation.result import ClientRecord, Result, RoundRecord, compute_payment_metrics
from fedchain.startup import pause_garbage_collection
from fedchain.workspace.config import FederationConfig, PayConfig
from fl_common.progress import ProgressCallback, report_progress
from fl_common.settings import Settings, get_registered
from fl_core import metrics
from fl_core.behaviours import build_attack_probe
from fl_core.devices import resolve_device
from fl_core.distributed.worker_pool import WorkerPool
from fl_core.engine.thread_pool import disable_heap_trimming
from fl_core.engine_factory import build_engine
from fl_core.models.registry import MODELS
from fl_core.plugins import is_file_spec
from fl_ledger.amounts import ETHER
from fl_ledger.contract.records import Terms
from fl_ledger.providers.node import ZERO_ADDRESS

ROUND_SECONDS = 300

OnRound = Callable[[RoundRecord], object]


def _create_policy(experiment: Experiment) -> Policy:
    if not is_file_spec(experiment.policy):
        get_registered("policy", experiment.policy, {**POLICIES, ORACLE: Oracle})
    if experiment.policy != ORACLE:
        return load_policy(experiment.policy, experiment.policy_settings)
    honest = {i for i, name in enumerate(experiment.assign_behaviours(), start=1) if name == HONEST}
    return Oracle(Settings.parse(experiment.policy_settings, "the oracle's settings"), honest)


def check_names(experiment: Experiment) -> None:
    """Raise FedchainError if `experiment` names an unknown policy, attack or model. It is quick."""
    _create_policy(experiment)
    load_behaviours(experiment)
    if not is_file_spec(model := experiment.build_task().model):
        get_registered("model", model, MODELS)


class Simulation:
    """The federation of `experiment`, deployed and joined. Updates spill to `spill_directory`."""

    def __init__(
        self, experiment: Experiment, spill_directory: Path, pool: WorkerPool | None = None
    ) -> None:
        self.experiment = experiment
        task, seed = experiment.build_task(), experiment.seed
        policy = _create_policy(experiment)
        disable_heap_trimming()  # It must come before the first thread.
        # Unpacking data releases the GIL, so py-evm's slow import can run concurrently.
        with pause_garbage_collection(), ThreadPoolExecutor(1) as executor:
            executor.submit(importlib.import_module, "fl_ledger.providers.in_process")
            splits = experiment.load_splits()

        self._splits = splits
        self._evidence: dict[int, list[Evidence]] = defaultdict(list)
        self._engine = build_engine(
            task, resolve_device(experiment.device), seed, allow_file=True, pool=pool
        )
        self.clients = create_transport(experiment, splits, self._engine, spill_directory)
        self._test_inputs: Tensor | None = None
        if should_cache_inputs(splits, self._engine.device):
            self._test_inputs = splits.dataset.encode(splits.test.x).to(self._engine.device)

        rules = Rules(
            policy=experiment.policy, selection=experiment.selection, warm_up=experiment.warm_up
        )
        job_spec = create_job_spec(task, rules, policy, splits, self._engine, seed, salt=b"")
        terms = self._build_terms(policy, job_spec.compute_commitments())
        tiers = [client.assignment.tier for client in self.clients.by_id.values()]
        self._chain = SimulatedChain(terms, tiers)
        self.federation, account = self._chain.federation, self._chain.coordinator_account
        self.coordinator = Coordinator(job_spec, policy, self._engine, self.federation, account)

    def _build_terms(self, policy: Policy, commitments: dict[str, bytes]) -> Terms:
        experiment = self.experiment
        pay = {
            "rewards": [f"{reward} wei" for reward in experiment.get_rewards()],
            "stake": f"{experiment.stake} wei",
            "vesting": f"{experiment.vesting_rounds * ROUND_SECONDS}s",
        }
        config = FederationConfig.model_construct(
            pay=PayConfig.parse(pay, ""), members=experiment.build_members_config()
        )
        return config.build_terms(ZERO_ADDRESS, ETHER, policy.forgive_after, commitments)

    def run(self, on_round: OnRound) -> Result:
        """Run all rounds, call `on_round` with each one's record, and return the audited result."""
        with report_progress("rounds") as set_progress:
            history = self._run_rounds(on_round, set_progress)
        return self._build_result(history)

    def _run_rounds(self, on_round: OnRound, set_progress: ProgressCallback) -> list[RoundRecord]:
        experiment, coordinator = self.experiment, self.coordinator
        history = [self._build_record(0, should_evaluate=experiment.evaluate_every > 0)]
        members = self.federation.get_members()
        on_round(history[0])
        while members and coordinator.round < experiment.rounds:
            set_progress(coordinator.round, experiment.rounds)
            start_time = time.perf_counter()
            selected = coordinator.select_clients(members)
            outcome = coordinator.run_round(selected, self.clients.collect)
            if experiment.keep_signals:
                for row in outcome.evidence:
                    self._evidence[int(row["client"])].append(row)
            members = self._chain.remove_banned(members, experiment.selection)
            self._chain.node.advance_time(ROUND_SECONDS)
            seconds = time.perf_counter() - start_time
            if coordinator.policy.is_finished():
                members = []
            interval, number = experiment.evaluate_every, coordinator.round
            is_last = number == experiment.rounds or not members
            verdicts = Counter(entry.verdict.name.lower() for entry in outcome.settlement.entries)
            record = self._build_record(
                number,
                should_evaluate=is_last or (interval > 0 and number % interval == 0),
                selected=len(selected),
                gas_used=outcome.gas_used,
                seconds=seconds,
                **verdicts,
            )
            history.append(record)
            on_round(record)
        return history

    def _build_record(self, number: int, should_evaluate: bool, **fields: Any) -> RoundRecord:
        if not should_evaluate:
            return RoundRecord(number, None, None, **fields)
        return RoundRecord(number, *self._evaluate_model(self.coordinator.weights), **fields)

    def _evaluate_model(self, weights: Tensor) -> tuple[float, str]:
        task = self.coordinator.job_spec.task
        return summarise_model_quality(
            task, self._engine, weights, self._splits.test, self._test_inputs
        )

    def _measure_attack_success(self) -> float | None:
        """Return the highest success rate among the targeted attacks, or None without any."""
        names = {*self.experiment.assign_behaviours(), self.experiment.measure_attack or HONEST}
        if not (attacks := names - {HONEST}):
            return None
        test = self._splits.dataset.to_samples(self._splits.test)
        options = self.experiment.attack_settings
        probes = (build_attack_probe(name, options, test) for name in attacks)
        weights = self.coordinator.weights
        return max(
            (metrics.compute_accuracy(self._engine, weights, p) for p in probes if p), default=None
        )

    def _build_result(self, history: list[RoundRecord]) -> Result:
        clients = [
            ClientRecord.from_ledger(self.clients.by_id[state.id], state, self._evidence[state.id])
            for state in self._chain.audit_clients()
        ]
        evaluations = [
            (r.accuracy, r.figures) for r in history if r.accuracy is not None and r.figures
        ]
        if history[0].accuracy is None:
            initial_weights = self._engine.layout.decode_model(
                self.coordinator.job_spec.first_model
            )
            evaluations.insert(0, self._evaluate_model(initial_weights))
        accuracies, figures = zip(*evaluations, strict=True)
        return Result(
            accuracy=accuracies[-1],
            initial_accuracy=accuracies[0],
            max_accuracy=max(accuracies),
            figures=figures[-1],
            initial_figures=figures[0],
            attack_success=self._measure_attack_success(),
            rounds=self.coordinator.round,
            samples_per_second=self.clients.samples_trained / sum(r.seconds for r in history),
            model_hash=self.coordinator.model_hash.hex(),
            settings=self.experiment.model_dump(mode="json"),
            clients=clients,
            history=history[1:],
            **compute_payment_metrics(clients),
        )


def run_experiment(
    experiment: Experiment, on_round: OnRound | None = None, pool: WorkerPool | None = None
) -> Result:
    """Simulate `experiment`, call `on_round` with each round's record, and return the result.

    Training and evaluation are sharded across `pool`, if given.
    """
    with tempfile.TemporaryDirectory(prefix="fedchain-") as spill_directory:
        result = Simulation(experiment, Path(spill_directory), pool).run(
            on_round or (lambda _record: None)
        )
    gc.collect()  # Reference cycles hold the run's data, which would accumulate in a sweep.
    return result
