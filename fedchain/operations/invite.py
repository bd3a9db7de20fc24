"""Builds the invitation, admits clients on chain, and funds their gas and stake."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from coordinator.http.certificate import compute_certificate_fingerprint, ensure_certificate
from fedchain.calibration.storage import read_honest_rates
from fedchain.consent import Confirm
from fedchain.errors import CommandError
from fedchain.operations import test_token
from fedchain.workspace.deployed_policy import find_disclosure
from fedchain.workspace.directory import Workspace
from fedchain.workspace.fixed_settings import read_deployed_task, require_deployed_config
from fedchain.workspace.invitation import Invitation
from fl_common.loopback import COORDINATOR_URL
from fl_ledger.contract.asset import Asset
from fl_ledger.contract.federation import Federation
from fl_ledger.contract.records import MemberStatus
from fl_ledger.providers.node import Sender
from fl_node.http_client import parse_url


@dataclass(frozen=True)
class FundingTransfer:
    to: str
    asset: Asset
    amount: int

    def __str__(self) -> str:
        return f"{self.asset.currency.format(self.amount)} to {self.to}"


def build_invitation(
    workspace: Workspace,
    federation: Federation,
    path: Path,
    *,
    node_url: str | None = None,
    coordinator_url: str | None = None,
    certificate: Path | None = None,
    pin: bool = True,
) -> Invitation:
    """Return the invitation to `federation`, with the task and the policy in `workspace`.

    `node_url` and `coordinator_url` default to those in this federation's invitation at `path`.
    With `pin`, an https coordinator is pinned to `certificate`, or else to its own. Raise
    CommandError if `path` holds something else, or if a fixed setting was changed.
    """
    task = read_deployed_task(workspace, federation)
    if workspace.config_path.exists():
        require_deployed_config(workspace, federation)
    fields = {
        "chain_id": federation.node.chain_id,
        "contract": federation.address,
        "task": task,
        "node_url": federation.node.shareable_url,
        "coordinator_url": COORDINATOR_URL,
    }
    if previous := _read_previous_invitation(path, federation):
        fields |= {key: value for key, value in previous if key != "task" and value is not None}
    if disclosure := find_disclosure(workspace, federation.terms.policy_hash):
        fields |= {"format": 2, "policy": disclosure}
    if workspace.config_path.exists():
        fields |= {"format": 2, "deadline_seconds": workspace.read_config().rounds.deadline}
    if rates := read_honest_rates(workspace, federation.terms.first_model):
        fields["calibration"] = rates
    if "calibration" in fields:  # It may come from the previous invitation.
        fields["format"] = 3
    if node_url:
        fields["node_url"] = node_url
    if coordinator_url:
        fields["coordinator_url"] = coordinator_url

    url = parse_url(str(fields["coordinator_url"]))
    if certificate and not (pin and url.scheme == "https"):
        raise CommandError(
            "`tls_cert=` is for pinning; pass an https:// `coordinator_url=` with it, and omit"
            " `pin=False`",
            code="conflicting-options",
        )
    if not pin or url.scheme != "https":
        fields["tls_fingerprint"] = None
    elif certificate or coordinator_url:
        certificate = certificate or ensure_certificate(workspace.coordinator_path)
        fields["tls_fingerprint"] = compute_certificate_fingerprint(certificate)
    return Invitation.parse(fields, "the invitation")


def _read_previous_invitation(path: Path, federation: Federation) -> Invitation | None:
    if not path.exists():
        return None
    try:
        previous = Invitation.read(path)
    except CommandError:
        raise CommandError(
            f"{path} exists and is not an invitation; pass another `out=`", code="output-exists"
        ) from None
    is_same_chain = previous.chain_id == federation.node.chain_id
    return previous if is_same_chain and previous.contract == federation.address else None


def admit_clients(
    federation: Federation,
    sponsor: Sender,
    addresses: Sequence[str],
    *,
    confirm: Confirm,
    tier: int = 0,
    gas: int = 0,
    cover_stake: bool = False,
) -> tuple[list[FundingTransfer], list[str]]:
    """Invite `addresses` to `federation` at `tier`, as `sponsor` and after `confirm`.

    Top each client's ether up to `gas` wei and, with `cover_stake`, its funds up to the stake. Only
    the shortfall is sent, so a retry pays nobody twice. Return the transfers, and the hashes of all
    transactions.
    """
    transfers = _plan_transfers(federation, addresses, gas, cover_stake)
    totals = {
        transfer.asset: sum(other.amount for other in transfers if other.asset is transfer.asset)
        for transfer in transfers
    }
    for asset, total in totals.items():
        test_token.mint_shortfall(asset, sponsor, sponsor.address, total)
        asset.require_balance(sponsor.address, total)
    spending = "".join(
        f", give away {asset.currency.format(total)}" for asset, total in totals.items()
    )
    confirm(f"Invite {', '.join(addresses)}{spending} and pay the gas")

    transactions = federation.invite(sponsor, addresses, tier)
    transactions += [
        transfer.asset.transfer(sponsor, transfer.to, transfer.amount) for transfer in transfers
    ]
    for address in addresses:
        if not gas:
            federation.node.request_faucet_funds(address)
        if federation.node.is_local and not federation.asset.is_ether:  # It costs reads.
            test_token.mint_shortfall(
                federation.asset, sponsor, address, _get_stake_due(federation, address)
            )
    return transfers, [mined.hash for mined in transactions]


def _get_stake_due(federation: Federation, address: str) -> int:
    member = federation.get_member(address)
    return federation.terms.stake if member is None or member.status == MemberStatus.GONE else 0


def _plan_transfers(
    federation: Federation, addresses: Sequence[str], gas: int, cover_stake: bool
) -> list[FundingTransfer]:
    ether = federation.asset if federation.asset.is_ether else Asset(federation.node)
    transfers = []
    for address in addresses:
        required = {ether: gas}
        if cover_stake:
            stake = _get_stake_due(federation, address)
            required[federation.asset] = required.get(federation.asset, 0) + stake
        for asset, amount in required.items():
            if amount and (shortfall := amount - asset.get_balance(address)) > 0:
                transfers.append(FundingTransfer(address, asset, shortfall))
    return transfers
