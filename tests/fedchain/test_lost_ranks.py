"""The commands over ranks that share no file system, and what they do when one is lost."""

import json
import signal
import sys
import time

import pytest

from fedchain.simulation.experiment import Experiment
from fedchain.simulation.run import run_experiment
from fl_core.distributed.heartbeat import HeartbeatMonitor
from tests.fedchain.test_between_hosts import SERVER, hosts  # noqa: F401
from tests.support.calibration import cache_stub_calibration
from tests.support.errors import raises_code
from tests.support.network import TIMEOUT_SECONDS, wait_until
from tests.support.ranks import create_launcher, get_verdicts

ATTACK_OPTIONS = {"clients": 6, "rounds": 3, "malicious": 0.34, "attack": "free-rider"}
SIMULATE = " ".join(["simulate", *(f"--{name} {value}" for name, value in ATTACK_OPTIONS.items())])


def simulate_locally(seed=0):
    return get_verdicts(
        run_experiment(Experiment.from_options(ATTACK_OPTIONS | {"seed": seed})).to_json()
    )


def test_a_sweep_stops_when_a_rank_is_killed_and_resumes_from_its_saved_runs(tmp_path):
    arguments = f"{SIMULATE} --seeds 0,1,2,3,4,5 --out out --json".split()
    runs_directory = tmp_path / "0/out/runs"
    directories = [tmp_path / "0", tmp_path / "1"]
    for directory in directories:
        directory.mkdir()
    with create_launcher(2) as (_, start_rank):
        leader, worker = (start_rank(rank, arguments, directories[rank]) for rank in (0, 1))
        wait_until(lambda: "run 1/6" in (directories[0] / "0.err").read_text())
        worker.kill()
        assert leader.wait(TIMEOUT_SECONDS) == 1
    failure = json.loads((directories[0] / "0.out").read_text())
    assert failure["code"] == "rank-lost"
    assert failure["error"].startswith("rank 1 on ")
    before = {
        path: path.stat().st_mtime_ns for path in runs_directory.iterdir() if path.stat().st_size
    }
    assert 0 < len(before) < 6

    with create_launcher(2) as (_, start_rank):
        ranks = [start_rank(rank, arguments, directories[rank]) for rank in (0, 1)]
        assert [rank.wait(TIMEOUT_SECONDS) for rank in ranks] == [0, 0]
    assert {path: path.stat().st_mtime_ns for path in before} == before
    runs = [json.loads(path.read_text()) for path in runs_directory.iterdir()]
    assert {run["settings"]["seed"]: get_verdicts(run) for run in runs} == {
        seed: simulate_locally(seed) for seed in range(6)
    }
    assert {path.name: path.read_text() for path in directories[1].iterdir()} == {
        "1.out": "",
        "1.err": "",
    }


class FakeChannel:
    """A channel to a rank 1 that sends `heartbeat_count` heartbeats, and then blocks."""

    peer = 1

    def __init__(self, heartbeat_count):
        self.heartbeat_count = heartbeat_count

    def receive_heartbeat(self):
        time.sleep(0.001 if self.heartbeat_count else 3600)
        self.heartbeat_count -= 1

    def send_heartbeat(self, _is_running):
        pass


def test_an_idle_rank_times_out_only_after_its_last_heartbeat():
    channel, errors = FakeChannel(heartbeat_count=1500), []
    host_names = {1: "remote"}
    HeartbeatMonitor(
        [channel], host_names, errors.append, interval_seconds=0.01, timeout_seconds=0.5
    )
    wait_until(lambda: errors)
    assert channel.heartbeat_count == 0
    (error,) = errors
    with raises_code("heartbeat-timeout", "rank 1 on remote", "0.5 s"):
        raise error


@pytest.fixture
def torchrun(hosts, monkeypatch):  # noqa: F811
    """Starts a command on both hosts. Each logs to ranks.log in its own directory."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "cable")

    def start_agents(command):
        launch = f"{sys.executable} -m torch.distributed.run --nnodes 2 --master-addr {SERVER}"
        agents = [
            host.start(f"{launch} --node-rank {rank} -m fedchain {command}", "ranks.log")
            for rank, host in enumerate(hosts)
        ]
        for host, agent in zip(hosts, agents, strict=True):  # SIGKILL would orphan its rank.
            host.stack.callback(agent.wait, TIMEOUT_SECONDS)
            host.stack.callback(agent.send_signal, signal.SIGTERM)
        return agents

    return start_agents


def read_log(host):
    return (host.directory / "ranks.log").read_text()


def wait_for_exit_codes(processes):
    return [process.wait(TIMEOUT_SECONDS) for process in processes]


def test_a_simulation_on_two_hosts_gives_the_verdicts_of_one_process(hosts, torchrun):  # noqa: F811
    assert wait_for_exit_codes(torchrun(f"{SIMULATE} --json")) == [0, 0]
    (printed,) = (line for host in hosts for line in read_log(host).split("\n") if line[:1] == "{")
    assert get_verdicts(json.loads(printed)) == simulate_locally()


def test_a_coordinator_stops_on_a_network_partition_and_resumes(hosts, torchrun):  # noqa: F811
    first, second = hosts
    first.start("fedchain chain", "chain.log")
    first.run("fedchain init --clients 3 --rounds 8")
    cache_stub_calibration(first.directory)
    wait_until(lambda: "Serving" in (first.directory / "chain.log").read_text())
    first.run("fedchain deploy --seed 0")
    first.run("fedchain invite dev2 dev3 dev4")
    agents = torchrun("coordinator")
    wait_until(lambda: "listening on" in read_log(first))
    clients = [
        first.start(
            f"fedchain client invitation.json --account dev{number + 1} --shard {number}/3"
            f" --behaviour {behaviour}",
            f"client{number}.log",
        )
        for number, behaviour in enumerate(["honest", "honest", "free-rider"], start=1)
    ]
    wait_until(lambda: "round 1/8" in read_log(first))
    second.run("ip link set cable down")
    assert wait_for_exit_codes(agents) == [1, 1]
    for host, peer in ((first, 1), (second, 0)):
        (error,) = (line for line in read_log(host).split("\n") if line.startswith("Error: "))
        assert error.startswith(f"Error: rank {peer} on ")
        assert "heartbeat for 30 s" in error
    assert "round 8/8" not in read_log(first)

    second.run("ip link set cable up")
    assert wait_for_exit_codes(torchrun("coordinator")) == [0, 0]
    assert wait_for_exit_codes(clients[:2]) == [0, 0]
    # The replay measures, judges and aggregates every round again, in one process.
    audit = first.run("fedchain audit --replay coordinator --json")
    assert (audit["ok"], audit["problems"]) == (True, [])
    assert sorted(client["earned"] for client in audit["clients"]) == [
        0,
        8 * 10**15,
        8 * 10**15,
    ]
    assert [path.name for path in second.directory.iterdir()] == ["ranks.log"]
