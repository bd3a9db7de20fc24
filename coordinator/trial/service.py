"""Admits trial updates, and queues them for the worker. No failure here reaches a round."""

import json
import logging
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal
from uuid import uuid4

from coordinator.errors import CoordinatorError, RequestRejectedError
from coordinator.job_spec import JobSpec
from coordinator.policies.base import Policy
from coordinator.trial.quota import TrialKey, TrialQuota
from coordinator.trial.worker_process import TrialWorkerProcess
from coordinator.verification.updates import ClientUpdate, UpdateFile
from fl_common.errors import StorageError
from fl_common.http_schema import TrialStatus

log = logging.getLogger(__name__)

MAX_OPEN_TRIALS = 16
"""How many updates may be reserved, arriving or queued at once."""
RESERVATION_SECONDS = 20
"""How long an account that was told `open` has to start its upload."""
_IDLE_TIMEOUT_SECONDS = 60
_TRIAL_CLIENT_ID = 1


def can_judge_alone(policy: Policy) -> bool:
    """Return whether the verdict of `policy` on a lone update predicts its verdict in a round.

    A policy without `measure_alone` only compares updates with each other, or accepts them all.
    """
    return policy.offers_trials and type(policy).measure_alone is not Policy.measure_alone


class TrialService:
    """Runs the trials of `job_spec` under `policy`, on updates of `weight_count` weights.

    `directory` is the store's. Only the event loop's thread may call its methods, except `close`.
    """

    def __init__(
        self, directory: Path, job_spec: JobSpec, policy: Policy, weight_count: int
    ) -> None:
        self.asks = tuple(policy.asks)
        self._incoming_directory = directory / "incoming"  # The store empties it at start-up.
        self._weight_count = weight_count
        self._quota: TrialQuota | None = None
        self._unavailable_cause = "the sponsor's policy gives no verdict for one update alone"
        if can_judge_alone(policy):
            try:
                self._quota = TrialQuota(directory)
            except (StorageError, OSError) as error:
                log.warning("trials are off: %s", error, extra={"event": "trial_failed"})
                self._unavailable_cause = "the coordinator cannot read its count of trials"
        self._upload_count = 0
        self._reservation_deadlines: dict[str, float] = {}
        self._pending: set[TrialKey] = set()
        self._failed: set[TrialKey] = set()
        self._queue: queue.SimpleQueue[tuple[TrialKey, Path, str] | None] = queue.SimpleQueue()
        self._worker = TrialWorkerProcess(job_spec)
        self._is_closed = False
        self._thread = threading.Thread(target=self._process_queue, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop the worker, and delete the updates that it has not judged."""
        self._is_closed = True
        self._queue.put(None)
        self._worker.abort()
        self._thread.join()

    def _get_quota(self) -> TrialQuota:
        if self._quota is None:
            raise RequestRejectedError(403, "no-trials", self._unavailable_cause)
        return self._quota

    def get_status(self, key: TrialKey) -> TrialStatus:
        """Return the status of the trial `key`, and reserve a slot for it if that is `open`.

        Raise `RequestRejectedError` if it cannot run.
        """
        quota = self._get_quota()
        if key in self._pending:
            return TrialStatus(state="waiting")
        if verdict := quota.get_verdict(key):
            return TrialStatus(state="judged", result=verdict)
        if key in self._failed:
            raise RequestRejectedError(409, "trial-failed", "the coordinator failed to run it")
        quota.require_available(key)
        state: Literal["open", "waiting"] = "open" if self._reserve_slot(key[0]) else "waiting"
        return TrialStatus(state=state, asks=self.asks)

    def _reserve_slot(self, address: str) -> bool:
        """Return whether `address` has a slot.

        Without reservations, every waiting client would upload its update for each free slot.
        """
        now = time.monotonic()
        deadlines = {key: end for key, end in self._reservation_deadlines.items() if end > now}
        if self._upload_count + len(self._pending) + len(deadlines) < MAX_OPEN_TRIALS:
            deadlines.setdefault(address, now + RESERVATION_SECONDS)
        self._reservation_deadlines = deadlines
        return address in deadlines

    @contextmanager
    def create_temporary_file(self) -> Iterator[Path]:
        """Yield a path for an upload, which is deleted unless `submit_update` has moved it."""
        path = self._create_path()
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def _create_path(self) -> Path:
        return self._incoming_directory / f"trial-{uuid4().hex}"

    def record_write_error(self, error: OSError) -> Exception:
        """Log the write `error` of an upload, and return the error to raise."""
        log.warning("cannot store a trial: %s", error.strerror, extra={"event": "trial_failed"})
        return RequestRejectedError(409, "trial-failed", "the coordinator cannot store it")

    @contextmanager
    def track_upload(self, address: str) -> Iterator[None]:
        """Count an upload towards `MAX_OPEN_TRIALS` in the block, using the slot of `address`."""
        self._reservation_deadlines.pop(address, None)
        self._upload_count += 1
        try:
            yield
        finally:
            self._upload_count -= 1

    def submit_update(self, key: TrialKey, file: Path, report: str) -> None:
        """Count the trial `key`, and queue the validated update in `file` with its JSON `report`.

        Raise `RequestRejectedError` if that would exceed a limit.
        """
        self._get_quota().charge_trial(key)
        path = file.rename(self._create_path())
        self._pending.add(key)
        self._queue.put((key, path, report))

    def _process_queue(self) -> None:
        while True:
            try:
                request = self._queue.get(timeout=_IDLE_TIMEOUT_SECONDS)
            except queue.Empty:
                self._worker.stop()
                continue
            if request is None:
                return self._worker.stop()
            key, path, report = request
            if not self._is_closed:
                self._run_trial(key, path, report)
            with suppress(OSError):
                path.unlink()
            self._pending.discard(key)

    def _run_trial(self, key: TrialKey, path: Path, report: str) -> None:
        (address, update_hash), verdict = key, None
        row = UpdateFile(path.absolute(), self._weight_count)
        update = ClientUpdate(_TRIAL_CLIENT_ID, bytes.fromhex(update_hash), row, json.loads(report))
        try:
            try:
                verdict = self._worker.judge_update(update)
            finally:  # A failure also reveals something about the update, so it counts.
                self._get_quota().save_verdict(key, verdict)
        except (CoordinatorError, OSError) as error:
            self._failed.add(key)
            if not self._is_closed:  # It has no event, since a policy's error may quote data.
                log.warning("the trial of %s failed: %s", address, error)
        else:
            event = {"event": "trial_judged", "address": address, "verdict": verdict.verdict}
            log.info("the trial of %s: %s", address, verdict.verdict, extra=event)
