"""A client learns its verdict before it stakes, through the command line and a real coordinator."""

import io
import json
from itertools import count
from types import SimpleNamespace

import polars as pl
import pytest
from click.testing import CliRunner

import fedchain
from coordinator.trial.quota import QUOTA_FILE
from fedchain.cli import main
from fedchain.session import Session
from fl_ledger.accounts.dev_accounts import get_dev_account
from fl_ledger.providers.rpc_node import RpcNode
from fl_node.errors import CoordinatorRejectedError
from tests.support.commands import CommandRunner
from tests.support.errors import raises_code
from tests.support.own_data import make_patients

# It refuses an update that leaves the weights of `pressure` alone, as an empty column does.
POLICY_SOURCE = """
from coordinator.policies.base import Policy, accept, suspect
from fl_ledger.contract.reasons import Reason

class UsesPressure(Policy):
    warms_up = True

    def measure_alone(self, round_):
        views = [round_.engine.layout.get_views(row) for row in next(round_.updates.blocks())]
        first_layer = next(iter(views[0].values()))
        return {"change": first_layer[:, 1].abs().max()[None]}

    def judge(self, evidence):
        return [accept() if row["change"] else suspect(Reason.WRONG_LABELS) for row in evidence]
"""
GOOD = make_patients(200, seed=1).drop("weight_change")
REFUSED = GOOD.with_columns(pressure=None)
ACCOUNT_INDICES = count(2)


@pytest.fixture(scope="module")
def deployment(url, tmp_path_factory):
    """Its coordinator waits for more clients than ever connect."""
    directory = tmp_path_factory.mktemp("federation")
    make_patients(600).drop("weight_change").write_csv(sample := directory / "sample.csv")
    (policy := directory / "policy.py").write_text(POLICY_SOURCE)
    fedchain.init(directory, sample=sample, label="ill", seed=0)
    config = directory / "federation.toml"
    config.write_text(config.read_text().replace('"guard"', f"'{policy}:UsesPressure'"))
    with pytest.MonkeyPatch.context() as patch, CommandRunner(directory) as runner:
        patch.setenv("FEDCHAIN_HOME", runner.env["FEDCHAIN_HOME"])
        sponsor = fedchain.Sponsor(directory, rpc_url=url)
        sponsor.deploy(seed=0)
        options = f"--dir {directory} --rpc-url {url} --port 0 --min-clients 5"
        coordinator_url = runner.start_command(f"coordinator {options}").wait_for_url()
        sponsor.invite(
            [f"dev{index}" for index in range(2, 20)], coordinator_url=coordinator_url, node_url=url
        )
        federation = Session(url, directory).federation
        yield SimpleNamespace(directory=directory, federation=federation)


@pytest.fixture
def site(deployment, tmp_path, monkeypatch):
    """A new account, whose client exits as soon as it has joined."""
    monkeypatch.setattr("fl_node.client.Client.run", lambda _client: None)
    index, invitation = next(ACCOUNT_INDICES), deployment.directory / "invitation.json"
    address, path = get_dev_account(index).address, tmp_path / "site.csv"

    def run_client(table, *options):
        table.write_csv(path)
        arguments = [invitation, "--account", f"dev{index}", "--data", path, *options]
        return CliRunner().invoke(main, ["client", *map(str, arguments)])

    def count_trials():
        quota_path = deployment.directory / "coordinator" / QUOTA_FILE
        return quota_path.read_text().count(address) if quota_path.exists() else 0

    return SimpleNamespace(
        run_client=run_client,
        count_trials=count_trials,
        has_joined=lambda: deployment.federation.get_member(address) is not None,
        participant=fedchain.Participant(invitation, account=f"dev{index}"),
        path=path,
    )


def test_a_refused_trial_names_the_cause_and_stakes_nothing_unless_overridden(site):
    result = site.run_client(REFUSED, "--json")
    assert json.loads(result.stdout)["code"] == "trial-not-accepted"
    for text in ("suspect", "wrong-labels", "value of pressure is missing", "--skip-label-check"):
        assert text in result.stderr
    assert not site.has_joined()
    result = site.run_client(REFUSED, "--skip-label-check")
    assert "judged suspect" in result.stderr
    assert (result.exit_code, site.has_joined(), site.count_trials()) == (0, True, 1)


