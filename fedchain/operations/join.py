"""Runs a participant's preflight check, joins the federation and starts its client."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from eth_account.signers.local import LocalAccount

from fedchain.consent import Confirm, TrustCode, confirm_task_code
from fedchain.operations import test_token
from fedchain.shard import Shard
from fedchain.workspace.invitation import Invitation
from fl_core.behaviours import Behaviour
from fl_core.behaviours.turn import honest
from fl_core.data.datasets.registry import get_task_dataset
from fl_core.data.missing_markers import DeclaredMarkers, add_markers
from fl_core.data.partition import DataSplits
from fl_core.data.reading import read_diagnosed
from fl_core.data.samples import Samples
from fl_core.data.validation.diagnostics import DataDiagnostic
from fl_core.devices import resolve_device
from fl_core.engine import Engine
from fl_core.engine_factory import build_engine
from fl_core.task import Task
from fl_ledger.amounts import ETHER
from fl_ledger.contract.costs import estimate_gas_costs
from fl_ledger.contract.federation import Federation
from fl_node import membership
from fl_node.client import Client
from fl_node.errors import ClientError
from fl_node.http_client import CoordinatorClient
from fl_node.instance_lock import acquire_instance_lock
from fl_node.preflight import (
    PreflightResult,
    add_trial_outcome,
    download_first_model,
    require_min_samples,
    require_plausible_data,
    run_preflight,
)
from fl_node.trainer import Trainer
from fl_node.trial import CheckedDataFile, SkippedTrial, request_trial_verdict

log = logging.getLogger(__name__)

TrialGate = Callable[[bool], SkippedTrial | None]
"""Takes whether the account is a member. Returns None to allow a trial update, or else why not."""

_UNCHANGED_MEMBER = SkippedTrial("a member needs a trial only if its data has changed")


@dataclass(frozen=True)
class PreparedClient:
    """An account whose data has passed the check. Nothing has been spent yet."""

    federation: Federation
    account: LocalAccount
    task: Task
    http_client: CoordinatorClient
    engine: Engine
    samples: Samples
    check: PreflightResult
    checked_data: CheckedDataFile

    def take_part(self, confirm: Confirm, behaviour: Behaviour, max_unpaid_updates: int) -> None:
        """Join after `confirm`, if needed, and train with `behaviour` until the last round.

        Stop after `max_unpaid_updates` unpaid rounds.
        """
        federation, address = self.federation, self.account.address
        self.checked_data.save_fingerprint()
        if membership.check_eligibility(federation, self.task, address):
            stake, gas = federation.terms.stake, estimate_gas_costs(federation)["join"]
            confirm(
                f"Join {federation.address}, lock a stake of {federation.format_amount(stake)}"
                f" and pay about {ETHER.format_estimate(gas)} for gas"
            )
            test_token.mint_shortfall(federation.asset, self.account, address, stake)
            federation.join(self.account)
            log.info(
                "joined, and locked a stake of %s",
                federation.format_amount(stake),
                extra={"event": "joined", "stake": stake},
            )
        member_id = federation.get_member_id(address)
        trainer = Trainer(member_id, self.task, self.engine, lambda: self.samples, behaviour)
        Client(federation, self.account, self.http_client, trainer, max_unpaid_updates).run()


@contextmanager
def prepare_client(
    invitation: Invitation,
    federation: Federation,
    account: LocalAccount,
    data: Path | Shard,
    *,
    trust_code: TrustCode,
    trial_gate: TrialGate,
    missing: DeclaredMarkers = None,
    device: str = "auto",
    check_labels: bool = True,
    wait: float | None = None,
    ca_certificate: Path | None = None,
    exclusive: bool = False,
) -> Iterator[PreparedClient]:
    """Check `account` and its `data` against `invitation` and `federation`, and yield the client.

    It checks the terms, the connection, training, the deadline and the funds, and then asks for a
    trial verdict if `trial_gate` allows. With `check_labels`, it also raises for suspect labels or
    units, and for a trial that is not accepted. `exclusive` first acquires the instance lock that
    `PreparedClient.take_part` requires. `trust_code`, `missing`, `device`, `wait` and
    `ca_certificate` are as for `fedchain client`.
    """
    task, url, fingerprint = invitation.task, invitation.coordinator_url, invitation.tls_fingerprint
    lock = acquire_instance_lock(federation, account.address) if exclusive else nullcontext()
    with (
        lock,
        closing(
            CoordinatorClient(url, federation, account, wait, ca_certificate, fingerprint)
        ) as http_client,
    ):
        must_join = membership.check_eligibility(federation, task, account.address)
        may_run_code = confirm_task_code(task, trust_code)
        samples, diagnostics = _load_samples(task, data, missing)
        if check_labels:
            require_plausible_data(diagnostics)
        require_min_samples(samples)
        engine = build_engine(task, resolve_device(device), allow_file=may_run_code)
        is_restart = exclusive and not must_join
        deadline_seconds = http_client.connect().deadline_seconds
        weights = download_first_model(federation, http_client, engine)
        warnings = [diagnostic.message for diagnostic in diagnostics]
        with _log_warnings_on_error(warnings):
            check = run_preflight(
                *(http_client, task, engine, weights, samples, check_labels),
                deadline_seconds=deadline_seconds,
                download_seconds=http_client.last_request_seconds,
                is_restart=is_restart,
            )
            if must_join and not (federation.node.is_local and federation.asset.is_test_token):
                membership.require_funds(federation, account.address)

        checked_data = CheckedDataFile(federation, account.address, samples)
        is_unchanged = is_restart and not checked_data.has_data_changed()
        trainer = Trainer(0, task, engine, lambda: samples, honest)  # It may have no id yet.
        skipped = _UNCHANGED_MEMBER if is_unchanged else trial_gate(not must_join)
        outcome = skipped or request_trial_verdict(
            http_client, trainer, weights, federation.terms.first_model
        )
        del weights  # It would stay in memory for the whole run.
        check = replace(check, warnings=warnings)
        check = add_trial_outcome(check, outcome, must_be_accepted=check_labels)
        yield PreparedClient(
            federation, account, task, http_client, engine, samples, check, checked_data
        )


@contextmanager
def _log_warnings_on_error(warnings: list[str]) -> Iterator[None]:
    """Log `warnings` if the block raises `ClientError`, which they may explain."""
    try:
        yield
    except ClientError:
        for warning in warnings:
            log.warning("%s", warning)
        raise


def _load_samples(
    task: Task, data: Path | Shard, missing: DeclaredMarkers
) -> tuple[Samples, list[DataDiagnostic]]:
    if isinstance(data, Path):
        raw, diagnostics = read_diagnosed(data, task, missing)
        return get_task_dataset(task).to_samples(raw), diagnostics
    add_markers(task.data, missing)  # It rejects markers for a built-in data set.
    splits = DataSplits(task, data.data_dir)
    raw = splits.train[splits.partition_clients(data.count)[data.number - 1]]
    return splits.dataset.to_samples(raw), []
