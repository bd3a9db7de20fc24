"""The trial routes and their limits, against a real worker process."""

import itertools
import json
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from coordinator.commitment import commit_rules
from coordinator.http.api import CoordinatorApi
from coordinator.http.server import ListenerConfig, serve_in_background
from coordinator.http.upload_collector import UploadCollector
from coordinator.job_spec import create_job_spec
from coordinator.policies.registry import POLICIES, load_committed_policy, load_policy
from coordinator.rules import Rules
from coordinator.storage.store import Store
from coordinator.trial import quota, service
from coordinator.trial.quota import QUOTA_FILE, TrialQuota
from coordinator.trial.service import TrialService, can_judge_alone
from fl_common.http_schema import TRIAL_ROUND, TrialVerdict
from fl_core.engine_factory import build_engine
from fl_core.updates.weights import encode_update, hash_content
from fl_ledger.eip712 import SigningDomain, UploadMessage
from fl_node.http_client import CoordinatorClient
from tests.support.coordinator_api import COORDINATOR, KEYS, get_deployment
from tests.support.errors import raises_code
from tests.support.network import CPU, TASK, load_digits
from tests.support.wire import RawClient, send_request

# The first weight of an update selects the behaviour.
POLICY_SOURCE = """
import os
import torch
from coordinator.policies.base import Policy, accept, suspect

class FirstWeight(Policy):
    asks = ("samples",)

    def measure_alone(self, round_):
        print("This must not corrupt the worker's response.")
        assert round_.number == 1 and round_.secret != 7 and not self.memory
        return {"first": next(round_.updates.blocks())[:, 0]}

    def judge(self, evidence):
        (row,) = evidence
        self.memory["used"] = torch.ones(1)
        assert row["samples"] == 20
        if row["first"] == -2:
            raise ValueError("the policy failed")
        if row["first"] == -3:
            os._exit(1)
        return [accept() if row["first"] > 0 else suspect()]
"""
LAYOUT = build_engine(TASK, CPU).layout
REPORT = json.dumps({"samples": 20})
ACCEPTED = TrialVerdict(verdict="accepted", reason=0)
SUSPECT = TrialVerdict(verdict="suspect", reason=255)


def create_update(value):
    return encode_update(torch.full([LAYOUT.size], float(value)))


@pytest.fixture(scope="module")
def job_spec(tmp_path_factory):
    (path := tmp_path_factory.mktemp("policy") / "policy.py").write_text(POLICY_SOURCE)
    rules = Rules(policy=f"{path}:FirstWeight")
    policy, engine = load_committed_policy(commit_rules(rules)), build_engine(TASK, CPU)
    return create_job_spec(TASK, rules, policy, load_digits(), engine, 7, b"salt")


@contextmanager
def serve_trials(directory, job_spec):
    """Every key but `KEYS[0]` may join."""
    federation, model_hash = get_deployment().federation, hash_content(job_spec.first_model)
    domain, path = SigningDomain(federation), directory / "coordinator"
    preflight = SimpleNamespace(is_authorised=KEYS[0].address.__ne__, model_hash=model_hash)
    policy = load_committed_policy(job_spec.rules)
    with (
        closing(Store(path, create=not path.exists())) as store,
        closing(TrialService(path, job_spec, policy, LAYOUT.size)) as trials,
    ):
        collector = UploadCollector(store, LAYOUT.size, 7)
        api = CoordinatorApi(collector, store, LAYOUT, domain, COORDINATOR, preflight, trials)
        with serve_in_background(api.app, ListenerConfig(port=0)) as url:

            def request_verdict(key_index, value):
                update = create_update(value)
                upload = UploadMessage(TRIAL_ROUND, model_hash, hash_content(update), REPORT)
                with closing(CoordinatorClient(url, federation, KEYS[key_index])) as client:
                    client.upload_trial_update(upload, update)
                    while (status := client.poll_trial(upload.update_hash)).state == "waiting":
                        pass
                return status.result

            def send_upload(update, key_index=1, **options):
                options = {"number": TRIAL_ROUND, "report": REPORT} | options
                client = RawClient(KEYS[key_index], domain, model_hash)
                request = client.build_upload(update, path="/v1/trial/verdict", **options)
                return send_request(int(url.rpartition(":")[2]), request)

            yield SimpleNamespace(
                request_verdict=request_verdict, send_upload=send_upload, store=store, trials=trials
            )


