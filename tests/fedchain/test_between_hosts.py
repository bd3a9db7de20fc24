"""A sponsor and a client in two network namespaces, connected only by a veth pair."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest
from eth_account import Account

from fl_ledger.accounts.keystore import save_key
from tests.support.calibration import cache_stub_calibration
from tests.support.ledger import hash_label
from tests.support.network import TIMEOUT_SECONDS, wait_until
from tests.support.nodes import find_foundry_binary

SERVER, CLIENT = "10.77.0.1", "10.77.0.2"
ALICE = Account.from_key(hash_label("alice"))
REWARD = 10**7


@dataclass
class Host:
    stack: ExitStack
    directory: Path
    pid: int = 0

    def _build_args(self, command):
        enter = f"nsenter -t {self.pid} -U -n --preserve-credentials" if self.pid else ""
        args = [sys.executable, "-P", "-m", *command] if command[0] == "fedchain" else command
        return [*enter.split(), *args]

    def start(self, command, log):
        with (self.directory / log).open("w") as output:
            process = subprocess.Popen(
                self._build_args(command.split()), cwd=self.directory, stdout=output, stderr=output
            )
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def run(self, command, status=0):
        completed = subprocess.run(
            self._build_args(command.split()),
            cwd=self.directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        assert completed.returncode == status, completed.stderr
        return json.loads(completed.stdout) if "--json" in command else completed.stderr

    def create_host(self, directory, flags):
        directory.mkdir()
        namespace_process = self.start(f"unshare {flags} sleep 3600", f"{directory.name}.log")
        wait_until(lambda: Path(f"/proc/{namespace_process.pid}/comm").read_text() == "sleep\n")
        return Host(self.stack, directory, namespace_process.pid)


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    probe = ["unshare", "-rn", "ip", "link", "add", "type", "veth"]
    tools = map(shutil.which, ("unshare", "nsenter", "ip"))
    if not all(tools) or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("network namespaces are not permitted here")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with ExitStack() as stack:
        sponsor = Host(stack, tmp_path).create_host(tmp_path / "sponsor", "-rn")
        client = sponsor.create_host(tmp_path / "client", "-n")
        sponsor.run(f"ip link add cable type veth peer name cable netns {client.pid}")
        for host, address in ((sponsor, SERVER), (client, CLIENT)):
            host.run(f"ip address add {address}/24 dev cable")
            host.run("ip link set cable up")
            host.run("ip link set lo up")
        yield sponsor, client


def test_a_new_client_on_another_host_is_paid_over_pinned_tls(hosts):
    sponsor, client = hosts
    sponsor.start(f"{find_foundry_binary('anvil')} --host 0.0.0.0 --hardfork prague", "anvil.log")
    sponsor.run("fedchain init")
    cache_stub_calibration(sponsor.directory)
    wait_until(lambda: "Listening" in (sponsor.directory / "anvil.log").read_text())
    sponsor.run("fedchain deploy --test-token --seed 0")
    sponsor.run(
        f"fedchain invite {ALICE.address} --gas 0.01ether"
        f" --coordinator-url https://{SERVER}:8470 --node-url http://{SERVER}:8545"
    )
    coordinator_command = "fedchain coordinator --host 0.0.0.0 --rounds 2 --min-clients 1"
    coordinator = sponsor.start(coordinator_command, "coordinator.log")

    invitation = json.loads((sponsor.directory / "invitation.json").read_text())
    forged = invitation | {"tls_fingerprint": hash_label("another").hex()}
    for name, fields in (("invitation.json", invitation), ("forged.json", forged)):
        (client.directory / name).write_text(json.dumps(fields))
    (client.directory / "password").write_text("correct horse")
    save_key(client.directory / "key", ALICE, "correct horse", light=True)
    as_alice = "--keystore key --password-file password --confirmations 0"
    client_options = f"{as_alice} --shard 1/2"

    failure = client.run(f"fedchain client forged.json {client_options} --yes --json", 1)
    assert failure["code"] == "certificate-mismatch"
    preflight = client.run(f"fedchain client invitation.json {client_options} --check --json")
    assert preflight["labels"] == "agree"

    coordinator.kill()  # The same invitation must still hold.
    coordinator.wait()
    coordinator = sponsor.start(coordinator_command, "coordinator.log")
    failure = client.run(f"fedchain client invitation.json {client_options} --json", 1)
    assert failure["code"] == "confirmation-required"
    assert "--yes to join" in failure["error"]
    account_status = client.run(f"fedchain client invitation.json {client_options} --yes --json")
    assert account_status["unvested"] == 2 * REWARD
    assert coordinator.wait(TIMEOUT_SECONDS) == 0

    sponsor.run("fedchain close --skip-notice")
    payout = client.run(f"fedchain claim invitation.json {as_alice} --yes --json")
    assert (payout["pay"], payout["stake"]) == (2 * REWARD, 2 * REWARD)
