"""Runs one simulated federation of a calibration, on the real coordinator and contract."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from coordinator.job_spec import JobSpec
from coordinator.policies.registry import load_committed_policy
from coordinator.rounds import Coordinator
from fedchain.calibration.client_data import ClientData
from fedchain.simulation.chain import SimulatedChain
from fedchain.simulation.clients import SimulatedClient, SimulatedTransport
from fedchain.simulation.result import ClientRecord
from fedchain.simulation.tier_assignment import TierAssignment
from fedchain.workspace.config import FederationConfig, PayConfig
from fl_core.behaviours import load_behaviour
from fl_core.data.datasets.registry import get_task_dataset
from fl_core.data.samples import RawData, Samples
from fl_core.engine import Engine
from fl_ledger.amounts import ETHER
from fl_ledger.contract.records import MAX_CLIENTS
from fl_ledger.providers.node import ZERO_ADDRESS
from fl_node.trainer import Trainer


@dataclass(frozen=True)
class CalibrationInputs:
    """A federation's `job_spec` and `config`, the sponsor's `test` data, and the task's engine."""

    job_spec: JobSpec
    config: FederationConfig
    test: RawData
    engine: Engine


@dataclass(frozen=True)
class ClientSpec:
    """`kind` describes the client's `data`, and `options` are those of its `behaviour`."""

    behaviour: str
    options: Mapping[str, int]
    kind: str
    data: ClientData


def run_federation(
    inputs: CalibrationInputs,
    specs: Sequence[ClientSpec],
    round_count: int,
    on_round: Callable[[], object],
) -> list[ClientRecord]:
    """Run up to `round_count` rounds of `inputs`, and return a record for each of `specs`.

    A paid update earns 1. `on_round` is called after each round.
    """
    job_spec, engine = inputs.job_spec, inputs.engine
    policy, dataset = load_committed_policy(job_spec.rules), get_task_dataset(job_spec.task)
    config = FederationConfig.model_construct(
        pay=PayConfig.model_construct(rewards=["1 wei"], vesting=inputs.config.pay.vesting),
        members=inputs.config.members.with_changes(
            {"open_admission": False, "max_per_round": MAX_CLIENTS}
        ),
    )
    commitments = job_spec.compute_commitments()
    terms = config.build_terms(ZERO_ADDRESS, ETHER, policy.forgive_after, commitments)
    chain = SimulatedChain(terms, [0] * len(specs))
    coordinator = Coordinator(job_spec, policy, engine, chain.federation, chain.coordinator_account)

    def load_samples(data: ClientData) -> Samples:
        return data.load_samples(dataset, inputs.test, 2 * coordinator.round >= round_count)

    shared: dict[str, Any] = {}
    clients = []
    for client_id, spec in enumerate(specs, start=1):
        behaviour = load_behaviour(spec.behaviour, spec.options)
        load = partial(load_samples, spec.data)
        trainer = Trainer(client_id, job_spec.task, engine, load, behaviour, shared)
        assignment = TierAssignment(None, 0, len(spec.data.rows), 0)
        clients.append(SimulatedClient(spec.behaviour, assignment, trainer, None))

    with tempfile.TemporaryDirectory(prefix="fedchain-") as spill_directory:
        transport = SimulatedTransport(clients, {}, Path(spill_directory))
        members = chain.federation.get_members()
        while members and coordinator.round < round_count and not policy.is_finished():
            coordinator.run_round(coordinator.select_clients(members), transport.collect)
            members = chain.remove_banned(members, job_spec.rules.selection)
            # The slowest rounds let a cheat's pay vest soonest.
            chain.node.advance_time(inputs.config.rounds.deadline)
            on_round()
    states = zip(clients, chain.audit_clients(), strict=True)
    return [ClientRecord.from_ledger(client, state, []) for client, state in states]