def test_an_accepted_trial_lets_a_different_site_join_with_warnings(site):
    table = GOOD.with_columns(ward=None)
    check = json.loads(site.run_client(table, "--check", "--yes", "--json").stdout)
    assert (check["ok"], check["verdict"], check["reason"]) == (True, "accepted", "passed")
    assert len(check["warnings"]) == 1
    assert not site.has_joined()
    result = site.run_client(table)
    assert "value of ward is missing" in result.stderr
    assert (result.exit_code, site.has_joined(), site.count_trials()) == (0, True, 1)


def test_a_check_without_consent_sends_no_update_and_reports_the_warnings(site):
    result = site.run_client(REFUSED, "--check")
    for text in ("value of pressure is missing", "was not predicted", "--yes", "may go unpaid"):
        assert text in result.stdout
    check = json.loads(site.run_client(REFUSED, "--check", "--json").stdout)
    assert (check["ok"], check["verdict"]) == (False, None)
    assert "--yes" in check["prediction"]
    assert (result.exit_code, site.count_trials()) == (0, 0)


def test_a_check_asks_for_consent_on_a_terminal(site, monkeypatch):
    REFUSED.write_csv(site.path)
    monkeypatch.setattr("fedchain.prompts.has_terminal", lambda: True)
    monkeypatch.setattr("sys.stdin", io.StringIO("n\ny\n"))
    assert (site.participant.check(site.path).verdict, site.count_trials()) == (None, 0)
    with raises_code("trial-not-accepted"):
        site.participant.check(site.path)


def test_a_client_on_a_real_chain_sends_no_update_before_its_user_agrees(site, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RpcNode, "is_local", False)
        patch.setattr(RpcNode, "confirmations", 0)
        for module in ("fedchain.session", "fl_ledger.providers.rpc_node"):
            patch.setattr(f"{module}.is_well_known", lambda _address: False)
        assert json.loads(site.run_client(GOOD, "--json").stdout)["code"] == "confirmation-required"
        assert (site.has_joined(), site.count_trials()) == (False, 0)
        assert site.run_client(GOOD, "--yes").exit_code == 0
        assert (site.has_joined(), site.count_trials()) == (True, 1)
        assert site.run_client(GOOD.head(100)).exit_code == 0  # A member has already agreed.
        assert site.count_trials() == 2


def test_a_member_needs_a_trial_only_for_changed_data(site):
    assert site.run_client(GOOD).exit_code == 0
    assert "only if its data has changed" in site.run_client(GOOD).stderr
    assert site.run_client(REFUSED).exit_code == 1
    assert site.run_client(REFUSED, "--skip-label-check").exit_code == 0
    assert (site.run_client(REFUSED).exit_code, site.count_trials()) == (0, 2)


def test_an_attacker_joins_without_a_trial(site):
    result = site.run_client(REFUSED, "--behaviour", "label-flip")
    assert (result.exit_code, site.has_joined(), site.count_trials()) == (0, True, 0)


def test_a_client_past_its_limit_is_told_so_and_joins(site):
    for row_count in (50, 60, 70):
        assert site.run_client(GOOD.head(row_count), "--check", "--yes").exit_code == 0
    result = site.run_client(GOOD)
    assert "was not predicted" in result.stderr
    assert "has used its 3 trials" in result.stderr
    assert site.has_joined()


def test_a_client_of_a_coordinator_without_the_route_is_told_so_and_joins(site, monkeypatch):
    def reject_request(*_args):
        raise CoordinatorRejectedError("no-route", "the coordinator knows no such request")

    monkeypatch.setattr("fl_node.http_client.CoordinatorClient.poll_trial", reject_request)
    assert "release has no trials" in site.run_client(GOOD).stderr
    assert site.has_joined()


def test_an_undeclared_marker_stops_a_client_until_it_is_declared(site):
    table = GOOD.with_columns(
        pl.when(pl.int_range(pl.len()) % 4 == 0).then("pressure").otherwise(-9).alias("pressure")
    )
    result = site.run_client(table, "--json")
    assert json.loads(result.stdout)["code"] == "undeclared-missing-marker"
    assert "in pressure (if so, pass --missing -9)" in result.stderr
    assert "another unit" not in result.stderr
    result = site.run_client(table, "--missing", "-9", "--missing", "n.k.")
    assert (result.exit_code, site.has_joined(), site.count_trials()) == (0, True, 1)
