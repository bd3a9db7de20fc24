"""What an account may do before it has joined, against a real coordinator."""

import threading
from contextlib import closing

import pytest

from coordinator.http.preflight import is_eligible_to_join
from fedchain.operations.join import prepare_client
from fedchain.workspace.invitation import Invitation
from fl_core.behaviours.turn import honest
from fl_core.data.formats.npz import write_npz
from fl_core.data.samples import RawData
from fl_core.updates.weights import hash_content
from fl_ledger.contract.records import Verdict
from fl_ledger.providers.node import ZERO_ADDRESS
from fl_node.http_client import CoordinatorClient
from fl_node.instance_lock import acquire_instance_lock
from fl_node.transport import CoordinatorTransport
from fl_node.trial import SkippedTrial
from tests.support.errors import raises_code
from tests.support.ledger import deploy
from tests.support.network import (
    TASK,
    create_network,
    load_digits,
    run_in_thread,
    wait_for_result,
    wait_until,
)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """Round 1 is settled, and the coordinator waits for its only client's update of round 2."""

    def block_after_round_1(turn):
        if turn.round > 1:
            teardown.wait()
        return honest(turn)

    teardown = threading.Event()
    network = create_network(tmp_path_factory.mktemp("federation"), clients=1, policy="guard")
    runs = [
        run_in_thread(network.coordinate, 2),
        run_in_thread(network.take_part, 1, block_after_round_1),
    ]
    wait_until(lambda: network.federation.get_state().round == 1)
    yield network
    teardown.set()
    for run in runs:
        wait_for_result(run)


def invite_key(network, name):
    key = network.node.create_funded_key(name)
    network.federation.invite(network.sponsor, [key.address])
    return key


def skip_trial(_is_member):
    return SkippedTrial("no consent")


def run_check(network, directory, raw, **options):
    key = invite_key(network, "newcomer")
    location = {"chain_id": network.node.chain_id, "contract": network.federation.address}
    invitation = Invitation(**location, coordinator_url=network.url, task=TASK)
    write_npz(data := directory / "data.npz", raw)
    try:
        with prepare_client(
            invitation,
            network.federation,
            key,
            data,
            trust_code=None,
            trial_gate=skip_trial,
            **options,
        ) as client:
            return client.check
    finally:
        assert network.federation.get_member(key.address) is None


def load_client_rows():
    return load_digits().train[load_digits().partition_clients(2)[1]]


def test_honest_data_passes_even_with_one_class(network, tmp_path):
    raw = load_client_rows()
    for rows in (raw, raw[raw.y == 0]):
        result = run_check(network, tmp_path, rows)
        assert (result.samples, result.labels) == (len(rows), "agree")


def test_swapped_labels_stop_a_client_unless_the_check_is_skipped(network, tmp_path):
    raw = load_client_rows()
    swapped = RawData(raw.x, raw.y + (raw.y == 0) - (raw.y == 1))
    with raises_code("labels-swapped") as raised:
        run_check(network, tmp_path, swapped)
    assert raised.match(r"labelled [01] .* sponsor's [01]")
    assert run_check(network, tmp_path, swapped, check_labels=False).labels == "skipped"


def test_training_that_exceeds_the_deadline_is_refused_before_staking(
    network, tmp_path, monkeypatch
):
    assert run_check(network, tmp_path, load_client_rows()).deadline_seconds == 600
    monkeypatch.setattr("fl_node.preflight.estimate_training_seconds", lambda *_args: 2940)
    with raises_code("deadline-too-short", "2,940.0 s", "600 s"):
        run_check(network, tmp_path, load_client_rows())


def test_a_staked_member_restarts_despite_a_slow_estimate(network, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("fl_node.preflight.estimate_training_seconds", lambda *_args: 500)
    invitation = Invitation(
        chain_id=network.node.chain_id,
        contract=network.federation.address,
        coordinator_url=network.url,
        task=TASK,
    )
    write_npz(path := tmp_path / "data.npz", load_client_rows())
    arguments = (invitation, network.federation, network.clients[0], path)
    with prepare_client(
        *arguments, trust_code=None, trial_gate=skip_trial, exclusive=True
    ) as client:
        assert client.check.round_seconds == 500
    assert "deadline of 600 s" in caplog.text
    with raises_code("deadline-too-short", "600 s"):
        prepare_client(*arguments, trust_code=None, trial_gate=skip_trial).__enter__()


def test_a_body_limit_is_found_before_staking(network, tmp_path, monkeypatch):
    def reject_large_bodies(transport, request, *args):
        if len(request.body or b"") > 1000:
            return 413, b"<html>"
        return send_request(transport, request, *args)

    send_request = CoordinatorTransport.send_request
    monkeypatch.setattr(CoordinatorTransport, "send_request", reject_large_bodies)
    with raises_code("proxy-body-limit", 413):
        run_check(network, tmp_path, load_client_rows())


def test_a_second_instance_is_refused_until_the_first_exits(network, tmp_path):
    with acquire_instance_lock(network.federation, invite_key(network, "newcomer").address):
        with raises_code("client-already-running"):
            run_check(network, tmp_path, load_client_rows(), exclusive=True)
        assert (
            run_check(network, tmp_path, load_client_rows()).labels == "agree"
        )  # --check needs no lock.
    with acquire_instance_lock(network.federation, network.clients[0].address):
        assert run_check(network, tmp_path, load_client_rows(), exclusive=True).labels == "agree"


def test_invited_accounts_get_only_the_first_model_and_others_none(network):
    with closing(
        CoordinatorClient(network.url, network.federation, invite_key(network, "guest"))
    ) as http_client:
        first = hash_content(http_client.download_preflight_resource("model", 10**7))
        assert first == network.federation.terms.first_model != network.federation.get_state().model
        with raises_code("not-member"):
            http_client.download_model(2, 10**7)
    with closing(
        CoordinatorClient(
            network.url, network.federation, network.node.create_funded_key("uninvited")
        )
    ) as http_client:
        for part in ("model", "reference"):
            with raises_code("not-invited"):
                http_client.download_preflight_resource(part, 10**7)


def test_open_admission_shows_the_first_model_to_whoever_could_join():
    run = deploy(1, token=True, open_admission=True)
    funded, unfunded = (run.node.get_account(name).address for name in ("rich", "poor"))
    run.federation.asset.mint(run.sponsor, funded, run.federation.terms.stake)
    run.settle({1: Verdict.MALICIOUS})
    banned = run.clients[0].address
    assert [
        is_eligible_to_join(run.federation, address) for address in (funded, unfunded, banned)
    ] == [
        True,
        False,
        False,
    ]
    run = deploy(0, open_admission=True)
    run.node.transact(run.sponsor, ZERO_ADDRESS, b"", 10**18)
    assert not is_eligible_to_join(run.federation, ZERO_ADDRESS)
