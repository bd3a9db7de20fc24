"""The operations of a sponsor, and of the operator who runs its coordinator."""

__lazy_modules__ = [
    "fedchain.operations.calibrate",
    "fedchain.operations.coordinate",
    "fedchain.operations.deploy",
    "fedchain.operations.invite",
    "fl_core.devices",
]

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedchain.calibration.result import Calibration
from fedchain.calibration.storage import read_deployed_record
from fedchain.errors import CommandError
from fedchain.operations.calibrate import calibrate_workspace
from fedchain.operations.claim import claim_all
from fedchain.operations.coordinate import build_listener_config, run_coordinator
from fedchain.operations.deploy import deploy_federation
from fedchain.operations.invite import FundingTransfer, admit_clients, build_invitation
from fedchain.operations.test_token import mint_shortfall
from fedchain.parties.party import Party, to_optional_path
from fedchain.session import DEV_COORDINATOR, DEV_SPONSOR
from fedchain.startup import preload_torch
from fedchain.workspace.directory import Location
from fedchain.workspace.invitation import Invitation
from fedchain.workspace.offer import BudgetCapacity
from fl_common.atomic_io import translate_write_errors, write_atomically
from fl_common.loopback import COORDINATOR_PORT
from fl_core.devices import resolve_device
from fl_ledger.amounts import ETHER, prefix_errors
from fl_ledger.errors import LedgerError


@dataclass(frozen=True)
class DeployResult:
    contract: str
    coordinator: str
    asset: str
    budget: int
    tiers: list[BudgetCapacity]
    """What the budget buys in each tier, for the client count that the first round waits for."""
    calibration: Calibration | None


@dataclass(frozen=True)
class FundResult:
    amount: int
    budget: int
    transaction: str


@dataclass(frozen=True)
class InviteResult:
    path: Path
    invitation: Invitation
    addresses: list[str]
    gifts: list["FundingTransfer"]  # Quoted, or the dataclass would trigger the lazy import.
    transactions: list[str]


@dataclass(frozen=True)
class CloseResult:
    closes_at: int
    closed: bool
    refund: int


