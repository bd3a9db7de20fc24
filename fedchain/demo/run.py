"""Run the demo, from an empty directory to an audit and a report."""

import logging
import secrets
import shlex
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from eth_account import Account
from eth_account.signers.local import LocalAccount

from coordinator.job_spec import train_first_model
from coordinator.policies.registry import load_policy
from fedchain.demo.processes import POLL_SECONDS, ChildProcess, ProcessGroup, read_log_events
from fedchain.errors import CommandError
from fedchain.operations.claim import claim_all
from fedchain.operations.deploy import deploy_federation
from fedchain.report.federation import build_federation_page
from fedchain.report.scores import ScoreHistory, read_scores
from fedchain.report.writing import require_replaceable, write_page
from fedchain.workspace.directory import Workspace
from fedchain.workspace.offer import Offer
from fl_common.progress import ProgressCallback, report_progress
from fl_core import metrics
from fl_core.behaviours import load_behaviour
from fl_core.data.formats.npz import write_npz
from fl_core.data.partition import DataSplits
from fl_core.data.samples import Samples
from fl_core.devices import resolve_device
from fl_core.engine_factory import build_engine
from fl_core.progress import track
from fl_core.task import Task
from fl_ledger.accounts.keystore import save_key
from fl_ledger.amounts import ETHER
from fl_ledger.audit.reconciliation import Audit, audit_federation
from fl_ledger.contract.asset import Asset
from fl_ledger.contract.federation import Federation
from fl_ledger.providers.rpc_node import RpcNode

log = logging.getLogger(__name__)

# Many processes share the cores, so none may busy-wait.
_PASSIVE_WAIT_ENV = {"OMP_WAIT_POLICY": "passive"}
_SINGLE_THREAD_ENV = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


@dataclass(frozen=True)
class DemoConfig:
    """The demo's options. `behaviours` has one entry per client."""

    task: Task
    behaviours: list[str]
    policy: str
    rounds: int
    token: bool
    rpc_url: str | None
    data_dir: Path | None
    device: str
    report: Path


def _extract_event_fields(event: dict[str, Any]) -> dict[str, Any]:
    """Return a child's `event` without the fields that the demo's own log adds."""
    return {
        k: v for k, v in event.items() if k not in ("time", "level", "command", "pid", "message")
    }


