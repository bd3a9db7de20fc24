import json
import weakref

import pytest
import torch
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import fedchain
from coordinator.policies.base import Policy, suspect
from coordinator.policies.registry import POLICIES, load_policy
from fedchain.cli import main
from fedchain.simulation import clients
from fedchain.simulation.experiment import Experiment
from fedchain.simulation.run import Simulation
from fl_core.behaviours import BEHAVIOURS
from tests.support.errors import raises_code
from tests.support.manual import ROOT
from tests.support.network import TASK, create_network, run_in_thread, wait_for_result

EXAMPLES = ROOT / "examples"
SMALL = {"clients": 4, "samples_per_client": 40, "rounds": 2, "epochs": 1, "warm_up": False}


def simulate(**changes):
    return fedchain.simulate(**{**SMALL, "policy": "fedavg", **changes})


def test_the_same_seed_gives_the_same_model_and_another_seed_does_not():
    hashes = [simulate(policy="guard", malicious=0.5, seed=seed).model_hash for seed in (1, 1, 2)]
    assert hashes[0] == hashes[1] != hashes[2]


def test_a_simulation_agrees_with_the_networked_run_of_the_same_settings(tmp_path):
    net = create_network(tmp_path, clients=8, policy="guard")
    threads = [run_in_thread(net.take_part, member) for member in range(1, 9)]
    networked = net.coordinate(rounds=3)
    for thread in threads:
        wait_for_result(thread)
    with net.open_store() as store:
        model = store.read_model(bytes.fromhex(networked["model_hash"]))

    experiment = Experiment.from_options(
        {"clients": 8, "rounds": 3, "epochs": TASK.training.epochs}
    )
    simulation = Simulation(experiment, tmp_path)
    result = simulation.run(lambda _record: None)

    # A simulation trains clients in batches, which changes the rounding.
    weights = simulation.coordinator.engine.layout.decode_model(model)
    torch.testing.assert_close(simulation.coordinator.weights, weights, atol=1e-5, rtol=0)
    assert result.accuracy == networked["accuracy"]
    assert [client.paid_updates for client in result.clients] == net.count_paid_updates()


def test_every_update_passes_the_postprocessors(tmp_path):
    options = SMALL | {"policy": "fedavg", "attackers": "sign-flip:1+alie:2"}
    simulation = Simulation(Experiment.from_options(options), tmp_path)
    initial_weights = simulation.coordinator.weights.clone()
    for client in simulation.clients.by_id.values():
        client.trainer.postprocessors = [torch.ones_like, torch.neg]
    simulation.run(lambda _record: None)
    torch.testing.assert_close(simulation.coordinator.weights, initial_weights - SMALL["rounds"])


def test_updates_that_spill_to_disk_give_the_same_model(monkeypatch):
    resident = simulate(policy="median").model_hash
    monkeypatch.setitem(clients.MAX_RESIDENT_BYTES, "cpu", 30_000)
    assert simulate(policy="median").model_hash == resident


@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_improves_an_honest_federation(policy):
    result = simulate(policy=policy, rounds=4, samples_per_client=200, warm_up=False)
    assert result.accuracy > result.initial_accuracy + 0.1
    assert result.total_paid > 0


@pytest.mark.parametrize("attack", sorted(set(BEHAVIOURS) - {"honest"}))
def test_fedavg_pays_every_attack(attack):
    result = simulate(malicious=0.5, attack=attack, rounds=7 if attack == "on-off" else 2)
    assert 0 < result.attacker_pay_share <= 0.5
    assert (result.attack_success is not None) == (attack in ("backdoor", "targeted-flip"))


def test_the_oracle_is_independent_of_the_attack_and_has_the_initial_model_of_guard():
    first, second, guard = (
        simulate(policy=policy, malicious=0.5, attack=attack, warm_up=None)
        for policy, attack in [("oracle", "rescale"), ("oracle", "lazy"), ("guard", "lazy")]
    )
    assert first.model_hash == second.model_hash
    assert first.initial_accuracy == guard.initial_accuracy > 0.8
    assert (first.attacker_pay_share, first.honest_paid_rate, first.total_paid) == (0, 1, 40)


