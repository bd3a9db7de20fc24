"""The operations of any party: status, audit and claim."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from fedchain.calibration.result import HonestRates
from fedchain.calibration.storage import read_honest_rates
from fedchain.consent import get_trust_callback, require_boolean
from fedchain.errors import USER_ERRORS, CommandError
from fedchain.operations.audit import run_audit
from fedchain.operations.claim import Payout, claim_all, describe_empty_claim
from fedchain.operations.status import read_status
from fedchain.session import Session
from fedchain.workspace.deployed_policy import read_policy_status
from fedchain.workspace.directory import Location
from fl_common.settings import get_registered
from fl_ledger.audit.reconciliation import Audit

# The commands read the same. Without ETH_RPC_URL, an invitation's node would replace the user's.
_ENVIRONMENT_VARIABLES = {
    "rpc_url": "ETH_RPC_URL",
    "contract": "FEDCHAIN_CONTRACT",
    "account": "ETH_KEYSTORE_ACCOUNT",
    "keystore": "ETH_KEYSTORE",
    "password_file": "ETH_PASSWORD",
    "max_fee": "FEDCHAIN_MAX_FEE",
}


class ConnectionOptions(TypedDict, total=False):
    """The commands' options for the node and the key. `yes` spends real money without asking."""

    rpc_url: str
    contract: str
    confirmations: int
    account: str
    keystore: Location
    password_file: Location
    max_fee: str
    yes: bool


def to_optional_path(location: Location | None) -> Path | None:
    """Return `location` as a Path, or None if it is None."""
    return None if location is None else Path(location)


class Party:
    """A connection to the federation at `source`, an invitation or a federation's directory."""

    _session: Session
    _local_key: str | None = None

    def __init__(self, source: Location = ".", **connection: Unpack[ConnectionOptions]) -> None:
        for name in connection:
            get_registered("option", name, ConnectionOptions.__annotations__)
        options: dict[str, Any] = {
            name: os.environ.get(variable) or None
            for name, variable in _ENVIRONMENT_VARIABLES.items()
        }
        options |= {name: value for name, value in connection.items() if value is not None}
        options |= {name: to_optional_path(options[name]) for name in ("keystore", "password_file")}
        require_boolean("yes", options.get("yes", False))
        if not (path := Path(source)).exists():
            raise CommandError(
                f"{path} is missing; pass an invitation or a federation's directory",
                code="file-missing",
            )
        if path.is_dir():
            self._session = Session(directory=path, **options)
        else:
            self._session = Session(directory=Path(), invitation_path=path, **options)

    @classmethod
    def from_session(cls, session: Session) -> Self:
        """Return a party that uses `session`, which a command has built from its options."""
        party = cls.__new__(cls)
        party._session = session
        return party

    def format(self, amount: int) -> str:
        """Format `amount`, in the asset's smallest unit, as in `10 USDC`."""
        return self._session.federation.format_amount(amount)

    def status(self, address: str | None = None) -> dict[str, Any]:
        """Return the terms and the state, with the `account` of `address` or of the party's key."""
        session = self._session
        federation = session.federation
        result = read_status(
            federation, session.resolve_address(address) if address else session.get_own_address()
        )
        policy_hash = federation.terms.policy_hash
        result |= read_policy_status(session.workspace, session.invitation, policy_hash)
        result["deadline_seconds"] = self._read_deadline_seconds()
        if session.invitation:
            rates = session.invitation.calibration
        else:
            rates = read_honest_rates(session.workspace, federation.terms.first_model)
        result |= dict(rates) if rates else dict.fromkeys(HonestRates.model_fields)
        if session.invitation:
            result["holds_code"] = session.invitation.task.code is not None
        return result

    def _read_deadline_seconds(self) -> int | None:
        """Return the round deadline, which is not on chain, from the invitation or the config."""
        session = self._session
        if session.invitation:
            return session.invitation.deadline_seconds
        if session.contract:  # The directory may belong to another federation.
            return None
        try:
            return session.workspace.read_config().rounds.deadline
        except USER_ERRORS:  # The status of the funds must not depend on that file.
            return None

    def audit(
        self,
        *,
        receipts: Location | Sequence[Location] = (),
        replay: Location | None = None,
        trust_code: bool = False,
        device: str = "auto",
    ) -> Audit:
        """Return the audit of the contract's events, and of any clients' `receipts`.

        `replay` is a coordinator's directory, whose rounds are recomputed on `device`. Its code
        runs without a prompt only with `trust_code`.
        """
        paths = [receipts] if isinstance(receipts, str | os.PathLike) else receipts
        return run_audit(
            self._session.federation,
            [Path(path) for path in paths],
            to_optional_path(replay),
            trust_code=get_trust_callback(trust_code),
            device=device,
        )

    def claim(self, to: str | None = None) -> Payout:
        """Withdraw vested pay, an unlocked stake and, after closing, unspent deposits.

        Send them `to` an address or a key name, by default the party's own, and return the amounts.
        Raise CommandError if nothing is due.
        """
        session = self._session
        federation, account = session.federation, session.load_signer(self._local_key)
        recipient = session.resolve_trusted_address(to) if to else account.address
        if (payout := claim_all(federation, account, recipient, session.confirm)) is None:
            raise CommandError(
                describe_empty_claim(federation, account.address), code="nothing-to-claim"
            )
        return payout
