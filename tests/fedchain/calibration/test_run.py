"""A calibration's rates, under policies whose verdicts are known."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import fedchain
from coordinator.policies.base import Policy, accept, suspect
from coordinator.policies.registry import POLICIES
from fedchain.calibration import run
from fedchain.calibration.plan import COST_BUDGET, CostModel, count_forward_operations
from fedchain.calibration.validation_size import estimate_validation_samples
from fedchain.operations.calibrate import prepare_inputs
from fedchain.workspace.directory import Workspace
from fl_core.data.samples import Form, RawData
from tests.support.errors import raises_code
from tests.support.network import CPU


@pytest.fixture
def create_inputs(tmp_path_factory):
    def create(changes=None, task_changes=None, **options):
        workspace = Workspace(tmp_path_factory.mktemp("workspace"))
        fedchain.init(workspace.path, rounds=2, **options)
        config = workspace.read_config().with_changes(changes or {})
        task = workspace.read_task().with_changes(task_changes or {})
        return prepare_inputs(workspace, config, task, workspace.load_splits(None), CPU, seed=0)

    return create


class StrikesAfterOneRound(Policy):
    def judge(self, evidence):
        is_first_round = not hasattr(self, "has_judged")
        self.has_judged = True
        return [accept() if is_first_round else suspect() for _ in evidence]


def test_a_policy_that_pays_everyone_gives_each_attack_a_third(create_inputs):
    calibration = run.run_calibration(create_inputs({"rules.policy": "fedavg"}))
    shares = {name: attack.pay_share for name, attack in calibration.attacks.items()}
    assert shares.pop("stale") == pytest.approx(1 / 6)  # The first of its two updates is honest.
    assert list(shares.values()) == pytest.approx([1 / 3] * 8)
    assert (calibration.honest_paid_rate, calibration.honest_ban_rate) == (1, 0)
    assert calibration.honest.paid_updates == 2 * calibration.honest.clients == 120


@pytest.mark.parametrize(
    ("changes", "paid_rate", "ban_rate"),
    [
        ({}, 0.5, 0),
        ({"members.strike_limit": 1}, 0, 1),
    ],
)
def test_the_member_terms_decide_bans_and_forfeits(
    create_inputs, monkeypatch, changes, paid_rate, ban_rate
):
    monkeypatch.setitem(POLICIES, "strict", lambda: StrikesAfterOneRound)
    inputs = create_inputs({"rules.policy": "strict", **changes})
    calibration = run.run_calibration(replace(inputs, test=inputs.test[:64]))
    assert (calibration.honest_paid_rate, calibration.honest_ban_rate) == (paid_rate, ban_rate)


def test_the_pay_share_agrees_with_a_simulation(create_inputs):
    calibration = run.run_calibration(
        create_inputs({"rules.policy": "loss-threshold", "rounds.count": 4})
    )
    settings = {"rounds": 4, "samples_per_client": calibration.client_samples, "malicious": 0.34}
    for attack in ("label-flip", "free-rider"):
        result = fedchain.simulate(policy="loss-threshold", attack=attack, **settings)
        expected = pytest.approx(result.attacker_pay_share, abs=0.1)
        assert calibration.attacks[attack].pay_share == expected


@pytest.mark.parametrize(("paying_federations", "is_refused"), [([2], False), (range(9), True)])
def test_an_estimate_over_the_limit_is_confirmed_on_more_attackers(
    create_inputs, monkeypatch, paying_federations, is_refused
):
    federations = []

    def pay_attackers_at_first(_inputs, specs, _round_count, _on_round):
        federations.append(specs)
        pays_attackers = len(federations) in paying_federations
        return [
            SimpleNamespace(
                earned=pay, earned_dishonestly=pay, paid_updates=pay, updates=1, banned=False
            )
            for pay in (int(pays_attackers or spec.behaviour == "honest") for spec in specs)
        ]

    monkeypatch.setattr(run, "run_federation", pay_attackers_at_first)
    calibration = run.run_calibration(create_inputs())
    assert bool(calibration.list_violations()) == is_refused
    assert calibration.attacks["free-rider"].clients > 3


def test_small_test_data_is_spread_over_federations_and_tiny_data_is_refused(create_inputs):
    inputs = create_inputs({"rules.policy": "fedavg", "rounds.count": 1})
    calibration = run.run_calibration(replace(inputs, test=inputs.test[:50]))
    client_count = sum(c.clients for c in (calibration.honest, *calibration.attacks.values()))
    assert calibration.federations >= client_count / 3
    with raises_code("too-few-samples", "has 15 samples"):
        run.run_calibration(replace(inputs, test=inputs.test[:15]))


def test_attacks_fit_the_task():
    test = RawData(np.zeros((6, 2)), np.array([0, 0, 1, 1, 1, 2]))
    attacks = run.list_attacks(Form((2,), classes=3), test)
    assert attacks["targeted-flip"] == {"source": 2, "target": 1}
    assert attacks["backdoor"] == {"patch": 2}
    inapplicable = attacks.keys() - run.list_attacks(Form((2,), classes=0), test).keys()
    assert inapplicable == {"targeted-flip", "backdoor"}


def test_a_costlier_model_gets_a_smaller_plan(create_inputs):
    inputs = create_inputs({"rules.policy": "fedavg"})
    assert count_forward_operations(inputs.job_spec) == 64 * 64 + 64 * 10
    small = CostModel(inputs.job_spec, 5000, 5000, list("abcdefgh"), 20, 400, np.inf)
    large = replace(small, weight_count=300_000, forward_cost=300_000)
    assert large.estimate_cost(small.select_plan()) > COST_BUDGET
    assert large.estimate_cost(large.select_plan()) <= COST_BUDGET


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float16"])
def test_the_cost_of_a_model_is_counted_in_its_own_dtype(create_inputs, dtype):
    code = (
        "import torch\nfrom torch import nn\n"
        f"def model(form): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10)).to(torch.{dtype})"
    )
    inputs = create_inputs({"rules.policy": "fedavg"}, {"code": code})
    assert count_forward_operations(inputs.job_spec) == 64 * 10


def test_a_weaker_signal_needs_more_validation_rows(create_inputs, tmp_path):
    def estimate_for(signal):
        rng, path = np.random.default_rng(0), tmp_path / f"{signal}.npz"
        x, y = rng.normal(size=(3000, 8)).astype("float32"), rng.integers(2, size=3000)
        x[:, 0] += signal * y
        np.savez(path, x=x, y=y)
        return estimate_validation_samples(create_inputs(sample=path, seed=0), 400)

    assert estimate_for(3) < 200 < estimate_for(0.5)
    assert estimate_for(0) is None
