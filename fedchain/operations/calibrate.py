"""Trains a workspace's first model and calibrates its policy, before or after deployment."""

import hashlib
import secrets
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import torch

from coordinator.job_spec import create_job_spec
from coordinator.policies.registry import load_committed_policy, load_policy
from coordinator.storage.archive import Archive
from fedchain.calibration import storage
from fedchain.calibration.federation import CalibrationInputs
from fedchain.calibration.result import Calibration
from fedchain.calibration.run import run_calibration
from fedchain.calibration.storage import CalibrationRecord
from fedchain.errors import CommandError
from fedchain.workspace.config import FederationConfig
from fedchain.workspace.directory import Workspace
from fedchain.workspace.fixed_settings import read_deployed_config
from fl_core.data.partition import DataSplits
from fl_core.engine_factory import build_engine
from fl_core.task import Task
from fl_core.updates.weights import hash_content


def prepare_inputs(
    workspace: Workspace,
    config: FederationConfig,
    task: Task,
    splits: DataSplits,
    device: torch.device,
    seed: int | None,
) -> CalibrationInputs:
    """Train the first model of `task` on `splits` and `device`, under the rules of `config`.

    The secret is `seed`, or else that of the cached calibration of `workspace`, or else random.
    """
    policy = load_policy(config.rules.policy, config.rules.settings)
    if (secret := seed) is None:
        cached = storage.read_cached_record(workspace)
        secret = int(cached.secret) if cached and cached.secret else secrets.randbits(128)
    engine = build_engine(task, device, secret, allow_file=task.code is not None)
    job_spec = create_job_spec(
        task, config.rules, policy, splits, engine, secret, secrets.token_bytes(32)
    )
    return CalibrationInputs(job_spec, config, splits.test, engine)


def _hash_inputs(inputs: CalibrationInputs) -> str:
    job_spec, config = inputs.job_spec, inputs.config
    versions = version("fedchain"), load_committed_policy(job_spec.rules).version
    terms = config.pay.vesting, config.rounds.count, config.rounds.deadline
    digest = hashlib.sha256(repr((versions, terms, job_spec.secret)).encode())
    for settings in (job_spec.task, job_spec.rules, config.members):
        digest.update(settings.compute_digest())
    digest.update(job_spec.first_model)
    for part in (job_spec.validation, job_spec.warmup, inputs.test):
        digest.update(hash_content(part.x.tobytes()) + hash_content(part.y.tobytes()))
    return digest.hexdigest()


def _reuse_or_run(inputs: CalibrationInputs, stored: CalibrationRecord | None) -> CalibrationRecord:
    digest = _hash_inputs(inputs)
    return CalibrationRecord(
        inputs=digest,
        first_model=hash_content(inputs.job_spec.first_model).hex(),
        calibration=(
            stored.calibration if stored and stored.inputs == digest else run_calibration(inputs)
        ),
    )


def calibrate_undeployed(
    workspace: Workspace, inputs: CalibrationInputs, seed: int | None
) -> CalibrationRecord:
    """Return the calibration of `inputs`, from the cache of `workspace` if they are unchanged.

    `seed` is as for `prepare_inputs`.
    """
    record = _reuse_or_run(inputs, storage.read_cached_record(workspace))
    if seed is None:  # A chosen seed is guessable, so it must not become a later run's secret.
        record.secret = str(inputs.job_spec.secret)
    storage.save_cached_record(workspace, record)
    return record


def _calibrate_deployed(workspace: Workspace, device: torch.device) -> Calibration:
    with closing(Archive(workspace.coordinator_path)) as archive:
        job_spec, test = archive.read_job_spec(), archive.read_test_data()
    task = job_spec.task
    engine = build_engine(task, device, job_spec.secret, allow_file=task.code is not None)
    inputs = CalibrationInputs(job_spec, read_deployed_config(workspace), test, engine)
    stored = storage.read_deployed_record(workspace)
    if (record := _reuse_or_run(inputs, stored)) != stored:
        storage.save_deployed_record(workspace.coordinator_path, record)
    return record.calibration


def calibrate_workspace(
    workspace: Workspace, *, data_dir: Path | None, device: torch.device, seed: int | None
) -> Calibration:
    """Return the calibration of `workspace`, which is computed on `device` unless it is stored.

    `data_dir` and `seed` are as in `Sponsor.calibrate`. It needs no node and no key.
    """
    if workspace.coordinator_path.exists() or workspace.deployment_path.exists():
        if seed is not None:
            raise CommandError(
                f"{workspace.path} is deployed, so its first model is fixed; omit `seed=`",
                code="conflicting-options",
            )
        return _calibrate_deployed(workspace, device)
    config, task = workspace.read_config(), workspace.read_pinned_task()
    inputs = prepare_inputs(workspace, config, task, workspace.load_splits(data_dir), device, seed)
    return calibrate_undeployed(workspace, inputs, seed).calibration
