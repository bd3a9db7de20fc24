"""The limits on trials, and the file that keeps their count across restarts.

A trial is an oracle on the validation set with no stake at risk. Accounts are cheap under open
admission, so there is also a total limit.
"""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from coordinator.errors import RequestRejectedError
from fl_common.atomic_io import replace_file
from fl_common.http_schema import TrialVerdict
from fl_common.versioned_json import decode_record, encode_record

QUOTA_FILE = "trials.json"
MAX_TRIALS_PER_ACCOUNT = 3
MAX_TOTAL_TRIALS = 300

TrialKey = tuple[str, str]
"""The account's address, and the update's hash in hexadecimal."""


class TrialLog(BaseModel):
    """Each trial's key and verdict, which is None unless it was judged."""

    format: Literal[1] = 1
    trials: list[tuple[TrialKey, TrialVerdict | None]]


class TrialQuota:
    """The trials counted in `directory`. Creating it raises `StorageError` if its file is damaged.

    One thread may call `charge_trial`, and another `save_verdict`.
    """

    def __init__(self, directory: Path) -> None:
        self._path = path = directory / QUOTA_FILE
        self._verdicts: dict[TrialKey, TrialVerdict | None] = {}
        if path.exists():
            advice = "restore it, or delete it to reset the limits on trials"
            self._verdicts = dict(decode_record(TrialLog, path.read_bytes(), path, advice).trials)

    def get_verdict(self, key: TrialKey) -> TrialVerdict | None:
        """Return the saved verdict of the trial `key`, or None."""
        return self._verdicts.get(key)

    def require_available(self, key: TrialKey) -> None:
        """Raise `RequestRejectedError` if the trial `key` is new, and would exceed a limit."""
        if key in self._verdicts:
            return
        if sum(address == key[0] for address, _ in self._verdicts) >= MAX_TRIALS_PER_ACCOUNT:
            message = f"this account has used its {MAX_TRIALS_PER_ACCOUNT} trials"
            raise RequestRejectedError(403, "trial-limit", message)
        if len(self._verdicts) >= MAX_TOTAL_TRIALS:
            message = f"this federation has used its {MAX_TOTAL_TRIALS} trials"
            raise RequestRejectedError(403, "trial-limit", message)

    def charge_trial(self, key: TrialKey) -> None:
        """Count the trial `key`, once. Raise as `require_available` does."""
        self.require_available(key)
        self._verdicts.setdefault(key, None)

    def save_verdict(self, key: TrialKey, verdict: TrialVerdict | None) -> None:
        """Write the counts and the `verdict` of `key` to disk, and only then reveal it.

        Raise OSError if the write fails.
        """
        trials = list((self._verdicts | {key: verdict}).items())
        replace_file(self._path, encode_record(TrialLog(trials=trials)))
        self._verdicts[key] = verdict
