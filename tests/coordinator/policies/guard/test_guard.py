"""A small seeded part of the defence benchmark."""

from pathlib import Path

import numpy as np
import pytest

import fedchain


@pytest.mark.parametrize(
    "settings",
    [
        {"partition": "iid"},
        {"partition": "dirichlet:0.1"},
        {"partition": "power-law", "optimizer": "adam", "lr": 0.01},
        {"partition": "dirichlet:0.5", "model": "mlp-bn", "momentum": 0.9, "lr": 0.02},
        {"clients": 30, "clients_per_round": 3, "rounds": 30},
    ],
    ids=str,
)
def test_honest_clients_are_paid_and_none_is_banned(settings):
    result = fedchain.simulate(**{"clients": 8, "rounds": 10, "seed": 7, **settings})
    assert result.honest_banned == 0
    assert result.honest_paid_rate >= 0.95
    assert result.accuracy > result.initial_accuracy + 0.02


@pytest.mark.parametrize(
    ("attack", "reason"),
    [
        ("label-flip", "wrong-labels"),
        ("noisy-labels", "wrong-labels"),
        ("free-rider", "no-data"),
        ("replay", "no-data"),
        ("sign-randomize", "no-data"),
        ("stale", "stale"),
        ("clone", "twin"),
        ("alie", "twin"),
        ("sign-flip", "reversed"),
        ("on-off", "reversed"),
    ],
)
def test_a_malicious_majority_is_banned_for_the_right_reason_and_earns_nothing(attack, reason):
    rounds = 20 if reason == "reversed" else 10  # Ascent is a cumulative sum, and takes longer.
    result = fedchain.simulate(clients=8, malicious=0.625, attack=attack, rounds=rounds, seed=7)
    assert (result.attackers_banned, result.honest_banned, result.attacker_pay_share) == (5, 0, 0)
    assert all(reason in client.reasons for client in result.clients if client.banned)
    assert result.accuracy > result.initial_accuracy + 0.02


def test_clients_that_train_far_longer_than_the_probes_are_paid():
    result = fedchain.simulate(clients=2, warmup_samples=20, epochs=5, rounds=4, seed=7)
    assert result.honest_paid_rate == 1


def test_sabotage_that_passes_the_checks_does_not_ruin_the_model():
    attack = f"{Path(__file__).parents[4]}/benchmarks/defence/adaptive.py:disguised_sign_flip"
    result = fedchain.simulate(
        clients=10, malicious=0.6, attack=attack, partition="dirichlet:0.5", rounds=8, seed=7
    )
    assert result.attacker_pay_share > 0
    assert result.accuracy > result.initial_accuracy


def test_a_majority_of_tiny_updates_does_not_freeze_the_model():
    tiny = {"attack": "lazy", "attack.scale": 0.01, "malicious": 0.55, "clients": 11}
    result = fedchain.simulate(samples_per_client=100, rounds=10, seed=7, **tiny)
    assert result.accuracy > result.initial_accuracy + 0.03


def write_attack_file(directory, body):
    lines = ["def attack(turn):", "update = turn.train(turn.x, turn.y)", body, "return update"]
    (directory / "attack.py").write_text("\n    ".join(lines))
    return f"{directory}/attack.py:attack"


@pytest.mark.parametrize(
    ("body", "settings"),
    [
        ("update[-1] = -9 - 2 * turn.weights[-1]", {"model": "mlp-bn", "malicious": 0.2}),
        ("update *= 1e6", {"malicious": 0.6}),
    ],
    ids=["a negative variance", "a huge majority"],
)
def test_an_update_that_is_mostly_honest_cannot_break_the_model(tmp_path, body, settings):
    attack = write_attack_file(tmp_path, body)
    result = fedchain.simulate(clients=5, attack=attack, rounds=4, seed=1, **settings)
    assert result.honest_paid_rate == 1
    assert result.accuracy > result.initial_accuracy + 0.02


@pytest.mark.parametrize(("features", "is_regression"), [(1, False), (8, False), (11, True)])
def test_a_tiny_model_pays_honest_clients_and_not_plain_copies(tmp_path, features, is_regression):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, features)).astype("float32")
    y = x.sum(1) + rng.normal(size=len(x)).astype("float32")
    np.savez(tmp_path / "data.npz", x=x, y=y if is_regression else (y > 0).astype("int64"))
    (tmp_path / "task.py").write_text(
        "import torch\ndef model(form): return torch.nn.Linear(form.shape[0], form.outputs)"
    )
    options = {"dataset": tmp_path / "data.npz", "task": tmp_path / "task.py", "attack.noise": 0}
    result = fedchain.simulate(
        clients=8, malicious=0.25, attack="clone", rounds=12, seed=1, **options
    )
    assert (result.honest_banned, result.attackers_banned) == (0, 2)
    assert result.honest_paid_rate >= 0.95


def test_a_regression_trained_on_reversed_targets_is_not_paid(tmp_path):
    x = np.random.default_rng(0).normal(size=(3000, 8)).astype("float32")
    np.savez(tmp_path / "line.npz", x=x, y=x @ np.arange(8, dtype="float32") + 3 * x[::-1, 0])
    result = fedchain.simulate(
        dataset=str(tmp_path / "line.npz"), clients=4, malicious=0.5, rounds=5, seed=7
    )
    assert (result.honest_paid_rate, result.attacker_pay_share) == (1, 0)
