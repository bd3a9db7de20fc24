"""Bad uploads and stragglers against a whole coordinator, under the default policy."""

import json
import threading
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import safetensors.torch
import torch

from fl_common.http_schema import SIGNATURE_HEADER
from fl_core.behaviours.turn import honest
from fl_core.engine_factory import build_engine
from fl_core.updates.weights import encode_update
from fl_ledger.eip712 import SigningDomain
from tests.support.ledger import hash_label
from tests.support.network import (
    CPU,
    TASK,
    TIMEOUT_SECONDS,
    create_network,
    run_in_thread,
    wait_for_result,
    wait_until,
)
from tests.support.wire import RawClient, connect, read_response, send_request, send_slowly

SIZE = build_engine(TASK, CPU).layout.size
UPDATE = encode_update(torch.zeros(SIZE))


def create_raw_client(net, client):
    return RawClient(
        net.clients[client - 1], SigningDomain(net.federation), net.federation.terms.first_model
    )


def wait_for_round(net, client):
    with net.open_http_client(client, wait=10**6) as http_client:
        wait_until(lambda: http_client.poll().state == "open")


def change_domain(member, *, chain_id=None, contract=None):
    node = SimpleNamespace(chain_id=chain_id or member.domain.chain_id)
    federation = SimpleNamespace(node=node, address=contract or member.domain.contract)
    return replace(member, domain=SigningDomain(federation))


def build_invalid_uploads(member, other, non_member):
    """Each request ends at its error, so a server that waited for more would hang."""

    def build_prefix(tensors):
        update = safetensors.torch.save(tensors)
        return member.build_upload_head(update) + update[:256]

    def build_with_value(value, index):
        update = encode_update(torch.zeros(SIZE).index_fill(0, torch.tensor(index), value))
        return member.build_upload(update)[: None if index else -1000]

    head, zeros = member.build_upload_head, torch.zeros(SIZE)
    other_contract = change_domain(member, contract=other.key.address)
    other_chain = change_domain(member, chain_id=1)
    chunked = {"Content-Length": None, "Transfer-Encoding": "chunked"}
    return {
        "NaN": (build_with_value(torch.nan, 0), 422, "not-finite"),
        "infinity": (build_with_value(-torch.inf, 0), 422, "not-finite"),
        "largest float": (build_with_value(3.4e38, 0), 422, "huge-values"),
        "just over the limit": (build_with_value(-1.0001e9, 0), 422, "huge-values"),
        "bad last value": (build_with_value(torch.nan, SIZE - 1), 422, "not-finite"),
        "shape": (build_prefix({"update": zeros[None]}), 422, "wrong-shape"),
        "smaller model": (build_prefix({"update": zeros[1:]}), 422, "wrong-shape"),
        "type": (build_prefix({"update": zeros.int()}), 422, "wrong-type"),
        "name": (build_prefix({"weights": zeros}), 422, "wrong-names"),
        "bad last tensor": (
            build_prefix({"update": zeros, "z": torch.ones(1)}),
            422,
            "wrong-names",
        ),
        "pickle": (head(UPDATE) + b"\x80\x04\x95 not at all", 422, "bad-format"),
        "empty": (head(b""), 422, "truncated"),
        "half": (head(UPDATE[: 2 * SIZE]) + UPDATE[:256], 422, "truncated"),
        "a byte short": (member.build_upload(UPDATE[:-1]), 422, "truncated"),
        "a byte over": (member.build_upload(UPDATE + b"\0"), 413, "too-large"),
        "oversized": (head(UPDATE, {"Content-Length": 10**12}), 413, "too-large"),
        "chunked": (head(UPDATE, chunked), 411, "no-length"),
        "other body": (head(UPDATE) + encode_update(zeros + 1), 400, "wrong-hash"),
        "no signature": (head(UPDATE, {SIGNATURE_HEADER: None}), 400, "bad-request"),
        "made-up signature": (head(UPDATE, {SIGNATURE_HEADER: "11" * 65}), 401, "bad-signature"),
        "another's signature": (head(UPDATE, signer=other), 401, "bad-signature"),
        "signed for another round": (head(UPDATE, round=2), 401, "bad-signature"),
        "signed for another model": (head(UPDATE, base_model=hash_label(0)), 401, "bad-signature"),
        "signed for another contract": (head(UPDATE, signer=other_contract), 401, "bad-signature"),
        "signed for another chain": (head(UPDATE, signer=other_chain), 401, "bad-signature"),
        "replayed from another round": (head(UPDATE, number=2), 409, "wrong-round"),
        "replayed from another contract": (
            other_contract.build_upload_head(UPDATE),
            403,
            "not-member",
        ),
        "replayed from another chain": (other_chain.build_upload_head(UPDATE), 403, "not-member"),
        "non-member": (non_member.build_upload_head(UPDATE), 403, "not-member"),
    }


