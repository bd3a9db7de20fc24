"""No update, model or validation set makes a round raise an error or corrupt the model."""

import math
from functools import partial

import pytest
import torch
from torch import nn

from fl_core.data.samples import Samples
from fl_ledger.contract.reasons import Reason
from fl_ledger.contract.records import Verdict
from tests.support.guard import FEATURE_COUNT, GuardRunner, create_mlp, sample_clusters

VOCABULARY_SIZE = 50


def create_dead_mlp():
    """Only the last bias has a gradient, and the outputs do not depend on the inputs."""
    module = create_mlp()
    nn.init.constant_(module[0].bias, -100)
    return module


def create_zero_mlp():
    module = create_mlp()
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    return module


def create_constant_model():
    """No weight has a gradient, so every probe's update is zero."""
    return nn.Sequential(*create_mlp(), nn.Hardtanh(100, 101))


def create_token_model():
    return nn.Sequential(nn.Embedding(VOCABULARY_SIZE, 4, 0), nn.Flatten(), nn.Linear(4 * 6, 2))


def sample_tokens(row_count, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randint(VOCABULARY_SIZE, (row_count, 6), generator=generator)
    x[::7] = 0  # Rows of padding alone.
    return Samples(x, (x[:, 0] > VOCABULARY_SIZE // 2).long())


def sample_targets(row_count, seed, slope=1.0):
    x = sample_clusters(row_count, seed).x
    return Samples(x, slope * x[:, 0])


def create_validation_set(positive_count):
    samples = sample_clusters(200, 1000)
    return samples[torch.cat([torch.arange(0, 200, 4), 1 + 4 * torch.arange(positive_count)])]


TASKS = {
    "a dead model": {"create_module": create_dead_mlp},
    "zero weights": {"create_module": create_zero_mlp},
    "a constant model": {"create_module": create_constant_model},
    "4 weights": {
        "create_module": partial(nn.Linear, 1, 2),
        "sample": partial(sample_clusters, feature_count=1, class_count=2),
    },
    "20 validation rows": {"validation": sample_clusters(20, 1000)},
    "one class in a fold": {"validation": create_validation_set(1)},
    "one class in both folds": {"validation": create_validation_set(0)},
    "1,000 classes": {
        "create_module": partial(create_mlp, FEATURE_COUNT, 1000, 4),
        "sample": partial(sample_clusters, class_count=1000),
        "validation": sample_clusters(60, 1000, class_count=1000),
    },
    "tokens": {"create_module": create_token_model, "sample": sample_tokens},
    "a regression": {
        "create_module": partial(create_mlp, FEATURE_COUNT, 1),
        "sample": sample_targets,
    },
    "a constant target": {
        "create_module": partial(create_mlp, FEATURE_COUNT, 1),
        "sample": partial(sample_targets, slope=0.0),
    },
}


@pytest.mark.parametrize("name", TASKS)
def test_a_degenerate_task_gives_finite_weights_and_no_strike(name):
    runner = GuardRunner(**TASKS[name])
    for _ in range(3):
        judgements = runner.run_round(runner.train_honest_updates(3))
        assert {judgement.verdict for judgement in judgements} <= {
            Verdict.ACCEPTED,
            Verdict.REJECTED,
        }
        assert runner.weights.isfinite().all()


def test_probes_that_diverge_crash_no_round():
    runner = GuardRunner(**TASKS["a regression"])
    updates = runner.train_honest_updates(3)
    runner.config = runner.config.with_changes({"lr": 1e10})
    for _ in range(2):
        assert len(runner.run_round(updates)) == len(updates)
        assert runner.weights.isfinite().all()


def test_invalid_updates_are_rejected_and_leave_other_clients_paid():
    runner = GuardRunner().warm_up()
    reasons = {
        math.nan: Reason.NOT_FINITE,
        math.inf: Reason.NOT_FINITE,
        -3e38: Reason.NOT_FINITE,
        1e25: Reason.NOT_FINITE,
        0.0: Reason.NO_DATA,
        1e-40: Reason.NO_DATA,
    }
    invalid = [torch.full_like(runner.weights, value) for value in reasons]
    for _ in range(3):
        judgements = runner.run_round([*runner.train_honest_updates(3), *invalid])
        assert [(judgement.verdict, judgement.reason) for judgement in judgements] == [
            *[(Verdict.ACCEPTED, Reason.PASSED)] * 3,
            *((Verdict.REJECTED, reason) for reason in reasons.values()),
        ]
        assert runner.weights.isfinite().all()


def test_noise_earns_no_strike_while_the_model_is_unchanged():
    runner = GuardRunner()
    weights, generator = runner.weights, torch.Generator().manual_seed(0)
    for _ in range(4):
        judgements = runner.run_round([0.01 * torch.randn(len(weights), generator=generator)])
        assert [judgement.verdict for judgement in judgements] == [Verdict.REJECTED]
    assert runner.weights.equal(weights)