def test_limits_and_verdicts_survive_a_restart_and_a_retry_is_free(tmp_path, job_spec, monkeypatch):
    monkeypatch.setattr(quota, "MAX_TOTAL_TRIALS", 4)
    expected = {1: ACCEPTED, -1: SUSPECT, 2: ACCEPTED}
    for _restart in range(2):
        with serve_trials(tmp_path, job_spec) as server:
            for value in (1, 1, -1, 1, 2, -1):
                assert server.request_verdict(1, value) == expected[value]
            with raises_code("trial-limit", "account"):
                server.request_verdict(1, 3)
            assert server.request_verdict(2, 3) == ACCEPTED
            with raises_code("trial-limit", "federation"):
                server.request_verdict(3, 3)
    files = {path.name for path in server.store.path.rglob("*") if path.is_file()}
    assert files - {"lock"} == {"state.sqlite", QUOTA_FILE}


def test_a_failure_uses_a_trial_and_stops_neither_the_store_nor_later_trials(
    tmp_path, job_spec, caplog
):
    with serve_trials(tmp_path, job_spec) as server:
        for value in (-2, -3, -2):
            with raises_code("trial-failed"):
                server.request_verdict(1, value)
        assert caplog.text.count("the policy failed") == 1
        assert server.request_verdict(1, 1) == ACCEPTED
        with raises_code("trial-limit"):
            server.request_verdict(1, 2)
        (server.store.path / "incoming").rmdir()
        with raises_code("trial-failed"):
            server.request_verdict(2, 1)
        server.store.raise_if_failed()


def test_an_invalid_upload_is_rejected_as_in_a_round_and_uses_no_trial(tmp_path, job_spec):
    update = create_update(1)
    with serve_trials(tmp_path, job_spec) as server:
        assert server.send_upload(update, key_index=0) == (403, "not-invited")
        assert server.send_upload(update, number=1) == (401, "bad-signature")
        assert server.send_upload(update, base_model=bytes(32)) == (401, "bad-signature")
        assert server.send_upload(update, report="{}") == (400, "bad-report")
        assert server.send_upload(update + bytes(300)) == (413, "too-large")
        assert server.send_upload(create_update("nan")) == (422, "not-finite")
        assert server.send_upload(encode_update(torch.ones(3))) == (422, "wrong-shape")
        assert server.trials.get_status((KEYS[1].address, "00")).state == "open"
    assert not (server.store.path / QUOTA_FILE).exists()
    assert list((server.store.path / "incoming").iterdir()) == []


def test_a_full_queue_defers_an_update(tmp_path, job_spec, monkeypatch):
    monkeypatch.setattr(service, "MAX_OPEN_TRIALS", 1)
    key = KEYS[1].address, hash_content(update := create_update(1)).hex()
    with serve_trials(tmp_path, job_spec) as server:
        with server.trials.track_upload(KEYS[2].address):
            assert server.trials.get_status(key).state == "waiting"
            assert server.send_upload(update) == (204, None)
        assert server.trials.get_status(key).state == "open"


@pytest.mark.parametrize(("seconds", "other_state"), [(3600, "waiting"), (0, "open")])
def test_a_free_slot_is_offered_to_one_account_until_its_reservation_expires(
    tmp_path, job_spec, monkeypatch, seconds, other_state
):
    monkeypatch.setattr(service, "MAX_OPEN_TRIALS", 1)
    monkeypatch.setattr(service, "RESERVATION_SECONDS", seconds)
    with serve_trials(tmp_path, job_spec) as server:
        states = [server.trials.get_status((address, "00")).state for address in "aba"]
    assert states == ["open", other_state, "open"]


def test_a_damaged_count_turns_trials_off(tmp_path, job_spec, caplog):
    with serve_trials(tmp_path, job_spec) as server:
        path = server.store.path / QUOTA_FILE
    path.write_text("{}")
    with serve_trials(tmp_path, job_spec) as server, raises_code("no-trials"):
        server.request_verdict(1, 1)
    assert f"{QUOTA_FILE} is damaged" in caplog.text


def test_a_verdict_is_not_revealed_unless_it_is_saved(tmp_path):
    trial_quota, key = TrialQuota(tmp_path), ("address", "hash")
    trial_quota.charge_trial(key)
    (tmp_path / QUOTA_FILE).mkdir()
    with pytest.raises(IsADirectoryError):
        trial_quota.save_verdict(key, ACCEPTED)
    assert trial_quota.get_verdict(key) is None


def test_only_a_policy_that_measures_updates_alone_offers_trials(tmp_path, job_spec):
    policies = [load_policy(name, {}) for name in POLICIES]
    names = set(itertools.compress(POLICIES, map(can_judge_alone, policies)))
    assert names == {"guard", "loss-threshold", "fltrust"}
    policy = load_policy("loss-threshold", {})
    policy.offers_trials = False
    assert not can_judge_alone(policy)
    krum_spec = replace(job_spec, rules=Rules(policy="krum"))
    with serve_trials(tmp_path, krum_spec) as server:
        assert server.send_upload(create_update(1), report="{}") == (403, "no-trials")
