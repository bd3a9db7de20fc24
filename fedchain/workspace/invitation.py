"""The invitation file that a client needs. It is untrusted, and is verified against the chain."""

import json
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field
from pydantic_core import from_json

from coordinator.commitment import PolicyDisclosure
from fedchain.calibration.result import HonestRates
from fedchain.errors import CommandError
from fl_common.canonical import dump_canonical
from fl_common.errors import TaskError
from fl_common.format_version import check_format_version
from fl_common.settings import Settings
from fl_core.task import Task
from fl_ledger.contract.federation import Federation
from fl_ledger.providers.rpc_node import RpcNode
from fl_node.membership import require_task

FORMAT_VERSION = 3
MAX_BYTES = 8 << 20

Url = Annotated[str, Field(pattern="^https?://[!-~]+$", max_length=2000)]


class Invitation(Settings):
    """It holds no secret, and is the same for every client: admission is on chain."""

    format: Literal[1, 2, 3] = 1
    """3 if it has a `calibration`, or else 2 if it has a `policy` or `deadline_seconds`."""
    node_url: Url | None = None
    chain_id: int = Field(ge=0, lt=2**64)
    contract: str = Field(pattern="^0x[0-9a-fA-F]{40}$")
    coordinator_url: Url
    tls_fingerprint: str | None = Field(default=None, pattern="^[0-9a-f]{64}$")
    task: Task
    policy: PolicyDisclosure | None = None
    deadline_seconds: int | None = Field(default=None, ge=1, lt=2**32)
    """When the invitation was written. It is not on chain, and the sponsor can change it."""
    calibration: HonestRates | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        """Return the invitation at `path`. Raise CommandError if it is too large or invalid."""
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise CommandError(
                f"{path} exceeds an invitation's limit of 8 MiB; check the path",
                code="file-too-large",
            )
        try:
            # py-evm lifts the recursion limit, so deep nesting would crash `json.loads`.
            fields = from_json(content.decode("utf-8-sig"))
        except ValueError:
            fields = None
        if not isinstance(fields, dict) or type(fields.get("format")) is not int:
            raise CommandError(
                f"{path} is not an invitation, or is damaged; get the file that `fedchain invite`"
                " wrote",
                code="invalid-invitation",
            )
        check_format_version(path, fields["format"], FORMAT_VERSION)
        try:
            return cls.parse(fields, str(path))
        except TaskError as error:
            cause = str(error).rpartition("; ")[0] or str(error)
            raise CommandError(
                f"{cause[:400]}; ask the sponsor for a new invitation", code="invalid-invitation"
            ) from None

    def encode(self) -> bytes:
        """Return the file's content. Raise CommandError if it exceeds `MAX_BYTES`."""
        content = json.dumps(dump_canonical(self), indent=1).encode() + b"\n"
        if len(content) > MAX_BYTES:
            raise CommandError(
                f"the task makes an invitation of {len(content):,} bytes, over the limit of 8 MiB;"
                " shorten it",
                code="file-too-large",
            )
        return content

    def connect_node(self, rpc_url: str | None = None, confirmations: int | None = None) -> RpcNode:
        """Return the node at `rpc_url` or else `node_url`, which waits for `confirmations`.

        A node can falsify anything, so the client's own takes precedence. Raise CommandError if
        there is no URL.
        """
        if not (url := rpc_url or self.node_url):
            raise CommandError(
                f"the invitation names no node; pass `rpc_url=` with one for chain {self.chain_id}",
                code="missing-rpc-url",
            )
        return RpcNode(url, confirmations)

    def open_federation(self, node: RpcNode) -> Federation:
        """Return the contract on `node`. Raise unless its chain, task and policy match."""
        if node.chain_id != self.chain_id:
            raise CommandError(
                f"the invitation is for chain {self.chain_id}, but {node.origin} serves chain"
                f" {node.chain_id}; check `rpc_url=` and ETH_RPC_URL",
                code="wrong-chain",
            )
        federation = Federation(node, self.contract)
        require_task(federation, self.task)
        if self.policy and self.policy.compute_digest() != federation.terms.policy_hash:
            raise CommandError(
                f"the invitation names the policy {self.policy.name!r:.80}, but"
                f" {federation.address} commits to another; ask the sponsor for a new invitation",
                code="policy-mismatch",
            )
        return federation