def run_round(net, act):
    """Clients 1 and 2 train once `act` has run for client 3."""
    is_done = threading.Event()

    def train(turn):
        assert is_done.wait(TIMEOUT_SECONDS)
        return honest(turn)

    clients = [run_in_thread(net.take_part, client, train) for client in (1, 2)]
    coordinator = run_in_thread(net.coordinate, 1)
    wait_for_round(net, 3)
    try:
        act(net)
    finally:
        is_done.set()
    list(map(wait_for_result, [coordinator, *clients]))
    with net.open_store() as store:
        assert len(list(store.path.glob("[iu]*/*"))) == 3
        return store.read_last_settlement(), json.dumps(store.read_evidence(1))  # NaN != NaN.


def test_each_invalid_upload_gets_its_error_code_and_does_not_affect_the_round(
    tmp_path, monkeypatch
):
    def upload_valid_update(net):
        assert send_request(net.port, create_raw_client(net, 3).build_upload(UPDATE)) == (200, None)

    def send_invalid_uploads(net):
        member = create_raw_client(net, 3)
        cases = build_invalid_uploads(
            member, create_raw_client(net, 1), replace(member, key=net.sponsor)
        )
        responses = {name: send_request(net.port, request) for name, (request, *_) in cases.items()}
        assert responses == {name: case[1:] for name, case in cases.items()}
        with monkeypatch.context() as patch:
            patch.setattr("coordinator.http.upload_stream.STALL_TIMEOUT_SECONDS", 0.2)
            with connect(net.port, member.build_upload(UPDATE)[: -4 * SIZE]) as peer:
                run_in_thread(send_slowly, peer)
                assert read_response(peer) == (408, "stalled")
        upload_valid_update(net)
        second = member.build_upload_head(encode_update(torch.ones(SIZE)))
        assert send_request(net.port, second) == (409, "second-upload")
        wait_until(lambda: send_request(net.port, second) == (429, "flood"))

    monkeypatch.setattr("coordinator.http.api.REQUESTS_PER_SECOND", 0.01)
    baseline, attacked = (create_network(tmp_path / name, 3, policy="guard") for name in "ab")
    result = run_round(baseline, upload_valid_update)
    monkeypatch.setenv("FEDCHAIN_HOME", str(tmp_path / "home"))
    assert run_round(attacked, send_invalid_uploads) == result
    assert attacked.count_paid_updates() == [1, 1, 0]


def test_stragglers_get_no_strike_and_delay_neither_the_round_nor_shutdown(tmp_path):
    def upload_slowly():
        wait_for_round(net, 2)
        prefix = create_raw_client(net, 2).build_upload(UPDATE)[: -4 * SIZE]
        with suppress(ConnectionError), connect(net.port, prefix) as peer:  # It may exit first.
            run_in_thread(send_slowly, peer)
            assert read_response(peer) == (409, "late")

    def poll_forever():
        wait_for_round(net, 3)
        while not coordinator.done():
            with (
                suppress(OSError),
                connect(net.port, create_raw_client(net, 3).build_head("GET /v1/round")) as peer,
            ):
                read_response(peer)
                peer.sendall(b"GET /v1/")
                pause.wait(0.05)

    def upload_at_once():
        wait_for_round(net, 4)
        assert send_request(net.port, create_raw_client(net, 4).build_upload(UPDATE)) == (200, None)

    net, pause = create_network(tmp_path, 4, policy="guard"), threading.Event()
    coordinator = run_in_thread(net.coordinate, 1, seconds=5)
    dead = run_in_thread(wait_for_round, net, 1)
    others = list(map(run_in_thread, (upload_slowly, poll_forever, upload_at_once)))
    assert wait_for_result(coordinator)["rounds"] == 1
    list(map(wait_for_result, (dead, *others)))

    with net.open_store() as store:
        assert [entry.client for entry in store.read_last_settlement().entries] == [4]
    assert {(member.strikes, member.banned) for member in net.federation.get_members()} == {
        (0, False)
    }
