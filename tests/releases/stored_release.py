"""The tests that every release's fixture passes. `scripts/make_release_fixture.py` lists its files.

A release's module sets `VERSION`, and subclasses `StoredReleaseTests` with its `ReleaseValues`.
"""

import json
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

import fedchain
from coordinator.policies.registry import POLICIES, load_committed_policy
from coordinator.storage.archive import Archive
from fedchain.inference.bundle import Bundle
from fedchain.simulation import batch
from fedchain.simulation.experiment import Experiment
from fedchain.workspace.directory import Workspace
from fedchain.workspace.invitation import Invitation
from fl_ledger.accounts.keystore import get_keystore_path, load_key
from fl_ledger.providers.rpc_node import RpcNode
from tests.fixtures.setting_defaults import get_defaults
from tests.support.errors import raises_code
from tests.support.network import find_free_port, run_in_thread, wait_for_result

MILLIETHER, USDC = 10**15, 10**6
DECADE_SECONDS = 10 * 365 * 86400
HONEST_BEHAVIOURS = {"alice": "honest", "dev3": "honest"}


def resume_federation(workspace, behaviours, data_directory):
    """Run the remaining rounds. Return the coordinator's result, and each client's future."""
    port = find_free_port()
    coordinator = run_in_thread(fedchain.Sponsor(workspace).coordinate, port=port)
    clients = {
        account: run_in_thread(
            fedchain.Participant(workspace / "invitation.json", account=account).take_part,
            data_directory / f"{account}.csv",
            behaviour=behaviour,
            coordinator_url=f"http://127.0.0.1:{port}",
        )
        for account, behaviour in behaviours.items()
    }
    return wait_for_result(coordinator), clients


def resume_with_policy_file(root, monkeypatch):
    """Finish `own-policy`, which becomes the working directory, and return its replay's audit."""
    monkeypatch.chdir(root / "own-policy")
    result, clients = resume_federation(Path(), HONEST_BEHAVIOURS, root / "data")
    assert result["rounds"] == 2
    for client in clients.values():
        assert [update["pay"] for update in wait_for_result(client)["updates"]] == [MILLIETHER] * 2
    audit = fedchain.audit(replay=".", trust_code=True)
    assert (audit.problems, audit.findings.checked["verdicts"]) == ([], 4)
    return audit


@dataclass(frozen=True)
class ReleaseValues:
    """Each dict below is keyed by the name of a federation."""

    version: str
    alice: str
    policy_versions: dict[str, int]
    task_hashes: dict[str, str]
    policy_hashes: dict[str, str]
    predictions: dict[str, list[float]]
    sweep_file_name: str
    invitation_changes: dict[str, object]
    """The values that rewriting the stored invitation adds or replaces."""


