"""Starts, calls and stops the trial worker.

A thread would share torch's random generators, thread count and CUDA state with the running round.
"""

import json
import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress

from coordinator.errors import CoordinatorError
from coordinator.job_spec import JobSpec
from coordinator.verification.updates import ClientUpdate
from fl_common.http_schema import TRIAL_TIMEOUT_SECONDS, TrialVerdict


class TrialWorkerProcess:
    """A worker for `job_spec`, started on demand. Other threads may call only `abort`."""

    def __init__(self, job_spec: JobSpec) -> None:
        self._job_spec = job_spec
        self._process: subprocess.Popen[bytes] | None = None
        self._is_aborted = False

    def judge_update(self, update: ClientUpdate) -> TrialVerdict:
        """Return the verdict of `update`. Raise CoordinatorError if the worker fails."""
        try:
            response = json.loads(self._exchange_messages(update))
        except (OSError, ValueError):
            self.stop()
            response = {"error": f"its process exited, or took over {TRIAL_TIMEOUT_SECONDS} s"}
        if "error" in response:
            raise CoordinatorError(response["error"], code="trial-failed")
        return TrialVerdict(**response)

    def _exchange_messages(self, update: ClientUpdate) -> bytes:
        messages = [update] if self._process else [self._job_spec, update]
        self._process = process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-m", "coordinator.trial.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the coordinator, which then stops the worker.
        )
        assert process.stdin is not None
        assert process.stdout is not None
        timer = threading.Timer(0 if self._is_aborted else TRIAL_TIMEOUT_SECONDS, process.kill)
        timer.start()
        try:
            for message in messages:
                pickle.dump(message, process.stdin)
            process.stdin.flush()
            return process.stdout.readline()
        finally:
            timer.cancel()

    def abort(self) -> None:
        """Make the current call of `judge_update` fail, and all later ones."""
        self._is_aborted = True
        if process := self._process:
            process.kill()

    def stop(self) -> None:
        """End the worker, if it is running, which frees its memory."""
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:  # Closing flushes a pipe that may be broken.
                process.kill()
            process.wait()