class Sponsor(Party):
    """The party that deploys, funds and closes a federation, and runs its coordinator."""

    _local_key = DEV_SPONSOR

    def calibrate(
        self, *, seed: int | None = None, data_dir: Location | None = None, device: str = "auto"
    ) -> Calibration:
        """Simulate honest clients and attackers on `device`, and return the policy's error rates.

        It needs no node, and `deploy` reuses the result. `seed` and `data_dir` are those that
        `deploy` will get. Raise CommandError for a `seed` after deployment, or too little data.
        """
        preload_torch()
        return calibrate_workspace(
            self._session.workspace,
            data_dir=to_optional_path(data_dir),
            device=resolve_device(device),
            seed=seed,
        )

    def deploy(
        self,
        *,
        coordinator: str | None = None,
        test_token: bool = False,
        allow_weak_start: bool = False,
        seed: int | None = None,
        data_dir: Location | None = None,
        device: str = "auto",
    ) -> DeployResult:
        """Train the first model on `device`, calibrate, deploy the contract and fund it.

        `coordinator` is an address or a key name, and `data_dir` holds a built-in data set.
        `test_token` and `seed` need a local chain, and any other chain needs `coordinator`. Raise
        CommandError otherwise, or if verdicts would be unreliable, unless `allow_weak_start`.
        """
        session = self._session
        config = session.workspace.read_config()
        if not session.node.is_local and coordinator is None:
            raise CommandError(
                "the coordinator's key stays on a server, so it should not be the sponsor's;"
                " create one with `fedchain key`, and pass `coordinator=`",
                code="missing-coordinator-key",
            )
        if not session.node.is_local and seed is not None:
            raise CommandError(
                "clients could guess `seed=` and evade the checks, and chain"
                f" {session.node.chain_id} is not a local one; omit it",
                code="not-local-chain",
            )
        sponsor = session.load_signer(DEV_SPONSOR)
        coordinator = session.resolve_trusted_address(coordinator or DEV_COORDINATOR)

        preload_torch()
        session.federation = federation = deploy_federation(
            session.workspace,
            session.node,
            sponsor,
            coordinator,
            data_dir=to_optional_path(data_dir),
            device=resolve_device(device),
            confirm=session.confirm,
            seed=seed,
            test_token=test_token,
            allow_weak_start=allow_weak_start,
        )
        terms, budget = federation.terms, federation.get_state().budget
        clients = min(config.rounds.min_clients, terms.max_clients)
        tiers = [
            BudgetCapacity.from_budget(budget, units * terms.unit, clients)
            for units in terms.rewards
        ]
        record = read_deployed_record(session.workspace)
        calibration = record.calibration if record else None
        return DeployResult(
            federation.address, coordinator, terms.asset, budget, tiers, calibration
        )

    def fund(self, amount: str) -> FundResult:
        """Add `amount`, such as `"100 USDC"`, to the budget, and return the new budget.

        Raise CommandError if the payment was mined, but the node then failed.
        """
        session = self._session
        federation = session.federation
        with prefix_errors("amount"):
            value = federation.asset.currency.parse(str(amount))
        funder = session.load_signer(DEV_SPONSOR)
        session.confirm(f"Pay {federation.format_amount(value)} into {federation.address}")
        mint_shortfall(federation.asset, funder, funder.address, value)
        mined = federation.fund(funder, value)
        try:
            budget = federation.get_state().budget
        except LedgerError:  # Its advice is to retry, which would pay twice.
            raise CommandError(
                f"transaction {mined.hash} paid in {federation.format_amount(value)}, but the node"
                " then failed to report the budget; do not repeat the payment, and run"
                " `fedchain status`",
                code="budget-read-failed",
            ) from None
        return FundResult(value, budget, mined.hash)

    def invite(
        self,
        clients: str | Iterable[str] = (),
        *,
        tier: int = 0,
        gas: str | None = None,
        cover_stake: bool = False,
        coordinator_url: str | None = None,
        node_url: str | None = None,
        tls_cert: Location | None = None,
        pin: bool = True,
        out: Location | None = None,
    ) -> InviteResult:
        """Admit `clients`, addresses or key names, at `tier`, and write the invitation to `out`.

        Top each client's ether up to `gas` and, with `cover_stake`, its funds up to the stake. The
        invitation holds `coordinator_url`, `node_url` and, with `pin`, the fingerprint of
        `tls_cert` or of the coordinator's own certificate.
        """
        session = self._session
        federation, path = session.federation, Path(out or session.workspace.invitation_path)
        with prefix_errors("`gas=`"):
            gas_wei = ETHER.parse(str(gas)) if gas else 0
        names = [clients] if isinstance(clients, str) else clients
        addresses = list(dict.fromkeys(map(session.resolve_trusted_address, names)))
        invitation = build_invitation(
            session.workspace,
            federation,
            path,
            node_url=node_url,
            coordinator_url=coordinator_url,
            certificate=to_optional_path(tls_cert),
            pin=pin,
        )
        with (
            translate_write_errors(path.parent),
            write_atomically(path.resolve()) as (temporary_path,),
        ):
            temporary_path.write_bytes(invitation.encode())
        if not addresses:
            return InviteResult(path, invitation, [], [], [])
        transfers, transactions = admit_clients(
            federation,
            session.load_signer(DEV_SPONSOR),
            addresses,
            confirm=session.confirm,
            tier=tier,
            gas=gas_wei,
            cover_stake=cover_stake,
        )
        return InviteResult(path, invitation, addresses, transfers, transactions)

    def coordinate(
        self,
        *,
        rounds: int | None = None,
        min_clients: int | None = None,
        host: str = "127.0.0.1",
        port: int = COORDINATOR_PORT,
        tls: bool = False,
        tls_cert: Location | None = None,
        tls_key: Location | None = None,
        behind_proxy: bool = False,
        out: Location | None = None,
        device: str = "auto",
    ) -> dict[str, Any]:
        """Run up to round `rounds` on `device`, save the model in `out`, and return its metrics.

        The first round waits for `min_clients`. `host`, `port`, `tls`, `tls_cert`, `tls_key` and
        `behind_proxy` configure the listener. The party's key must be the coordinator's.
        """
        session = self._session
        federation, workspace = session.federation, session.workspace
        account = session.load_signer(DEV_COORDINATOR)

        preload_torch()
        listener = build_listener_config(
            workspace,
            host,
            port,
            tls=tls,
            certificate=to_optional_path(tls_cert),
            key=to_optional_path(tls_key),
            behind_proxy=behind_proxy,
        )
        return run_coordinator(
            workspace,
            federation,
            account,
            listener,
            confirm=session.confirm,
            rounds=rounds,
            min_clients=min_clients,
            device=device,
            out=to_optional_path(out),
        )

    def close(self, *, skip_notice: bool = False) -> CloseResult:
        """Set the closing time and, once it has passed, withdraw the unspent budget.

        `skip_notice` advances a local chain's clock to that time, and raises CommandError on any
        other chain.
        """
        session = self._session
        federation, node = session.federation, session.node
        if skip_notice and not node.is_local:
            raise CommandError(
                f"chain {node.chain_id} is not a local one, so its clock cannot be advanced; omit"
                " `skip_notice=True`",
                code="not-local-chain",
            )
        sponsor = session.load_signer(DEV_SPONSOR)
        if not (federation.get_state().close_called or federation.is_closed()):
            session.confirm(f"Close {federation.address} for good")
            federation.close(sponsor)
        closes_at = federation.get_state().closes_at
        if skip_notice:
            node.advance_time(max(closes_at - node.get_timestamp() + 1, 0))

        closed = federation.is_closed()
        payout = (
            claim_all(federation, sponsor, sponsor.address, session.confirm) if closed else None
        )
        return CloseResult(closes_at, closed, payout.refund if payout else 0)
