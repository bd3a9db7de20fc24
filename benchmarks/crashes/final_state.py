"""The final state of a run, for comparison with the fault-free run."""

from contextlib import closing
from typing import Any

from benchmarks.crashes.run import CLIENTS, FederationRun, RunError
from coordinator.storage.archive import Archive
from fedchain.inference.bundle import Bundle
from fedchain.workspace.directory import Workspace
from fl_ledger.accounts.dev_accounts import get_dev_account
from fl_ledger.contract.federation import Federation, decode_settlement
from fl_ledger.contract.records import Verdict
from fl_ledger.providers.json_rpc import JsonRpcClient, parse_quantity
from fl_ledger.providers.rpc_node import RpcNode
from fl_ledger.receipts import ReceiptFile


def _require(condition: object, message: str) -> None:
    if not condition:
        raise RunError(message)


def read_final_state(run: FederationRun) -> dict[str, Any]:
    """Raise RunError unless the audit is clean, and each update was recorded and paid once."""
    workspace, node = Workspace(run.directory), RpcNode(run.url)
    report: Any = run.run_audit(
        *("--replay", workspace.coordinator_path, "--receipts", run.directory / "homes"),
        *("--device", "cpu"),
    )
    _require(report["ok"], f"the audit found {report['problems']}")
    federation = Federation(node, workspace.read_contract_address(node.chain_id))
    events = federation.iter_events(0, node.get_block_number())
    settlements = [decode_settlement(event) for event in events if event.name == "RoundSettled"]
    _require(
        len(settlements) == run.rounds, f"{len(settlements)} rounds were settled, not {run.rounds}"
    )

    for member, name, account in zip(
        federation.get_members(), CLIENTS, report["clients"], strict=True
    ):
        entries = [
            e for settlement in settlements for e in settlement.entries if e.client == member.id
        ]
        _require(len(entries) == run.rounds, f"{name} has {len(entries)} updates on chain")
        expected_pay = federation.terms.get_reward(0) * sum(
            e.verdict == Verdict.ACCEPTED for e in entries
        )
        _require(
            account["claimed"] == expected_pay > 0,
            f"{name} claimed {account['claimed']}, expected {expected_pay}",
        )
        (path,) = run.get_home(name).glob("receipts/*/*.jsonl")
        receipted = [record.receipt.update_hash for record in ReceiptFile(path).read()]
        hashes = [entry.update_hash for entry in entries]
        # The coordinator does not wait for a client that died in the last round.
        _require(receipted in (hashes, hashes[:-1]), f"{name} has {len(receipted)} receipts")

    bundle = Bundle.read(run.directory / "model")
    _require(
        bundle.model_hash == report["model"].removeprefix("0x"), "the bundle is not the final model"
    )
    _require(not (run.directory / ".deploy").exists(), "the deployment is unfinished")
    endpoint = JsonRpcClient(run.url)
    senders = [get_dev_account(index).address for index in range(2 + len(CLIENTS))]
    with closing(Archive(workspace.coordinator_path)) as archive:
        return {
            "settlements": settlements,
            # As text, since a signal may be NaN, which does not equal itself.
            "evidence": [
                repr(archive.read_evidence(settlement.round)) for settlement in settlements
            ],
            "policy's memory": [
                archive.read_memory_hash(settlement.round) for settlement in settlements
            ],
            "accuracies": archive.read_accuracies(),
            "balances": [report[key] for key in ("contract", "funded", "refunded", "balance")],
            "transaction counts": [
                endpoint.request(parse_quantity, "eth_getTransactionCount", sender, "latest")
                for sender in senders
            ],
        }
