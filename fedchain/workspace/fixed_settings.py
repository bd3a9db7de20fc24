"""Rejects a setting that was edited after `deploy` fixed it, as the edit would have no effect."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from coordinator.rules import Rules
from coordinator.storage.database import StateDatabase
from fedchain.errors import USER_ERRORS, CommandError
from fedchain.workspace.config import FederationConfig, format_duration
from fedchain.workspace.directory import Workspace
from fedchain.workspace.invitation import Invitation
from fl_common.atomic_io import replace_file
from fl_common.settings import read_settings_text, read_toml
from fl_core.plugins import get_spec_path
from fl_core.task import DataFiles, Task
from fl_ledger.contract.federation import Federation
from fl_ledger.contract.records import FIXED_POINT_ONE, Terms

SNAPSHOT_NAME = "settings.json"
"""In the coordinator's directory. The chain has no record of `[data]`, or of what was a default."""

_FIXED_SECTIONS = {"pay", "members", "rules", "data"}
_SECRET_SETTINGS = {"data.seed"}
_MAX_NAMED_CHANGES = 5
_ADVICE = "undo the edit, or deploy a new federation from another directory"

SettingValues = Mapping[str, Any]


def save_config_snapshot(config: FederationConfig, coordinator_directory: Path) -> None:
    """Save `config` in `coordinator_directory`, to detect later edits."""
    replace_file(coordinator_directory / SNAPSHOT_NAME, config.model_dump_json().encode())


def read_deployed_config(workspace: Workspace) -> FederationConfig:
    """Return the config of `workspace` as it was deployed, but with its current `[rounds]`."""
    config = workspace.read_config()
    snapshot = _read_config_snapshot(workspace.coordinator_path / SNAPSHOT_NAME)
    return snapshot.model_copy(update={"rounds": config.rounds}) if snapshot else config


def read_deployed_task(workspace: Workspace, federation: Federation) -> Task:
    """Return the task in `workspace`. Raise CommandError unless `federation` commits to it."""
    task, task_hash = workspace.read_task(), federation.terms.task_hash
    if task.compute_digest() == task_hash:
        return task
    deployed = next(
        (t for t in _read_task_copies(workspace) if t.compute_digest() == task_hash), None
    )
    if deployed is not None:
        if task.code != deployed.code and task.code is not None:
            name = read_toml(workspace.task_path).get("code_file", workspace.task_path.name)
            raise CommandError(
                f"the code in {workspace.path / name} was changed after `deploy`; {_ADVICE}",
                code="changed-after-deploy",
            )
        current, expected = (each.model_dump(mode="json") for each in (task, deployed))
        _require_equal(workspace.task_path, current, expected)
    raise CommandError(
        f"{workspace.task_path} is not the task that {federation.address} commits to; check"
        f" `contract=`, {_ADVICE}",
        code="task-mismatch",
    )


def require_deployed_config(
    workspace: Workspace, federation: Federation, deployed_rules: Rules | None = None
) -> None:
    """Raise CommandError if a fixed setting in `workspace` differs from its deployed value.

    Without a snapshot, compare with the terms of `federation` and any `deployed_rules`.
    """
    config, path = workspace.read_config(), workspace.config_path
    if deployed_rules is not None:
        _require_deployed_policy_file(workspace, deployed_rules)
    if snapshot := _read_config_snapshot(workspace.coordinator_path / SNAPSHOT_NAME):
        # An operator's copy may leave out where the sponsor's data is.
        sections = _FIXED_SECTIONS - (set() if config.data else {"data"})
        current, expected = (
            c.model_dump(mode="json", include=sections) for c in (config, snapshot)
        )
        if config.data and snapshot.data:
            for key in _find_moved_files(workspace, snapshot.data):
                expected["data"][key] = current["data"][key]
        _require_equal(path, current, expected)
        return
    _require_deployed_terms(path, config, federation)
    if deployed_rules is not None:
        names = {"policy", "selection", "warm_up", "settings"}
        current, expected = (r.model_dump(include=names) for r in (config.rules, deployed_rules))
        # The deployed settings have every default written out.
        current["settings"] = expected["settings"] | current["settings"]
        _require_equal(path, {"rules": current}, {"rules": expected})