def test_utility_counts_cost_forfeited_pay_and_the_stake():
    result = simulate(policy="guard", attackers="stale:1", rounds=10, warm_up=None)
    attacker = next(client for client in result.clients if client.behaviour == "stale")
    assert (attacker.banned, attacker.earned, attacker.paid_updates) == (True, 0, 0)
    assert attacker.utility == -2 - 20  # It trained once.
    assert result.honest_utility == 10 - 2


def test_vested_pay_survives_a_ban_and_honest_rounds_do_not_count_as_dishonest_pay():
    attack = {"attack.then": "free-rider", "attack.honest_rounds": 3}
    result = simulate(
        policy="guard", attackers="on-off:1", rounds=14, vesting_rounds=1, warm_up=None, **attack
    )
    attacker = next(client for client in result.clients if client.behaviour == "on-off")
    assert (attacker.banned, attacker.earned, attacker.earned_dishonestly) == (True, 30, 0)


@settings(max_examples=5)
@given(st.integers(1, 6), st.sampled_from(["random", "reputation"]), st.integers(0, 99))
def test_each_round_selects_and_pays_clients_per_round_clients(clients_per_round, selection, seed):
    result = simulate(
        clients=5, clients_per_round=clients_per_round, selection=selection, seed=seed
    )
    assert [record.selected for record in result.history] == [min(clients_per_round, 5)] * 2
    assert result.total_paid == 2 * min(clients_per_round, 5) * 10


def test_a_run_releases_its_data(monkeypatch):
    live_splits = weakref.WeakSet()
    load_splits = Experiment.load_splits

    def load_and_track(experiment):
        live_splits.add(splits := load_splits(experiment))
        return splits

    monkeypatch.setattr(Experiment, "load_splits", load_and_track)
    simulate(malicious=0.5, on_round=lambda _record: next(iter(live_splits)))
    assert not live_splits


class StrikesEveryone(Policy):
    def judge(self, evidence):
        return [suspect() for _ in evidence]


def test_a_run_ends_once_everyone_is_banned(monkeypatch):
    monkeypatch.setitem(POLICIES, "strict", lambda: StrikesEveryone)
    result = simulate(policy="strict", malicious=1, attack="free-rider", rounds=9)
    assert (result.rounds, result.total_paid, result.honest_paid_rate) == (3, 0, None)
    assert result.accuracy == result.initial_accuracy


def test_diverged_updates_are_rejected_and_the_model_is_unchanged():
    result = simulate(lr=1e30, epochs=3)
    assert (result.total_paid, result.accuracy) == (0, result.initial_accuracy)


def test_a_policy_an_attack_and_a_model_come_from_files():
    names = {
        "policy": "NormBound",
        "attack": "flip_largest",
        "model": "deep_mlp",
    }
    specs = {kind: f"{EXAMPLES / kind}.py:{name}" for kind, name in names.items()}
    result = simulate(malicious=0.25, **specs)
    assert specs["attack"] in {client.behaviour for client in result.clients}
    assert result.honest_paid_rate == 1


@pytest.mark.parametrize(
    ("changes", "code", "expected"),
    [
        ({"polcy": "krum"}, "invalid-setting", "'policy'"),
        ({"policy": "oracel"}, "unknown-name", "'oracle'"),
        ({"policy.treshold": 1, "policy": "loss-threshold"}, "invalid-setting", "'threshold'"),
        ({"attack.shfit": 2, "malicious": 0.5}, "unknown-attack-option", "'shift'"),
        ({"policy_settings": "x", "policy.threshold": 1}, "invalid-setting", "policy_settings"),
        ({"cost": 1e308}, "invalid-setting", "cost"),
        ({"lr": -1}, "invalid-setting", "training.lr"),
        ({"lr": 1e300}, "invalid-setting", "training.lr"),
        ({"partition": "dirichlet"}, "invalid-setting", "dirichlet:0.5"),
        ({"attackers": "sign-flip"}, "invalid-attacker-group", "sign-flip:3"),
        ({"samples_per_client": 10_000}, "too-few-samples", "40000"),
        ({"model": "cnn"}, "model-input-mismatch", "mlp"),
    ],
)
def test_an_invalid_setting_is_rejected_with_advice(changes, code, expected):
    with raises_code(code, expected):
        simulate(**changes)


def write_policy_file(directory, method):
    source = f"import torch\nfrom coordinator.policies.base import *\nclass Own(Policy):\n {method}"
    (directory / "own.py").write_text(source)
    return f"{directory}/own.py:Own"


