"""Deploys a workspace: a calibrated first model, the coordinator's directory and a contract."""

import hashlib
import logging
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from pydantic_core import to_json
from torch import Tensor

from coordinator.evaluation import summarise_model_quality
from coordinator.http.certificate import ensure_certificate
from coordinator.job_spec import is_warm_up_enabled
from coordinator.policies.registry import load_committed_policy
from coordinator.storage.store import Store
from fedchain.calibration import storage
from fedchain.calibration.federation import CalibrationInputs
from fedchain.calibration.result import ENFORCED_POLICY
from fedchain.calibration.storage import CalibrationRecord
from fedchain.consent import Confirm
from fedchain.errors import USER_ERRORS, CommandError
from fedchain.formatting.calibration import advise_on_violations, summarise_calibration
from fedchain.operations.calibrate import calibrate_undeployed, prepare_inputs
from fedchain.operations.deployment_journal import (
    DeploymentJournal,
    DeploymentPlan,
    open_deployment_journal,
)
from fedchain.operations.test_token import deploy_test_token, mint_shortfall
from fedchain.workspace.config import FederationConfig
from fedchain.workspace.directory import Workspace
from fedchain.workspace.fixed_settings import save_config_snapshot
from fl_common.canonical import dump_canonical
from fl_common.settings import read_settings_text
from fl_core import metrics
from fl_core.data.partition import DataSplits
from fl_core.data.samples import RawData
from fl_core.engine import Engine
from fl_core.plugins import get_spec_path, is_file_spec
from fl_core.task import Task
from fl_ledger.amounts import parse_token_symbol, prefix_errors
from fl_ledger.contract.asset import Asset
from fl_ledger.contract.federation import Federation
from fl_ledger.contract.records import Terms
from fl_ledger.providers.node import Node, Sender

log = logging.getLogger(__name__)


def _has_learned(engine: Engine, weights: Tensor, splits: DataSplits) -> bool:
    """Return True if `weights` have changed, and beat chance on the held-out data."""
    if torch.equal(weights, engine.initial_weights.to(weights.device)):
        return False
    parts = (splits.validation, splits.test)
    held_out = RawData(np.concatenate([p.x for p in parts]), np.concatenate([p.y for p in parts]))
    return metrics.evaluate_model(engine, weights, splits.dataset, held_out).beats_chance()


def _hash_inputs(
    config: FederationConfig, task: Task, splits: DataSplits, *options: object
) -> bytes:
    sections = dump_canonical(config)
    del sections["rounds"], sections["archive"]  # They may change after deployment.
    fixed_json = to_json(sections).decode()
    inputs = hashlib.sha256(task.compute_digest() + repr((fixed_json, options)).encode())
    policy = config.rules.policy
    # `load_policy` reports a missing file.
    if is_file_spec(policy) and get_spec_path(policy).is_file():
        inputs.update(read_settings_text(get_spec_path(policy)).encode())
    for part in (splits.validation, splits.warmup, splits.test):
        inputs.update(part.x.tobytes() + part.y.tobytes())
    return inputs.digest()


def deploy_federation(
    workspace: Workspace,
    node: Node,
    sponsor: Sender,
    coordinator: str,
    *,
    data_dir: Path | None,
    device: torch.device,
    confirm: Confirm,
    seed: int | None = None,
    test_token: bool = False,
    allow_weak_start: bool = False,
) -> Federation:
    """Deploy `workspace` on `node` for `coordinator`, funded by `sponsor` after `confirm`.

    It is idempotent: after a crash, the same call resumes, with one contract and one payment. A
    `seed` makes the run repeatable, and the coordinator's secret easy to guess. `data_dir`,
    `device`, `test_token` and `allow_weak_start` are as in `Sponsor.deploy`.
    """
    config = workspace.read_config()
    with open_deployment_journal(workspace) as journal:
        plan = journal.read_interrupted_plan()
        if plan is None or journal.draft.exists() or not workspace.coordinator_path.exists():
            workspace.require_undeployed()
            task, splits = workspace.read_pinned_task(), workspace.load_splits(data_dir)
            # The genesis hash distinguishes a local chain from one that was reset.
            chain = (node.chain_id, node.get_block_hash(0) if node.is_local else None)
            options = (chain, sponsor.address, coordinator, seed, test_token)
            inputs = _hash_inputs(config, task, splits, *options)
            if plan is None or plan.inputs != inputs or not journal.draft.exists():
                journal.reset()
                offer = deploy_test_token(config, node, sponsor) if test_token else config
                asset, budget = _require_budget(offer, node, sponsor)
                prepared = prepare_inputs(workspace, offer, task, splits, device, seed)
                terms = _create_coordinator_directory(
                    workspace, journal, prepared, splits, asset, seed, allow_weak_start
                )
                save_config_snapshot(config, journal.draft)
                plan = DeploymentPlan(
                    inputs=inputs,
                    chain_id=node.chain_id,
                    sponsor=sponsor.address,
                    coordinator=coordinator,
                    terms=terms,
                    budget=budget,
                )
        if plan.addresses:
            log.info(
                "finishing the deployment that was interrupted", extra={"event": "deploy_resumed"}
            )
        formatted_budget = Asset(node, plan.terms.asset).currency.format(plan.budget)
        confirm(f"Deploy, pay in a budget of {formatted_budget} and pay the gas")
        storage.delete_cached_record(workspace)
        return journal.execute(plan, node, sponsor)


