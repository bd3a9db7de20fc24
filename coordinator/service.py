"""The networked coordinator: waits for clients and budget, runs rounds, and retries outages."""

import logging
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from eth_account.signers.local import LocalAccount

from coordinator.errors import CoordinatorError, RequestRejectedError
from coordinator.evaluation import summarise_model_quality
from coordinator.http.api import CoordinatorApi
from coordinator.http.preflight import PreflightResources
from coordinator.http.server import ListenerConfig, serve_in_background
from coordinator.http.upload_collector import PRESENCE_TIMEOUT_SECONDS, UploadCollector
from coordinator.job_spec import JobSpec
from coordinator.policies.registry import load_committed_policy
from coordinator.round_log import log_round
from coordinator.rounds import Coordinator, OpenRound
from coordinator.storage.store import Store
from coordinator.trial.service import TrialService
from coordinator.verification.updates import ClientUpdate
from fl_common.progress import report_progress
from fl_core.distributed.worker_pool import WorkerPool
from fl_core.engine_factory import build_engine
from fl_ledger.contract.federation import Federation
from fl_ledger.contract.records import Member, MemberStatus, compute_max_deadline
from fl_ledger.eip712 import SigningDomain
from fl_ledger.errors import TransientError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServiceTimeouts:
    """The service's poll intervals, retry delay and timeouts."""

    local_poll_seconds: float = 0.5
    public_poll_seconds: float = 3.0
    node_retry_seconds: float = 5.0
    grace_seconds: float = 10.0
    """How long a round waits, once, for a member that has just joined or must reconnect."""
    presence_seconds: float = PRESENCE_TIMEOUT_SECONDS


DEFAULT_TIMEOUTS = ServiceTimeouts()


@dataclass(frozen=True)
class RoundSchedule:
    """How many rounds run, and the deadline of each."""

    rounds: int
    round_seconds: float
    min_clients: int
    """How many must be connected before the first round."""
    keep_rounds: int | None = None
    """How many of the latest rounds keep their files. None keeps all."""


class _NoUploadsError(Exception):
    """No update arrived, so there is nothing to settle."""


def read_committed_job_spec(store: Store, federation: Federation) -> JobSpec:
    """Return the job spec in `store`. Raise `CoordinatorError` if it is not `federation`'s."""
    job_spec = store.read_job_spec()
    if any(
        getattr(federation.terms, name) != digest
        for name, digest in job_spec.compute_commitments().items()
    ):
        raise CoordinatorError(
            f"{store.path} was made for another contract than {federation.address};"
            " check `directory=` and `contract=`",
            code="store-contract-mismatch",
        )
    return job_spec