class StoredReleaseTests:
    release: ReleaseValues

    def test_no_default_has_changed(self, root):
        released, current = json.loads(Path("outputs/defaults.json").read_text()), get_defaults()
        assert released["task.training.lr"] == 0.05
        assert {path: current.get(path, "removed") for path in released} == released

    @pytest.mark.parametrize("name", ["running", "closed"])
    def test_every_stored_copy_has_its_hash(self, root, name):
        with closing(Archive(root / name / "coordinator")) as archive:
            job_spec = archive.read_job_spec()
        tasks = [
            job_spec.task,
            Workspace(root / name).read_task(),
            Invitation.read(root / name / "invitation.json").task,
            Bundle.read(root / name / "model").task,
        ]
        assert {task.compute_digest().hex() for task in tasks} == {self.release.task_hashes[name]}
        load_committed_policy(job_spec.rules)
        assert (
            job_spec.compute_commitments()["policy_hash"].hex() == self.release.policy_hashes[name]
        )

    def test_a_rewritten_invitation_and_bundle_keep_every_stored_value(self, root, rpc_url):
        invitation = root / "running" / "invitation.json"
        expected = json.loads(invitation.read_text()) | self.release.invitation_changes
        fedchain.Sponsor("running").invite()
        assert json.loads(invitation.read_text()) == expected
        Bundle.read(root / "closed").write(root / "copy")
        for file in (root / "closed" / "model").iterdir():
            assert (root / "copy" / file.name).read_bytes() == file.read_bytes()

    def test_the_keystore_unlocks(self, root):
        assert (
            load_key(get_keystore_path("alice"), "fixture-password").address == self.release.alice
        )

    def test_status_reads_the_terms_and_the_strikes(self, rpc_url):
        status = fedchain.Participant("running/invitation.json", account="dev4").status()
        assert (status["round"], status["members"], status["budget"]) == (2, 3, 8 * MILLIETHER)
        assert (status["account"]["status"], status["account"]["strikes"]) == ("active", 2)

    @pytest.mark.parametrize(
        ("name", "policy", "update_count", "earnings"),
        [
            ("running", "guard", 6, [0, 2 * MILLIETHER, 2 * MILLIETHER]),
            ("closed", "loss-threshold", 4, [20 * USDC, 20 * USDC]),
        ],
    )
    def test_the_ledger_receipts_and_replay_have_no_problem(
        self, rpc_url, name, policy, update_count, earnings
    ):
        result = fedchain.audit(name, receipts="home/receipts", replay=name, trust_code=True)
        assert result.problems == []
        assert sorted(client.earned for client in result.clients) == earnings
        checked = result.findings.checked
        assert (checked["receipts"], checked["signatures"]) == (update_count, update_count)
        if POLICIES[policy]().version == self.release.policy_versions[name]:
            assert (checked["verdicts"], checked["models"]) == (update_count, 2)
        else:
            assert (checked["verdicts"], checked["models"]) == (0, 0)
            assert f"fedchain {self.release.version} can measure" in " ".join(result.not_checked)

    def test_the_running_federation_resumes_years_later_and_pays(self, root, rpc_url):
        RpcNode(rpc_url).advance_time(DECADE_SECONDS)
        behaviours = HONEST_BEHAVIOURS | {"dev4": "free-rider"}
        result, clients = resume_federation(root / "running", behaviours, root / "data")
        assert result["rounds"] == Bundle.read(root / "running" / "model").round == 4
        for account in ("alice", "dev3"):
            assert [u["pay"] for u in wait_for_result(clients[account])["updates"]] == [
                MILLIETHER
            ] * 4
        with raises_code("banned"):  # Its third strike, in round 4.
            wait_for_result(clients["dev4"])

        audit = fedchain.audit("running", receipts="home/receipts", replay="running")
        checked = audit.findings.checked
        assert (audit.problems, checked["signatures"]) == ([], 12)
        # The installed version measures rounds 3 and 4, the first from the migrated memory.
        assert (checked["measurements"], checked["models"]) == (6, 2)
        (gap,) = audit.not_checked
        assert gap.startswith("rounds 1 to 2: ")
        assert f"fedchain {self.release.version} can measure" in gap
        assert fedchain.Sponsor("running").close(skip_notice=True).refund == 4 * MILLIETHER
        payout = fedchain.Participant("running/invitation.json", account="alice").claim()
        assert (payout.to, payout.pay, payout.stake) == (
            self.release.alice,
            4 * MILLIETHER,
            2 * MILLIETHER,
        )

    def test_the_closed_federation_pays_what_was_unclaimed(self, rpc_url):
        RpcNode(rpc_url).advance_time(DECADE_SECONDS)
        payout = fedchain.Participant("closed/invitation.json", account="dev3").claim()
        assert (payout.pay, payout.stake) == (20 * USDC, 20 * USDC)
        for account in ("dev3", self.release.alice):
            status = fedchain.Sponsor("closed").status(account)["account"]
            assert (status["balance"], status["claimable"]) == (40 * USDC, 0)

    def test_the_interrupted_deploy_finishes_from_its_journal(self, root, rpc_url):
        journal = json.loads(Path("interrupted/.deploy/plan.json").read_text())
        deployed = fedchain.Sponsor("interrupted").deploy(seed=0)
        assert ([deployed.contract], deployed.budget) == (journal["addresses"], 4 * MILLIETHER)
        with closing(Archive(root / "interrupted" / "coordinator")) as archive:
            salted_hash = archive.read_job_spec().compute_commitments()["validation_hash"]
        assert salted_hash.hex() == journal["terms"]["validation_hash"]

    @pytest.mark.parametrize("name", ["running", "closed"])
    def test_the_bundle_predicts_as_it_did_and_matches_the_chain(self, rpc_url, name):
        expected = self.release.predictions[name]
        model = fedchain.load_model(f"{name}/model", trust_code=True)
        assert model.predict("data/new.csv")["p_yes"].to_list() == pytest.approx(expected, abs=1e-4)
        model.verify(Invitation.read(Path(name, "invitation.json")).contract, rpc_url)

    @pytest.mark.parametrize(
        ("source", "expected"),
        [("running", "0.004 ETH"), ("closed", "40 USDC"), ("sweep", "2 of 2")],
    )
    def test_a_report_has_the_stored_figures(self, rpc_url, source, expected):
        report = fedchain.write_report(source, "report.html")
        assert report.ok
        assert expected in " ".join(report.answers)

    def test_only_the_release_changes_the_cache_keys_of_a_sweep(self, monkeypatch):
        experiments = [Experiment.from_options({"policy": "median"})]
        expected = [self.release.sweep_file_name]
        # Another release may compute other results.
        monkeypatch.setattr(batch, "version", lambda _package: "99.0.0")
        assert batch.build_file_names(experiments) != expected
        monkeypatch.setattr(batch, "version", lambda _package: self.release.version)
        assert batch.build_file_names(experiments) == expected

    def test_running_the_sweep_again_keeps_its_stored_runs(self, root):
        stored_runs = {path: path.read_bytes() for path in Path("sweep/runs").iterdir()}
        settings = {"dataset": "data/sample.csv", "label": "churned", "clients": 2, "rounds": 2}
        rows = fedchain.sweep({"policy": ["fedavg", "median"]}, out="sweep", **settings)
        assert [row["total_paid_mean"] for row in rows] == [40, 40]
        assert len(stored_runs) == 2
        assert {path: path.read_bytes() for path in stored_runs} == stored_runs
