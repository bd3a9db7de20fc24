"""Stores a calibration: in the coordinator's directory, or before deployment in the user's home.

It imports no torch.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from fedchain.calibration.result import Calibration, HonestRates
from fedchain.errors import USER_ERRORS
from fedchain.workspace.directory import Workspace
from fl_common.atomic_io import create_private_file, get_home_directory, replace_file
from fl_common.versioned_json import decode_record, encode_record

RECORD_NAME = "calibration.json"


class CalibrationRecord(BaseModel):
    format: Literal[1] = 1
    inputs: str
    """A hash of all that `calibration` depends on."""
    first_model: str
    calibration: Calibration
    secret: str | None = None
    """Only before deployment: the random seed that `deploy` needs to get the same first model."""


def _read_record(path: Path) -> CalibrationRecord | None:
    """Return None for a missing or damaged record, as it can be computed again."""
    with suppress(*USER_ERRORS, OSError):
        return decode_record(CalibrationRecord, path.read_bytes(), path, "delete it")
    return None


def read_deployed_record(workspace: Workspace) -> CalibrationRecord | None:
    """Return the record in the coordinator's directory of `workspace`, or None."""
    return _read_record(workspace.coordinator_path / RECORD_NAME)


def save_deployed_record(coordinator_directory: Path, record: CalibrationRecord) -> None:
    """Save `record`, without its secret, in `coordinator_directory`."""
    content = encode_record(record.model_copy(update={"secret": None}))
    replace_file(coordinator_directory / RECORD_NAME, content)


def read_honest_rates(workspace: Workspace, first_model: bytes) -> HonestRates | None:
    """Return the rates in `workspace`, if they are those of the contract with `first_model`."""
    record = read_deployed_record(workspace)
    if record is None or record.first_model != first_model.hex():
        return None
    return record.calibration.get_honest_rates()


def _get_cache_path(workspace: Workspace) -> Path:
    """Return a path outside `workspace`, which may be copied or published before deployment."""
    digest = hashlib.sha256(os.fsencode(workspace.path.resolve())).hexdigest()
    return get_home_directory() / "calibrations" / f"{digest[:32]}.json"


def read_cached_record(workspace: Workspace) -> CalibrationRecord | None:
    """Return the latest record of the undeployed `workspace`, or None."""
    return _read_record(_get_cache_path(workspace))


def save_cached_record(workspace: Workspace, record: CalibrationRecord) -> None:
    """Cache `record` for the undeployed `workspace`, if the home directory is writable."""
    with suppress(OSError):
        delete_cached_record(workspace)
        create_private_file(_get_cache_path(workspace), encode_record(record))


def delete_cached_record(workspace: Workspace) -> None:
    """Delete any cached record of `workspace`, so that no two deployments share a secret."""
    if (path := _get_cache_path(workspace)).exists():
        path.unlink()
