"""`calibrate`, the refusals of `deploy`, and the rates that clients see."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import fedchain
from coordinator.policies.registry import POLICIES
from fedchain.calibration.result import ClientCounts
from fedchain.calibration.run import run_calibration
from fedchain.cli import main
from fl_common.atomic_io import get_home_directory
from tests.support.calibration import create_calibration
from tests.support.errors import raises_code
from tests.support.own_data import make_customers, write_csv

RECORD_PATH = Path("coordinator/calibration.json")


@pytest.fixture(autouse=True)
def _isolate_process(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ETH_RPC_URL", url)


@pytest.fixture
def use_calibration(monkeypatch):
    """Return a function that installs a calibration function, and returns a list of its inputs."""

    def install(function):
        calls = []
        monkeypatch.setattr(
            "fedchain.operations.calibrate.run_calibration",
            lambda inputs: calls.append(inputs) or function(inputs),
        )
        return calls

    return install


def edit_config(old, new):
    path = Path("federation.toml")
    path.write_text(path.read_text().replace(old, new))


def init_sponsor(policy="guard", **options):
    fedchain.init(rounds=1, **options)
    edit_config('policy = "guard"', f'policy = "{policy}"')
    return fedchain.Sponsor()


def run_command(*args):
    result = CliRunner().invoke(main, args)
    assert result.exit_code == 0, result.output
    return result


def test_guard_is_refused_if_it_pays_cheats_and_a_chosen_policy_is_not(
    use_calibration, monkeypatch
):
    use_calibration(run_calibration)
    monkeypatch.setitem(POLICIES, "guard", POLICIES["fedavg"])
    sponsor = init_sponsor()
    with raises_code("unreliable-verdicts", "label-flip would keep 33.3%"):
        sponsor.deploy(seed=0)
    assert not Path("coordinator").exists()
    assert "`fedchain deploy` refuses" in run_command("calibrate", "--seed", "0").stdout

    edit_config('policy = "guard"', 'policy = "fedavg"')
    result = run_command("deploy", "--json")
    calibration = json.loads(result.stdout)["calibration"]
    assert "label-flip 33%" in result.stderr
    assert calibration == json.loads(run_command("calibrate", ".", "--json").stdout)
    assert calibration["attacks"]["free-rider"]["pay_share"] == pytest.approx(1 / 3)
    assert (calibration["honest_paid_rate"], calibration["honest_ban_rate"]) == (1, 0)


BANNED = ClientCounts(clients=50, banned=2, updates=1000, paid_updates=990)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"pay_share": 0.11, "validation_samples_needed": 900}, "about 900 validation rows should"),
        ({"pay_share": 0.11, "validation_samples_needed": 50}, "more are unlikely to help"),
        ({"pay_share": 0.11}, "even many more may not suffice"),
        ({"honest_paid_rate": 0.89}, "only 89.0% of honest updates"),
        ({"honest": BANNED, "honest_ban_rate": 0.04}, "4.0% of honest clients would be banned"),
    ],
)
def test_each_limit_refuses_unless_allowed(use_calibration, changes, expected):
    calls = use_calibration(lambda _inputs: create_calibration(**changes))
    sponsor = init_sponsor()
    with raises_code("unreliable-verdicts", expected):
        sponsor.deploy()
    assert sponsor.deploy(allow_weak_start=True).calibration == create_calibration(**changes)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("policy", "pay_share", "is_refused"),
    [("guard", 0.3, True), ("guard", 0, False), ("fedavg", 0, True)],
)
def test_a_weak_first_model_is_refused_unless_guard_is_reliable_on_it(
    use_calibration, policy, pay_share, is_refused
):
    use_calibration(lambda _inputs: create_calibration(pay_share=pay_share))
    rows = make_customers(400)
    labels = np.random.default_rng(0).permutation([row[-1] for row in rows])
    write_csv(Path("sample.csv"), [[*row[:-1], y] for row, y in zip(rows, labels, strict=True)])
    sponsor = init_sponsor(policy, sample="sample.csv", label="churned", seed=0)
    edit_config("[rules]\n", "[rules]\nwarm_up = true\n")
    if is_refused:
        with raises_code("weak-first-model"):
            sponsor.deploy(seed=0)
    assert sponsor.deploy(seed=0, allow_weak_start=is_refused).budget > 0


def test_a_custom_policy_that_fails_in_simulation_is_deployed_without_rates(use_calibration):
    use_calibration(run_calibration)
    Path("mine.py").write_text(
        "from coordinator.policies.base import Policy\n"
        "class Mine(Policy):\n"
        "    def judge(self, evidence): raise KeyError(evidence[-1]['client'])\n"
    )
    assert init_sponsor("mine.py:Mine").deploy().calibration is None


def test_deploy_reuses_a_calibration_of_the_same_inputs_and_then_deletes_its_secret(
    use_calibration,
):
    calls, sponsor = use_calibration(create_calibration), init_sponsor()
    sponsor.calibrate()
    edit_config("strike_limit = 3", "strike_limit = 2")
    sponsor.calibrate()
    sponsor.deploy(test_token=True)
    sponsor.calibrate()
    assert [inputs.config.members.strike_limit for inputs in calls] == [3, 2]
    assert not list((get_home_directory() / "calibrations").iterdir())
    assert str(calls[0].job_spec.secret) not in RECORD_PATH.read_text()
    with raises_code("conflicting-options", "`seed=`"):
        sponsor.calibrate(seed=0)


def test_a_chosen_seed_never_becomes_a_later_secret(use_calibration):
    calls, sponsor = use_calibration(create_calibration), init_sponsor()
    sponsor.calibrate(seed=7)
    sponsor.deploy()
    assert [inputs.job_spec.secret == 7 for inputs in calls] == [True, False]


@pytest.mark.parametrize("content", [None, b"damaged"])
def test_clients_see_only_the_honest_rates_once_they_are_stored(content):
    sponsor = init_sponsor()
    sponsor.deploy()
    RECORD_PATH.write_bytes(content) if content else RECORD_PATH.unlink()
    assert fedchain.Participant(sponsor.invite().path).status()["honest_paid_rate"] is None
    assert "calibration  unknown" in run_command("status").stdout

    sponsor.calibrate()
    path = sponsor.invite().path
    expected = {"honest_paid_rate": 0.99, "honest_ban_rate": 0, "honest_clients": 50}
    assert json.loads(path.read_text())["calibration"] == expected
    assert json.loads(path.read_text())["format"] == 3  # So that 0.2.0 asks for an upgrade.
    for status in (sponsor.status(), fedchain.Participant(path).status()):
        assert status.items() >= expected.items()
    assert "the sponsor claims that in simulation 99.0%" in run_command("status", str(path)).stdout


def test_status_ignores_the_calibration_of_another_contract():
    fedchain.init("other")
    contract = fedchain.Sponsor("other").deploy().contract
    init_sponsor().deploy()
    assert fedchain.Sponsor(contract=contract).status()["honest_paid_rate"] is None