@pytest.mark.parametrize(
    ("method", "values"),
    [
        ("def measure(self, r): pass", ["measure", "NoneType"]),
        ("def measure(self, r): return {'n': r.updates.norms().mean()}", ["'n'", "shape [4]"]),
        ("def measure(self, r): return {'client': r.updates.norms()}", ["signal 'client'"]),
        ("def judge(self, rows): return [accept()]", ["list of 1", "list of 4"]),
        ("def judge(self, rows): return [True] * 4", ["judge", "bool"]),
        ("def judge(self, rows): return [reject('big')] * 4", ["judge", "'big'"]),
        ("def judge(self, rows): return [reject(256)] * 4", ["judge", "256"]),
        ("def aggregate(self, r, j): return r.weights.mean()", ["aggregate", "shape []"]),
        ("def measure(self, r): self.memory['n'] = 1; return {}", ["memory['n']", "tensors"]),
    ],
)
def test_an_invalid_policy_output_is_rejected_with_the_cause(tmp_path, method, values):
    with raises_code("invalid-policy-output", *values):
        simulate(policy=write_policy_file(tmp_path, method))


@pytest.mark.parametrize(
    ("attribute", "code", "expected"),
    [
        ("asks = ('size',)", "invalid-policy-asks", "tuple"),
        ("forgive_after = 1000", "invalid-setting", "forgive_after"),
    ],
)
def test_an_invalid_policy_attribute_is_rejected(tmp_path, attribute, code, expected):
    with raises_code(code, expected):
        simulate(policy=write_policy_file(tmp_path, attribute))


def test_a_policy_may_aggregate_in_another_precision(tmp_path):
    method = "def aggregate(self, r, j): return super().aggregate(r, j).double()"
    assert simulate(policy=write_policy_file(tmp_path, method)).model_hash == simulate().model_hash


def test_an_attack_cannot_mutate_the_global_model(tmp_path):
    (tmp_path / "own.py").write_text("def wipe(turn): return turn.weights.zero_()")
    wiping, lazy = (
        simulate(policy="oracle", malicious=0.5, attack=attack)
        for attack in (f"{tmp_path}/own.py:wipe", "lazy")
    )
    assert wiping.model_hash == lazy.model_hash


@pytest.mark.parametrize("policy", ["guard", "mdifl", "rffl"])
def test_a_policy_restarted_from_its_memory_every_round_decides_the_same(tmp_path, policy):
    changes = {"policy": policy, "attackers": "stale:1+sign-flip:1", "rounds": 6, "warm_up": None}
    simulation = Simulation(Experiment.from_options(SMALL | changes), tmp_path)
    coordinator = simulation.coordinator

    def restart_policy(_record):
        stored = {key: tensor.clone() for key, tensor in coordinator.policy.memory.items()}
        coordinator.policy.__dict__ = vars(load_policy(policy, {}))
        coordinator.policy.memory |= stored

    restarted, uninterrupted = simulation.run(restart_policy), simulate(**changes)
    assert (restarted.model_hash, restarted.clients) == (
        uninterrupted.model_hash,
        uninterrupted.clients,
    )


@pytest.mark.parametrize("groups", ["c++.py:own:1+lazy:2", ["c++.py:own:1+lazy:2"]])
def test_a_plus_joins_groups_of_attackers(groups):
    assert Experiment.from_options({"attackers": groups}).attackers == ("c++.py:own:1", "lazy:2")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("--lr 0.1 --set lr=0.2", "its own flag"), ("--set on_round=1", "'on_round'")],
)
def test_the_command_rejects_a_setting_that_it_would_not_use(arguments, expected):
    invocation = CliRunner().invoke(main, ["simulate", *arguments.split()])
    assert invocation.exit_code != 0
    assert expected in invocation.stderr


def test_the_command_prints_json_to_stdout_and_progress_to_stderr():
    arguments = "simulate --clients 3 --rounds 2 --attackers sign-flip:1 --set reward=7 --json"
    invocation = CliRunner().invoke(main, arguments.split())
    result = json.loads(invocation.stdout)
    assert [client["earned"] for client in result["clients"]].count(14) >= 3
    assert [record["round"] for record in result["history"]] == [1, 2]
    assert result["max_accuracy"] >= result["accuracy"] > result["initial_accuracy"]
    assert "round 2:" in invocation.stderr