class Demo:
    """One run of the demo. The constructor validates `config` before anything is written."""

    def __init__(self, config: DemoConfig, directory: Path) -> None:
        if directory.exists() and any(directory.iterdir()):
            raise CommandError(
                f"{directory} is not empty; pass a new directory as `directory=`",
                code="output-exists",
            )
        require_replaceable(config.report)
        for behaviour in config.behaviours:
            load_behaviour(behaviour)
        load_policy(config.policy, {})
        self._config = config
        self._device = resolve_device(config.device)
        self._splits = DataSplits(config.task, config.data_dir)
        self._shards = self._splits.partition_clients(len(config.behaviours))
        self._directory = directory.resolve()
        self._workspace = Workspace(self._directory)
        self._client_names = [f"client-{number}" for number in range(1, len(config.behaviours) + 1)]

    def run(self) -> tuple[dict[str, Any], Audit]:
        """Deploy, train, close and claim, write the report, and return the result and the audit.

        Raises `CommandError` if the node is not local, or if a child process fails.
        """
        if self._config.rpc_url and not RpcNode(self._config.rpc_url).is_local:
            raise CommandError(
                "the demo advances the chain's clock, so `rpc_url=` must name a local chain",
                code="not-local-chain",
            )
        for directory in (self._directory, self._config.report.parent):
            directory.mkdir(parents=True, exist_ok=True)
        with ProcessGroup(self._directory / "logs") as self._children:
            chain = None if self._config.rpc_url else self._start_chain()
            keys = self._create_keys(["sponsor", "coordinator", *self._client_names])
            sponsor_accuracy = self._measure_sponsor_accuracy()
            self._url = chain.wait_for_url() if chain else str(self._config.rpc_url)
            node = RpcNode(self._url)
            federation = self._deploy(node, keys)
            arguments = shlex.join([str(self._directory), "--rpc-url", node.origin])
            log.info("to watch it live: fedchain dashboard %s", arguments)
            with report_progress("rounds") as set_progress:
                self._train(federation, keys, set_progress)
            self._close(federation, keys)
            audit = audit_federation(federation)
            scores = read_scores(self._workspace.coordinator_path, federation.terms, private=False)
            behaviours = dict(enumerate(self._config.behaviours, start=1))
            page = build_federation_page(federation, audit, scores, behaviours=behaviours)
            write_page(page, self._config.report)
            return self._build_result(audit, scores, sponsor_accuracy), audit

    def _start_chain(self) -> ChildProcess:
        log.info("starting a local chain")
        return self._children.start(
            "chain", "chain", "--dir", self._directory / "chain", "--port", 0
        )

    def _create_keys(self, names: list[str]) -> dict[str, LocalAccount]:
        password = secrets.token_hex(32)
        keys = {name: Account.create() for name in names}
        for name, key in keys.items():
            save_key(self._directory / "keystores" / name, key, password, light=True)
        (self._directory / "password").touch(mode=0o600)
        (self._directory / "password").write_text(password)
        return keys

    def _measure_sponsor_accuracy(self) -> float:
        """Return the test accuracy of a model trained on the warm-up and validation samples."""
        splits, task = self._splits, self._config.task
        parts = [splits.dataset.to_samples(part) for part in (splits.warmup, splits.validation)]
        sponsor_samples = Samples(
            torch.cat([part.x for part in parts]), torch.cat([part.y for part in parts])
        )
        test = splits.dataset.to_samples(splits.test)
        engine = build_engine(task, self._device, task.split.seed)
        # Stopping at the best test loss favours the sponsor, so the comparison is conservative.
        return metrics.compute_accuracy(
            engine, train_first_model(engine, task.training, sponsor_samples, test), test
        )

    def _deploy(self, node: RpcNode, keys: dict[str, LocalAccount]) -> Federation:
        config, sponsor = self._config, keys["sponsor"]
        for key in keys.values():
            node.request_faucet_funds(key.address)
        asset = Asset.deploy_test_token(node, sponsor) if config.token else Asset(node)
        reward = asset.currency.parse("10 TEST") if config.token else ETHER.parse("0.001 ether")
        budget, stake = reward * config.rounds * len(self._client_names), 2 * reward
        if config.token:
            asset.mint(sponsor, sponsor.address, budget)
            for name in self._client_names:
                asset.mint(sponsor, keys[name].address, stake)
        format_amount = asset.currency.format
        address = asset.address if config.token else "ether"
        offer = Offer(
            config.policy,
            config.rounds,
            address,
            format_amount(reward),
            format_amount(stake),
            format_amount(budget),
        )
        self._workspace.create(config.task, offer)
        federation = deploy_federation(
            self._workspace,
            node,
            sponsor,
            keys["coordinator"].address,
            data_dir=config.data_dir,
            device=self._device,
            confirm=lambda _step: None,
            seed=config.task.split.seed,
            allow_weak_start=True,
        )
        log.info("deployed %s with %s", federation.address, federation.format_amount(budget))
        federation.invite(sponsor, [keys[name].address for name in self._client_names])
        # Joining in order fixes the ids, so that a run is reproducible.
        for name in self._client_names:
            federation.join(keys[name])
        return federation

    def _start_party(
        self, name: str, command: str, *args: object, env: dict[str, str]
    ) -> ChildProcess:
        return self._children.start(
            name if command in name else f"{name}-{command}",
            *(command, "--dir", self._directory, "--rpc-url", self._url, "--account", name),
            *("--password-file", self._directory / "password", *args),
            env={"FEDCHAIN_HOME": str(self._directory), **env},
        )

    def _train(
        self, federation: Federation, keys: dict[str, LocalAccount], set_progress: ProgressCallback
    ) -> None:
        config, event_log = self._config, self._directory / "logs" / "coordinator.jsonl"
        log.info("starting the coordinator and %d clients", len(self._client_names))
        coordinator = self._start_party(
            *("coordinator", "coordinator", "--port", 0, "--device", config.device),
            *("--min-clients", len(self._client_names), "--log", event_log),
            env=_PASSIVE_WAIT_ENV,
        )
        (self._directory / "data").mkdir()
        clients = {}
        for name, behaviour, rows in zip(
            self._client_names, config.behaviours, self._shards, strict=True
        ):
            data = self._directory / "data" / f"{name}.npz"
            write_npz(data, self._splits.train[rows])
            clients[name] = self._start_party(
                *(name, "client", "--coordinator", coordinator.wait_for_url(), "--data", data),
                *("--behaviour", behaviour, "--patience", config.rounds, "--device", config.device),
                "--skip-label-check",  # The demo shows the policy's false refusals too.
                env=_SINGLE_THREAD_ENV,
            )

        event_count = 0
        while True:
            running = coordinator.process.poll() is None
            events = read_log_events(event_log)
            for event in events[event_count:]:
                if event["event"] == "paused":
                    raise CommandError(
                        f"the demo's coordinator {event['message']}", code="demo-process-failed"
                    )
                if event["event"] == "round_settled":
                    log.info("%s", event["message"], extra=_extract_event_fields(event))
                    set_progress(event["round"], config.rounds)
            event_count = len(events)
            if not running:
                return coordinator.wait_for_success()
            for name in [name for name, child in clients.items() if child.process.poll()]:
                member = federation.get_member(keys[name].address)
                if not (member and member.banned):
                    raise clients[name].build_error()
                del clients[name]
            if not clients:
                log.info("every client is banned")
                coordinator.process.kill()
                coordinator.process.wait()
                return None
            time.sleep(POLL_SECONDS)

    def _close(self, federation: Federation, keys: dict[str, LocalAccount]) -> None:
        log.info("closing, and moving the chain's clock past the notice")
        federation.close(keys["sponsor"])
        federation.node.advance_time(federation.terms.notice + 1)
        claim_all(federation, keys["sponsor"], keys["sponsor"].address)
        log.info("clients claim their pay")
        members = zip(self._client_names, federation.get_members(), strict=True)
        claimants = [name for name, member in members if member.vested or not member.banned]
        claims = [self._start_party(name, "claim", env={}) for name in claimants]
        for claim in track(claims, "claims", len(claims)):
            claim.wait_for_success()

    def _build_result(
        self, audit: Audit, scores: ScoreHistory, sponsor_accuracy: float
    ) -> dict[str, Any]:
        accuracies, report = scores.by_round, audit.to_json()
        return {
            "contract": audit.contract,
            "rounds": report["rounds"],
            "accuracy": accuracies[max(accuracies)],
            "initial_accuracy": accuracies[0],
            "sponsor_accuracy": sponsor_accuracy,
            "model_hash": audit.ledger_state.model.hex(),
            "audit": report,
            "report": str(self._config.report),
            "clients": [
                {**client, "behaviour": behaviour, "samples": len(rows)}
                for client, behaviour, rows in zip(
                    report["clients"], self._config.behaviours, self._shards, strict=True
                )
            ],
        }
