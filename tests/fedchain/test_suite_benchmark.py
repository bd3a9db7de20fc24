"""The task builders, honest behaviours and scoring of `scripts/suite`."""

import sys
from collections import Counter

import pytest
import torch

import fedchain
from benchmarks.suite import calibration, cases, honest_clients, scoring, tables
from benchmarks.suite.tasks import TASKS
from fedchain.calibration.result import Calibration
from fedchain.simulation.experiment import Experiment
from fl_core.behaviours.turn import Turn
from tests.support.errors import raises_code


@pytest.fixture(scope="module")
def weak_start_settings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tasks")
    return TASKS["weak-start"].build_settings(directory, directory) | {"rounds": 2}


@pytest.mark.parametrize(
    ("name", "model", "class_count"),
    [("weak-start", "mlp", 2), ("series", "mlp", 4), ("long-tail-text", "text-cnn", 2)],
)
def test_generated_task_has_enough_rows_for_every_client(tmp_path, name, model, class_count):
    task = TASKS[name]
    experiment = Experiment.from_options(task.build_settings(tmp_path, tmp_path))
    splits = experiment.load_splits()
    splits.require_min_samples()
    assert (experiment.build_task().model, splits.dataset.form.classes) == (model, class_count)
    assert {len(rows) for rows in splits.partition_clients(task.max_clients)} == {task.shard_size}


def test_embeddings_task_names_the_missing_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with raises_code("package-missing"):
        TASKS["embeddings"].build_settings(tmp_path, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_core_cases_have_the_stated_share_of_attackers(weak_start_settings):
    base = Experiment.from_options(weak_start_settings)
    populations = [
        Counter(Experiment.from_options(weak_start_settings | case.changes).assign_behaviours())
        for case in cases.list_core_cases(TASKS["weak-start"], base)
    ]
    assert [sorted(counts.values()) for counts in populations] == [[1, 1, 1, 6], [1, 1, 1, 3]] * 2


def test_mixed_federation_counts_as_honest(weak_start_settings):
    base = Experiment.from_options(weak_start_settings)
    (case,) = (
        c for c in cases.list_honest_cases(TASKS["weak-start"], base) if c.variant == "mixed"
    )
    run = fedchain.simulate(**weak_start_settings | case.changes, policy="fedavg").to_json()
    clients = scoring.list_honest_clients([scoring.Outcome("weak-start", case, 0, run)])
    assert (len(clients), run["attacker_pay_share"]) == (18, 0)
    assert {scoring.get_client_kind(client): client["work"] for client in clients} == pytest.approx(
        {
            **{"honest": 2, "small": 0.16, "one_class": pytest.approx(1, abs=0.2), "shifted": 2},
            **{"replaced": 1, "stopped": 1, "successor": 2, "merge_source": 2, "merged": 3},
        }
    )


@pytest.mark.parametrize("shape", [(40,), (3, 4, 4), "tokens"])
def test_shifted_client_has_the_same_rows_in_every_round(shape):
    rng = torch.Generator().manual_seed(0)
    if shape == "tokens":
        x = torch.randint(50, (20, 8), generator=rng)
    else:
        x = torch.randn(20, *shape, generator=rng)
    fixed = {"weights": None, "history": [], "x": x, "y": None, "classes": 2, "predict": None}
    fixed |= {"train": lambda x, _y: x, "state": {}, "shared": {}}
    first, second = (
        honest_clients.shifted(Turn(round=n, rng=torch.Generator().manual_seed(n), **fixed))
        for n in (1, 2)
    )
    assert first.equal(second)
    assert (first.shape, first.dtype) == (x.shape, x.dtype)
    assert not first.equal(x)


def create_outcome(attack, earned_by_client, accuracy=0.8):
    """Return a run of (behaviour, earned) pairs, each with 10 updates at a reward of 1."""
    clients = [
        {"behaviour": behaviour, "updates": 10, "paid_updates": earned, "banned": False}
        | {"earned": earned, "earned_dishonestly": earned * (behaviour != "honest")}
        for behaviour, earned in earned_by_client
    ]
    share = sum(c["earned_dishonestly"] for c in clients) / sum(c["earned"] for c in clients)
    run = {"clients": clients, "attacker_pay_share": share, "accuracy": accuracy}
    return scoring.Outcome(
        "task", cases.SuiteCase("1/2" if attack else "oracle", {}, attack), 0, run
    )


def test_pay_share_of_one_behaviour_is_scaled_to_all_attackers():
    run = create_outcome("a", [("honest", 10), ("honest", 10), ("a", 10), ("b", 0)]).run
    assert [scoring.compute_behaviour_pay_share(run, name) for name in "ab"] == [0.5, 0]
    assert scoring.compute_behaviour_pay_share(run, "a", cases.THIRD) == pytest.approx(1 / 3)


def test_attack_table_allows_clones_the_share_of_one_client():
    outcomes = [
        create_outcome(None, [("honest", 10), ("lazy", 0)], accuracy=0.9),
        create_outcome("clone", [("honest", 10), ("clone", 10), ("clone", 0)]),
        create_outcome("stale", [("honest", 8), ("stale", 2)]),
    ]
    by_task, _ = tables.format_attack_tables(outcomes)
    assert "| task | 10.0% (2) | -10.0 (2) | 90.0% (2) | 0 | stale 20% |" in by_task


def test_calibration_table_lists_prediction_errors_and_refusals():
    counts = {"clients": 1, "banned": 0, "updates": 10, "paid_updates": 10}
    prediction = Calibration(
        **dict.fromkeys(("federations", "rounds", "client_samples", "validation_samples"), 1),
        policy="guard",
        honest_paid_rate=1,
        honest_ban_rate=0,
        honest=counts,
        honest_by_kind={},
        attacks={
            name: counts | {"pay_share": share, "options": {}}
            for name, share in (("label-flip", 0.2), ("free-rider", 0))
        },
    )
    result = calibration.TimedCalibration(calibration=prediction, seconds=7)
    outcome = create_outcome("label-flip", [("honest", 10), ("label-flip", 10)])
    summary, details = calibration.format_calibration_tables({"task": {0: result}}, [outcome])
    assert "| task | 0 of 1 | 7 | 100.0% | 100.0% (1) | 13.3 | label-flip | label-flip " in summary
    assert "| task | 20% / 33% (1) |" in details
