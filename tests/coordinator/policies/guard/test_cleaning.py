"""The filter that removes a backdoor trigger from the step."""

import pytest
import torch
from torch import nn

from coordinator.policies.guard.cleaning import GRADIENT_COUNT, TriggerFilter
from fl_core.updates.weights import WeightLayout
from tests.support.guard import CPU


def create_filter(input_count, unit_count):
    return TriggerFilter(WeightLayout(nn.Linear(input_count, unit_count, bias=False)), 0, CPU)


@pytest.mark.parametrize("live_units", [0, 1, 3, 5, 8])
def test_a_step_in_a_layer_of_mostly_dead_units_stays_finite(live_units):
    rng = torch.Generator().manual_seed(live_units)
    trigger_filter = create_filter(200, 32)
    gradients = torch.randn(GRADIENT_COUNT, 32 * 200, generator=rng)
    is_live = torch.rand(50, 32, 1, generator=rng).argsort(dim=1) < live_units
    steps = (torch.randn(50, 32, 200, generator=rng) * is_live).flatten(1)
    assert all(trigger_filter.apply(step, gradients).isfinite().all() for step in steps)


def test_zero_gradients_leave_the_step_finite():
    step = torch.randn(32 * 200, generator=torch.Generator().manual_seed(0))
    gradients = torch.zeros(GRADIENT_COUNT, len(step))
    assert create_filter(200, 32).apply(step, gradients).isfinite().all()


def test_cleaning_removes_a_trigger_and_preserves_an_honest_step():
    rng = torch.Generator().manual_seed(0)
    real, trigger = torch.randn(40, 600, generator=rng), torch.randn(600, generator=rng)

    def sample_update():
        noise = torch.randn(64, 600, generator=rng)
        return (torch.randn(64, 40, generator=rng) @ real + noise).flatten()

    trigger_filter = create_filter(600, 64)
    gradients = [sample_update() for _ in range(GRADIENT_COUNT)]
    honest = sample_update()
    poisoned = honest + 3 * torch.outer(torch.randn(64, generator=rng), trigger).flatten()
    assert trigger_filter.apply(honest.clone(), gradients).equal(honest)
    cleaned = trigger_filter.apply(poisoned.clone(), gradients)
    assert (cleaned - honest).norm() < 0.4 * (poisoned - honest).norm()


@pytest.mark.parametrize(
    ("input_count", "unit_count", "expected"),
    [(600, 64, True), (20, 64, False), (600, 2, False), (200, 5000, False)],
)
def test_only_a_wide_dense_layer_is_filtered(input_count, unit_count, expected):
    assert create_filter(input_count, unit_count).is_enabled == expected