def _require_budget(config: FederationConfig, node: Node, sponsor: Sender) -> tuple[Asset, int]:
    """Return the asset and the budget of `config`. Raise unless `sponsor` holds that amount."""
    asset = Asset(node, config.parse_asset_address())
    if asset.is_ether and (symbol := parse_token_symbol(config.pay.rewards[0])):
        raise CommandError(
            f"pay.rewards is in {symbol}, but pay.asset is ether; put that token's address there"
            " or, on a local chain, pass `test_token=True`",
            code="asset-mismatch",
        )
    budget = config.parse_budget(asset.currency)
    mint_shortfall(asset, sponsor, sponsor.address, budget)
    with prefix_errors("pay.budget"):
        asset.require_balance(sponsor.address, budget)
    return asset, budget


def _calibrate(
    workspace: Workspace, inputs: CalibrationInputs, seed: int | None, is_required: bool
) -> CalibrationRecord | None:
    """Log and return the calibration of `inputs`. Unless it `is_required`, None on a failure."""
    try:
        record = calibrate_undeployed(workspace, inputs, seed)
    except Exception as error:  # A custom policy may raise anything on simulated clients.
        if is_required or not (
            isinstance(error, USER_ERRORS) or inputs.job_spec.rules.committed_code
        ):
            raise
        log.warning("the error rates are unknown: %s", error, extra={"event": "not_calibrated"})
        return None
    for line in summarise_calibration(record.calibration):
        log.info("%s", line, extra={"event": "calibrated"})
    return record


def _require_reliable_verdicts(
    inputs: CalibrationInputs, record: CalibrationRecord | None, has_weak_model: bool
) -> None:
    """Raise CommandError if guard's `record` is over a limit, or another policy's model is weak."""
    if record and inputs.job_spec.rules.policy == ENFORCED_POLICY:
        if not (violations := record.calibration.list_violations()):
            return
        cause, advice = " and ".join(violations), advise_on_violations(record.calibration)
    elif has_weak_model:
        cause = "updates could not be verified reliably"
        advice = "check the label, lower training.lr in task.toml or add samples"
    else:
        return
    advice += ", or else pass `allow_weak_start=True`"
    if has_weak_model:
        raise CommandError(
            f"warm-up left the first model no better than an untrained one, and {cause}; {advice}",
            code="weak-first-model",
        )
    raise CommandError(f"on this task, {cause}; {advice}", code="unreliable-verdicts")


def _create_coordinator_directory(
    workspace: Workspace,
    journal: DeploymentJournal,
    inputs: CalibrationInputs,
    splits: DataSplits,
    asset: Asset,
    seed: int | None,
    allow_weak_start: bool,
) -> Terms:
    """Calibrate `inputs`, write `journal.draft`, and return the contract's terms."""
    job_spec, engine = inputs.job_spec, inputs.engine
    rules, policy = job_spec.rules, load_committed_policy(job_spec.rules)
    terms = inputs.config.build_terms(
        asset.address, asset.currency, policy.forgive_after, job_spec.compute_commitments()
    )
    weights = engine.layout.decode_model(job_spec.first_model).to(engine.device)
    accuracy, summary = summarise_model_quality(job_spec.task, engine, weights, splits.test)
    log.info("on the test data, the first model has %s", summary, extra={"event": "first_model"})
    is_required = rules.policy == ENFORCED_POLICY and not allow_weak_start
    record = _calibrate(workspace, inputs, seed, is_required)
    if not allow_weak_start:
        is_warmed_up = is_warm_up_enabled(rules, policy)
        has_weak_model = is_warmed_up and not _has_learned(engine, weights, splits)
        _require_reliable_verdicts(inputs, record, has_weak_model)
    with closing(Store(journal.draft, create=True)) as store:
        store.save_job_spec(job_spec, splits.test)
        store.save_accuracy(0, accuracy)
    if record:
        storage.save_deployed_record(journal.draft, record)
    ensure_certificate(journal.draft)  # Now, so that all copies of the directory share it.
    return terms