class CoordinatorService:
    """Serves the HTTP API and runs rounds. Creating it settles a round that is only stored."""

    def __init__(
        self,
        store: Store,
        federation: Federation,
        account: LocalAccount,
        device: torch.device,
        schedule: RoundSchedule,
        timeouts: ServiceTimeouts = DEFAULT_TIMEOUTS,
        pool: WorkerPool | None = None,
    ) -> None:
        self._store = store
        self._federation = federation
        self._schedule = schedule
        self._timeouts = timeouts
        self._job_spec = job_spec = read_committed_job_spec(store, federation)
        self._validate_against_contract(account)
        self._account = account
        has_code = job_spec.task.code is not None
        self._engine = build_engine(
            job_spec.task, device, job_spec.secret, allow_file=has_code, pool=pool
        )
        self._last_status = ""
        self._coordinator = self._restore_coordinator()
        self._test_data = store.read_test_data()
        self._collector = UploadCollector(
            store,
            self._engine.layout.size,
            schedule.rounds,
            schedule.round_seconds,
            timeouts.presence_seconds,
        )
        self._first_seen_times: dict[int, float] = {}
        self._unresponsive: set[int] = set()

    def _validate_against_contract(self, account: LocalAccount) -> None:
        terms, state = self._federation.terms, self._federation.get_state()
        if state.coordinator != account.address:
            raise CoordinatorError(
                f"the coordinator is {state.coordinator}, not {account.address};"
                " pass its key as `account=`",
                code="not-coordinator",
            )
        if state.round == 0 and state.budget < terms.get_reward(0):
            budget, reward = map(
                self._federation.format_amount, (state.budget, terms.get_reward(0))
            )
            raise CoordinatorError(
                f"the budget of {budget} cannot pay the reward of {reward} for one update;"
                " run `fedchain fund`",
                code="budget-too-small",
            )
        limit = compute_max_deadline(terms.epoch_length, terms.notice)
        if self._schedule.round_seconds > limit:
            raise CoordinatorError(
                f"rounds.deadline must be at most {limit} s under this contract's vesting and"
                f" notice, got {self._schedule.round_seconds:g}; lower it",
                code="deadline-too-long",
            )

    def _restore_coordinator(self) -> Coordinator:
        """Load the coordinator from the store, once the chain has confirmed every stored round."""
        job_spec = self._job_spec
        while True:
            policy = load_committed_policy(job_spec.rules)
            try:
                return Coordinator(
                    job_spec, policy, self._engine, self._federation, self._account, self._store
                )
            except TransientError as error:
                self._wait_to_retry(error)

    def _wait_to_retry(self, error: TransientError) -> None:
        self._log_status("paused", f"paused: {error}")
        time.sleep(self._timeouts.node_retry_seconds)

    def run(self, listener: ListenerConfig) -> dict[str, Any]:
        """Serve on `listener` until the last round, and return the initial and final metrics."""
        domain = SigningDomain(self._federation)
        preflight = PreflightResources(self._federation, self._job_spec, self._engine)
        self._refresh_members()
        self._prune_old_rounds()
        self._record_accuracy()
        store, layout = self._store, self._engine.layout
        trials = TrialService(store.path, self._job_spec, self._coordinator.policy, layout.size)
        api = CoordinatorApi(
            self._collector, store, layout, domain, self._account, preflight, trials
        )
        with closing(trials), serve_in_background(api.app, listener) as url:
            event = {"event": "listening", "url": url}
            log.info("listening on %s, verifying on %s", url, self._engine.device, extra=event)
            self._run_with_retries()
            self._collector.announce_finish()
        first_weights = self._engine.layout.decode_model(self._job_spec.first_model)
        accuracies = self._store.read_accuracies()
        return {
            "rounds": self._coordinator.round,
            "initial_accuracy": accuracies[0],
            "accuracy": accuracies[self._coordinator.round],
            "figures": self._record_accuracy()[1],
            "initial_figures": self._evaluate_model(first_weights.to(self._engine.device))[1],
            "model_hash": self._coordinator.model_hash.hex(),
        }

    def _run_with_retries(self) -> None:
        while True:
            try:
                return self._run_rounds()
            except TransientError as error:
                self._wait_to_retry(error)
            self._coordinator = self._restore_coordinator()
            self._record_accuracy()

    def _run_rounds(self) -> None:
        coordinator, last_round = self._coordinator, self._schedule.rounds
        with report_progress("rounds") as set_progress:
            self._finish_interrupted_round()
            while coordinator.round < last_round and not coordinator.policy.is_finished():
                selected = self._wait_for_selection()
                if not selected:
                    return
                # Only now, so that the wait for the first clients does not skew the rate.
                set_progress(coordinator.round, last_round)
                self._run_round(selected, self._schedule.round_seconds)
                set_progress(coordinator.round, last_round)

    def _finish_interrupted_round(self) -> None:
        """Settle a round that has issued receipts, even if its clients left or closing is near."""
        number, seconds = self._coordinator.round + 1, self._schedule.round_seconds
        if not (selected := self._store.read_selection(number)):
            return
        if self._federation.is_closed():
            event = {"event": "round_unsettled", "round": number}
            log.warning(
                "the federation closed before round %d could be settled", number, extra=event
            )
        else:
            log.info("resuming round %d", number, extra={"event": "round_resumed", "round": number})
            self._run_round(
                selected, seconds if self._federation.has_time_for_round(seconds) else 0
            )

    def _run_round(self, selected: dict[int, int], seconds: float) -> None:
        collect, start_time = partial(self._collect_uploads, seconds=seconds), time.monotonic()
        try:
            result = self._coordinator.run_round(selected, collect)
        except _NoUploadsError:
            number = self._coordinator.round + 1
            self._store.cancel_round(number)
            self._unresponsive |= selected.keys()
            event = {"event": "round_empty", "round": number}
            log.info("no update came for round %d, so it will open again", number, extra=event)
            self._sleep_until_next_poll()
            return
        self._unresponsive.clear()
        log_round(
            result,
            len(selected),
            self._schedule.rounds,
            time.monotonic() - start_time,
            *self._record_accuracy(),
        )
        self._prune_old_rounds()

    def _collect_uploads(self, open_round: OpenRound, seconds: float) -> list[ClientUpdate]:
        """Collect the uploads. Raise rather than continue if the store fails to save one."""

        def stop_waiting() -> None:
            self._store.on_failure = lambda: None
            with suppress(RequestRejectedError):  # The collector has yet to open the round.
                for client in open_round.selected:
                    self._collector.stop_awaiting_client(client, open_round.number)

        self._store.on_failure = stop_waiting
        self._store.raise_if_failed()
        try:
            uploads = self._collector.collect(open_round, seconds)
        finally:
            self._store.raise_if_failed()
        if not uploads:
            raise _NoUploadsError
        return uploads

    def _prune_old_rounds(self) -> None:
        if self._schedule.keep_rounds is not None:
            self._store.prune_old_rounds(self._schedule.keep_rounds)

    def _wait_for_selection(self) -> dict[int, int]:
        """Return the next round's clients, or none if the federation closes too soon for it."""
        start_time = time.monotonic()
        while self._federation.has_time_for_round(self._schedule.round_seconds):
            self._coordinator.sync_chain()
            active = [
                member for member in self._refresh_members() if member.status == MemberStatus.ACTIVE
            ]
            connected = self._collector.get_connected_clients()
            ready = [member for member in active if member.id in connected]
            required_count = self._schedule.min_clients if self._coordinator.round == 0 else 1
            is_grace_over = time.monotonic() - start_time > self._timeouts.grace_seconds
            if len(ready) < required_count:
                status = f"waiting for clients: {len(ready)} of {required_count} connected"
                self._log_status("waiting_for_clients", status)
            elif is_grace_over or not self._is_member_expected(active, connected):
                if selected := self._select_clients(ready):
                    self._last_status = ""
                    return selected
                status = "paused: the budget cannot pay for an update; run `fedchain fund`"
                self._log_status("paused", status)
            self._sleep_until_next_poll()
        log.info(
            "the federation is closing, so no further round starts", extra={"event": "closing"}
        )
        return {}

    def _select_clients(self, ready: list[Member]) -> dict[int, int]:
        """Prefer other clients when a round reopens, since the same draw could stall it forever."""
        others = [member for member in ready if member.id not in self._unresponsive]
        if self._unresponsive and (selected := self._coordinator.select_clients(others)):
            return selected
        self._unresponsive.clear()
        return self._coordinator.select_clients(ready)

    def _sleep_until_next_poll(self) -> None:
        timeouts, is_local = self._timeouts, self._federation.node.is_local
        time.sleep(timeouts.local_poll_seconds if is_local else timeouts.public_poll_seconds)

    def _refresh_members(self) -> list[Member]:
        members = self._federation.get_members(self._federation.node.get_confirmed_block())
        self._collector.register_members(members)
        for member in members:
            self._first_seen_times.setdefault(member.id, time.monotonic())
        return members

    def _is_member_expected(self, active: list[Member], connected: set[int]) -> bool:
        cutoff = time.monotonic() - self._timeouts.grace_seconds
        return any(m.id not in connected and self._first_seen_times[m.id] > cutoff for m in active)

    def _record_accuracy(self) -> tuple[float, str]:
        accuracy, summary = self._evaluate_model(self._coordinator.weights)
        self._store.save_accuracy(self._coordinator.round, accuracy)
        return accuracy, summary

    def _evaluate_model(self, weights: torch.Tensor) -> tuple[float, str]:
        return summarise_model_quality(self._job_spec.task, self._engine, weights, self._test_data)

    def _log_status(self, event: str, status: str) -> None:
        if status != self._last_status:
            log.info("%s", status, extra={"event": event})
        self._last_status = status
