"""Updates are measured on arrival, and no result depends on their timing or order."""

import json
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.job_spec import create_job_spec
from coordinator.policies.base import Policy
from coordinator.policies.registry import load_policy
from coordinator.rules import Rules
from coordinator.verification.incremental import IncrementalVerifier
from coordinator.verification.updates import ClientUpdate
from coordinator.verification.verifier import Verifier
from fl_core.engine import TrainingJob
from fl_core.engine_factory import build_engine
from tests.support.coordinator_api import OPEN_ROUND, UPDATE, serve_api
from tests.support.errors import raises_code
from tests.support.network import CPU, TASK, load_digits, wait_for_result
from tests.support.rigged import RiggedFederation
from tests.support.wire import send_request

CLIENTS = range(1, 7)


@cache
def create_inputs(model):
    task, splits = TASK.with_changes({"model": model}), load_digits()
    engine = build_engine(task, CPU)
    job_spec = create_job_spec(task, Rules(warm_up=False), Policy(Rules()), splits, engine, 0, b"")
    jobs = [
        TrainingJob(splits.dataset.to_samples(splits.train[rows]), 0)
        for rows in splits.partition_clients(8)[:5]
    ]
    rows = engine.train_many(engine.initial_weights, jobs, task.training, 1)
    return job_spec, engine, [ClientUpdate(client, b"", row) for client, row in enumerate(rows, 1)]


def verify_round(policy, model, batch_size, early=()):
    """Client 6 never uploads. Without `batch_size`, all are measured at once, as if simulated."""
    job_spec, engine, uploads = create_inputs(model)
    verifier, weights = Verifier(job_spec, policy, engine), engine.initial_weights
    build_round, incremental_verifier = partial(verifier.build_round, 1, weights), None
    if batch_size:
        incremental_verifier = IncrementalVerifier(policy, build_round, CLIENTS, batch_size)
    for index in early:
        incremental_verifier.add_uploads([uploads[index]])
    evidence = verifier.measure(build_round(uploads), uploads, incremental_verifier)
    return evidence, verifier.aggregate(build_round(uploads), verifier.judge(evidence))


@pytest.mark.parametrize("model", ["mlp", "mlp-bn"])
@pytest.mark.parametrize("name", ["guard", "loss-threshold", "fltrust"])
@settings(max_examples=4)
@given(order=st.permutations(range(5)), count=st.integers(1, 5), batch_size=st.sampled_from([1, 2]))
def test_the_order_and_timing_of_uploads_change_no_bit(name, model, order, count, batch_size):
    late, late_weights = verify_round(load_policy(name, {}), model, batch_size)
    early, early_weights = verify_round(load_policy(name, {}), model, batch_size, order[:count])
    assert json.dumps(early) == json.dumps(late)
    assert torch.equal(early_weights, late_weights)


@pytest.mark.parametrize("model", ["mlp", "mlp-bn"])
@pytest.mark.parametrize("name", ["guard", "loss-threshold", "fltrust", "mdifl"])
def test_a_simulation_gives_the_same_evidence_up_to_rounding(name, model):
    simulated, _ = verify_round(load_policy(name, {}), model, batch_size=None)
    early, _ = verify_round(load_policy(name, {}), model, 1, range(5))
    assert early == [pytest.approx(row, rel=1e-3, abs=1e-4, nan_ok=True) for row in simulated]


class RecordingPolicy(Policy):
    def __init__(self):
        super().__init__(None)
        self.calls = []

    def prepare(self, round_):
        self.calls.append(("prepare", len(round_.updates)))

    def measure_alone(self, round_):
        self.calls.append(round_.clients)
        return {"id": torch.tensor(round_.clients)}


@pytest.mark.parametrize(
    ("batch_size", "calls"),
    [(None, [[1, 2, 3, 4, 5]]), (1, [[4], [5], [3], [1], [2]]), (2, [[3, 4], [1, 2], [5]])],
)
def test_each_update_is_measured_once_in_its_fixed_batch(batch_size, calls):
    evidence, _ = verify_round(
        policy := RecordingPolicy(), "mlp", batch_size, [3, 4, 2] if batch_size else ()
    )
    assert policy.calls == [("prepare", 0), *calls]
    assert [row["id"] for row in evidence] == [row["client"] for row in evidence]


@pytest.mark.parametrize("output", [None, {"loss": 1.0}, {"loss": torch.zeros(2)}])
@pytest.mark.parametrize("batch_size", [None, 1])
def test_an_invalid_output_of_measure_alone_is_rejected(output, batch_size):
    policy = Policy(None)
    policy.measure_alone = lambda _round: output
    with raises_code("invalid-policy-output", "measure_alone"):
        verify_round(policy, "mlp", batch_size)


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_policy_with_a_measure_of_its_own_is_prepared_in_a_simulation_too(batch_size):
    policy = RecordingPolicy()
    policy.measure = lambda _round: {}
    verify_round(policy, "mlp", batch_size)
    assert policy.calls[0] == ("prepare", 0)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_an_update_lost_before_measurement_is_reported_as_damaged(tmp_path, damage):
    def measure(uploads):
        for upload in uploads:
            damage(upload.row.path)
            upload.row.read_into(torch.empty(upload.row.size), 0)

    with serve_api(tmp_path) as api:
        collected = api.start_round(open_round=replace(OPEN_ROUND, on_uploads=measure))
        send_request(api.port, api.create_raw_client().build_upload(UPDATE))
        with raises_code("file-damaged", "updates"):
            wait_for_result(collected)


def collect_nothing(open_round):
    open_round.on_uploads([])
    raise TimeoutError


def run_timed_out_round(run):
    with pytest.raises(TimeoutError):
        run.coordinator.run_round(run.selected, collect_nothing)


def test_what_prepare_changed_in_place_is_undone_if_no_update_comes(tmp_path, monkeypatch):
    def count_round(policy, _round):
        policy.memory.setdefault("rounds", torch.zeros(())).add_(1)

    monkeypatch.setattr(Policy, "prepare", count_round)
    run = RiggedFederation(tmp_path, "median").run_rounds(
        monkeypatch, run_timed_out_round, rounds=2
    )
    assert run.policy.memory["rounds"] == 2


@pytest.mark.parametrize("is_first_empty", [True, False])
def test_the_initial_memory_survives_an_empty_round_and_is_replayed(
    tmp_path, monkeypatch, is_first_empty
):
    def initialize(policy, settings):
        policy.settings, policy.memory = settings, {"rounds": torch.tensor(10)}

    monkeypatch.setattr(Policy, "__init__", initialize)
    monkeypatch.setattr(Policy, "prepare", lambda policy, _round: policy.memory["rounds"].add_(1))
    monkeypatch.setattr("tests.support.rigged.TAMPERED_ROUND", 1)
    run = RiggedFederation(tmp_path, "median")
    run.run_rounds(monkeypatch, run_timed_out_round if is_first_empty else None, rounds=1)
    assert run.policy.memory["rounds"] == 11
    replayed = run.audit(receipts=[])
    assert (replayed.problems, replayed.not_checked) == ([], [])


def test_reopening_a_round_does_not_change_the_memory(tmp_path, monkeypatch):
    memories = []
    for name, tamper in (("plain", None), ("again", run_timed_out_round)):
        run = RiggedFederation(tmp_path / name).run_rounds(monkeypatch, tamper, rounds=2)
        with run.net.open_store() as store:
            memories.append(store.read_memory_hash(2))
    assert memories[0] == memories[1]
