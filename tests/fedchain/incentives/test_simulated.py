"""The menu and the analysis, against the real contract of a simulation."""

import pytest

import fedchain
from fedchain.incentives import analyse, design_menu, write_starter
from fedchain.simulation.batch import build_file_names
from fedchain.simulation.experiment import Experiment
from fedchain.simulation.run import Simulation
from tests.support.errors import raises_code


@pytest.fixture
def menu_path(tmp_path):
    write_starter(path := tmp_path / "incentives.toml")
    return path


def replace_in_file(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_each_type_takes_its_tier_trains_on_what_that_asks_and_is_paid_the_menu(
    menu_path, tmp_path
):
    replace_in_file(
        menu_path, '"0.15 ether"', '"0.1 ether"'
    )  # So that a type is asked for less than it holds.
    menu = design_menu(menu_path)
    settings = {"menu": menu_path, "rounds": 2, "policy": "fedavg"}
    simulation = Simulation(Experiment.from_options(settings), tmp_path)
    result = simulation.run(lambda _record: None)

    assert menu.tiers[-1].samples < 160
    assert len({tier.pay for tier in menu.tiers}) == 3
    assert sorted(client.type for client in result.clients) == [0, 0, 0, 1, 1, 1, 2, 2]
    for client, member in zip(result.clients, simulation.federation.get_members(), strict=True):
        tier = menu.tiers[client.type]
        assert member.tier == client.tier == client.type
        trained = simulation.clients.by_id[client.id].trainer.samples_trained
        assert trained == 2 * menu.epochs * tier.samples
        assert member.unvested * menu.unit == client.earned * menu.unit == 2 * tier.pay
        assert client.paid_updates == 2
        assert client.utility * menu.unit == pytest.approx(2 * (tier.pay - tier.cost))
    assert result.total_paid * menu.unit * 10 == menu.total_pay


def test_if_ir_and_ic_fail_types_opt_out_or_choose_lower_tiers_and_an_attacker_takes_the_top(
    menu_path,
):
    for samples, pay in [(40, "0.0001"), (80, "0.002"), (160, "0.0021")]:
        custom_tier = f'asks = {samples}\npay = "{pay} ether"\n'
        replace_in_file(menu_path, f"samples = {samples}", f"{custom_tier}samples = {samples}")
    result = fedchain.simulate(menu=menu_path, rounds=1, policy="fedavg", attackers="lazy:1")
    assignments = {
        (client.type, client.tier, client.samples, client.earned) for client in result.clients
    }
    assert assignments == {(1, 1, 80, 2000), (2, 1, 80, 2000), (None, 2, 160, 2100)}
    with raises_code("missing-prices", "`reward=`"):
        analyse(result.to_json())


@pytest.mark.parametrize(
    ("changes", "code", "value"),
    [
        ({"clients": 3}, "conflicting-options", "clients"),
        ({"attackers": "lazy:9"}, "too-few-samples", "2,120"),
    ],
)
def test_a_setting_that_does_not_fit_the_menu_is_refused(menu_path, changes, code, value):
    with raises_code(code, value):
        fedchain.simulate(menu=menu_path, **changes)


def test_a_sweep_runs_again_once_the_menu_has_changed(menu_path):
    experiment = Experiment.from_options({"menu": menu_path})
    before = build_file_names([experiment])
    replace_in_file(menu_path, "quality = 0.8", "quality = 0.7")
    assert build_file_names([experiment]) != before


def test_the_analysis_of_a_run_matches_its_utilities_but_charges_free_riders_no_cost():
    attackers = "stale:1+free-rider:1+label-flip:1"
    result = fedchain.simulate(
        clients=3, samples_per_client=60, rounds=4, attackers=attackers, strike_limit=1
    )
    analysis, by_name = analyse(result.to_json()), {c.behaviour: c for c in result.clients}

    assert analysis.utilities["honest"] == pytest.approx(result.honest_utility)
    for name in ("stale", "label-flip"):
        assert analysis.utilities[name] == pytest.approx(
            by_name[name].utility / by_name[name].updates
        )
    assert analysis.rates["stale"].passed > analysis.rates["stale"].kept == 0
    free_rider = by_name["free-rider"]
    assert (free_rider.banned, free_rider.earned) == (True, 0)
    assert analysis.utilities["free-rider"] == pytest.approx(-20 / free_rider.updates)  # The stake.
    assert (analysis.ir, analysis.ic) == (True, True)