def _find_moved_files(workspace: Workspace, deployed: DataFiles) -> list[str]:
    """Return the keys of `[data]` whose deployed path is gone. The coordinator has a copy."""
    files = deployed.map_paths(lambda path: workspace.path / path.expanduser())
    return [key for key, value in files if isinstance(value, Path) and not value.exists()]


def _require_deployed_policy_file(workspace: Workspace, rules: Rules) -> None:
    """The committed code is what runs, so the file may be missing, but may not differ."""
    if rules.committed_code is None:
        return
    candidates = (get_spec_path(rules.policy), workspace.path / get_spec_path(rules.policy))
    path = next(filter(Path.is_file, candidates), None)
    if path is not None and read_settings_text(path) != rules.committed_code:
        raise CommandError(
            f"the policy file {path} was changed after `deploy`, and the terms commit to its code;"
            " undo the edit, or move the file away to run the deployed code",
            code="changed-after-deploy",
        )


def _read_task_copies(workspace: Workspace) -> Iterator[Task]:
    with suppress(*USER_ERRORS, OSError):
        yield Invitation.read(workspace.invitation_path).task

    with suppress(*USER_ERRORS), closing(StateDatabase(workspace.coordinator_path)) as database:
        yield database.read_task()


def _read_config_snapshot(path: Path) -> FederationConfig | None:
    try:
        return FederationConfig.model_validate_json(path.read_bytes())
    except (FileNotFoundError, PermissionError):
        return None
    except ValidationError:
        raise CommandError(
            f"{path} is damaged, or from a later release; delete it", code="file-damaged"
        ) from None


def _require_deployed_terms(path: Path, config: FederationConfig, federation: Federation) -> None:
    asset, terms = federation.asset, federation.terms
    if (
        federation.node.is_local
        and asset.is_test_token
        and config.parse_asset_address() != asset.address
    ):
        config = config.convert_to_token(asset)
    # Amounts can be parsed only in their own asset.
    _require_equal(path, {"pay.asset": config.parse_asset_address()}, {"pay.asset": terms.asset})
    hashes = {name: value for name, value in asdict(terms).items() if isinstance(value, bytes)}
    current = config.build_terms(terms.asset, asset.currency, terms.forgive_after, hashes)
    _require_equal(path, format_terms(current, federation), format_terms(terms, federation))


def format_terms(terms: Terms, federation: Federation) -> SettingValues:
    """Return `terms` in the notation of federation.toml, with the currency of `federation`."""
    return {
        "pay.rewards": [federation.format_amount(units * terms.unit) for units in terms.rewards],
        "pay.stake": federation.format_amount(terms.stake),
        "pay.vesting": format_duration(terms.epoch_length),
        "pay.notice": format_duration(terms.notice),
        "members.open_admission": terms.open_admission,
        "members.max_per_round": terms.max_clients,
        "members.strike_limit": terms.strike_limit,
        "members.forgive_after": terms.forgive_after,
        "members.reputation_weight": round(terms.beta / FIXED_POINT_ONE, 6),
    }


def _require_equal(path: Path, current: SettingValues, deployed: SettingValues) -> None:
    changes = list(_describe_changes(current, deployed))
    if not changes:
        return
    described = ", and ".join(changes[:_MAX_NAMED_CHANGES])
    if (unnamed_count := len(changes) - _MAX_NAMED_CHANGES) > 0:
        described += f", and {unnamed_count} more settings differ"
    is_budget = changes[0].startswith("pay.budget ")
    advice = "undo the edit, and add money with `fedchain fund`" if is_budget else _ADVICE
    raise CommandError(
        f"{path} was changed after `deploy`: {described}; {advice}", code="changed-after-deploy"
    )


def _describe_changes(
    current: SettingValues, deployed: SettingValues, prefix: str = ""
) -> Iterator[str]:
    for key in {**deployed, **current}:
        name, value, expected = f"{prefix}{key}", current.get(key), deployed.get(key)
        if isinstance(value, dict) and isinstance(expected, dict):
            yield from _describe_changes(value, expected, f"{name}.")
        elif value != expected and name in _SECRET_SETTINGS:
            yield f"{name} differs"
        elif value != expected:
            yield f"{name} is {_format_value(value)}, not {_format_value(expected)}"


def _format_value(value: object) -> str:
    text = "unset" if value is None else json.dumps(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
