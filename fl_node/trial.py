"""Predicts a client's verdict from one real update, and records which data has been checked."""

import hashlib
import json
import time
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel
from torch import Tensor

from fl_common.atomic_io import replace_file, translate_write_errors
from fl_common.http_schema import TRIAL_ROUND, TRIAL_TIMEOUT_SECONDS, TrialVerdict
from fl_common.progress import report_progress
from fl_common.versioned_json import encode_record
from fl_core.data.samples import Samples
from fl_core.updates.weights import encode_update, hash_content
from fl_ledger.contract.federation import Federation
from fl_ledger.contract.reasons import Reason
from fl_ledger.eip712 import UploadMessage
from fl_ledger.receipts import ReceiptFile
from fl_node.errors import CoordinatorRejectedError, UnexpectedResponseError
from fl_node.http_client import CoordinatorClient
from fl_node.trainer import Trainer

_MIN_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class SkippedTrial:
    """Why there is no trial verdict."""

    cause: str


def request_trial_verdict(
    http_client: CoordinatorClient, trainer: Trainer, weights: Tensor, model_hash: bytes
) -> TrialVerdict | SkippedTrial:
    """Have `trainer` train on the first model's `weights`, and return the coordinator's verdict.

    The update goes through `http_client`, signed for `model_hash`. The same data gives the same
    update, so a repeat gets the saved verdict and uses no trial.
    """
    with report_progress("training a trial update"):
        update = encode_update(trainer.compute_update(1, weights, []))
    update_hash, deadline = hash_content(update), time.monotonic() + TRIAL_TIMEOUT_SECONDS
    try:
        with report_progress("waiting for the trial verdict"):
            while (status := http_client.poll_trial(update_hash)).result is None:
                if time.monotonic() >= deadline:
                    return SkippedTrial(f"the coordinator gave none in {TRIAL_TIMEOUT_SECONDS} s")
                if status.state == "open":
                    report = json.dumps(trainer.build_report(weights, status.asks))
                    upload = UploadMessage(TRIAL_ROUND, model_hash, update_hash, report)
                    http_client.upload_trial_update(upload, update)
                time.sleep(_MIN_POLL_SECONDS)
    except UnexpectedResponseError:
        return SkippedTrial("a proxy does not pass the trial's requests")
    except CoordinatorRejectedError as error:
        if error.code in ("not-finite", "huge-values"):  # A round would reject it too.
            return TrialVerdict(verdict="rejected", reason=Reason.NOT_FINITE)
        is_earlier_release = error.code == "no-route"
        return SkippedTrial(
            "the coordinator's release has no trials" if is_earlier_release else str(error)
        )
    return status.result


class DataFingerprint(BaseModel):
    """The SHA-256 of the encoded samples that a client last took part with."""

    format: Literal[1] = 1
    samples_hash: str


class CheckedDataFile:
    """Tells whether `address` last took part in `federation` with other data than `samples`."""

    def __init__(self, federation: Federation, address: str, samples: Samples) -> None:
        self._path = ReceiptFile.for_client(federation, address).path.with_suffix(".checked")
        digest = hashlib.sha256()
        for tensor in (samples.x, samples.y):
            digest.update(np.ascontiguousarray(tensor).data)
        self._content = encode_record(DataFingerprint(samples_hash=digest.hexdigest()))

    def has_data_changed(self) -> bool:
        """Return False if the samples are the saved ones, or if this machine has saved none."""
        return self._path.exists() and self._path.read_bytes() != self._content

    def save_fingerprint(self) -> None:
        """Record the samples' hash. Raise `StorageError` if the write fails."""
        with translate_write_errors(self._path.parent):
            replace_file(self._path, self._content)
