"""Limits hold their stated false-positive rates."""

import math
from statistics import NormalDist

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from coordinator.policies.guard.limits import (
    MAX_REQUIRED_Z,
    PAY_Z,
    STRIKE_Z,
    Limits,
    fit_ascent_limits,
    fit_upper_limits,
    fit_z_limits,
)

LOW_FLOOR = Limits(-1e3, -1e3)
nulls = st.lists(st.floats(-100, 100, width=32), min_size=1, max_size=20).map(torch.tensor)


@given(st.integers(0, 99), st.floats(-5, 5), st.floats(0.1, 10), st.floats(0.1, 10))
def test_limits_hold_their_rates_on_a_half_normal_upper_tail(seed, median, deviation, lower_scale):
    z = torch.randn(50_000, generator=torch.Generator().manual_seed(seed))
    null = median + deviation * z.where(z > 0, z * lower_scale**0.5)
    limits, distribution = fit_upper_limits(null, LOW_FLOOR), NormalDist(median, deviation)
    for limit, z_score in ((limits.pay, PAY_Z), (limits.strike, STRIKE_Z)):
        assert 1 - distribution.cdf(limit) == pytest.approx(NormalDist().cdf(-z_score), rel=0.4)


@given(nulls)
def test_upper_limits_respect_the_floor_and_ignore_nan(null):
    floor = Limits(0.2, 0.7)
    limits = fit_upper_limits(null, floor)
    assert limits.pay >= floor.pay
    assert limits.strike - limits.pay >= floor.strike - floor.pay - 1e-9
    padded = fit_upper_limits(torch.cat([null, torch.tensor([math.nan])]), floor)
    assert (padded.pay, padded.strike) == pytest.approx((limits.pay, limits.strike), rel=1e-4)


@given(nulls)
def test_every_honest_probe_passes_the_z_limits(null):
    limits = fit_z_limits(null)
    assert limits.strike < limits.pay <= MAX_REQUIRED_Z
    assert (limits.standardise(null) < 0).all()


def test_noise_fails_the_z_limits_only_if_the_probes_are_far_from_noise():
    noise = torch.tensor(0.0)
    assert fit_z_limits(torch.tensor([40.0, 50.0])).standardise(noise) > 1
    assert fit_z_limits(torch.tensor([0.5, 50.0])).standardise(noise) < 0


@pytest.mark.parametrize("null", [[], [math.nan], [0.0, 0.001], [0.3, 0.4], [-0.9, 0.7]], ids=str)
def test_the_secant_test_is_inactive_unless_the_probes_descend(null):
    assert fit_ascent_limits(torch.tensor(null)).standardise(torch.tensor(1.0)).isnan()


def test_the_secant_test_separates_descent_from_its_negation():
    null = torch.tensor([-0.4, -0.5, math.nan])
    descent, ascent = fit_ascent_limits(null).standardise(torch.tensor([-0.45, 0.45]))
    assert descent < 0
    assert ascent > 1


@pytest.mark.parametrize("limits", [Limits(2, 6), Limits(5, -3)], ids=str)
def test_standardising_maps_the_limits_to_0_and_1(limits):
    assert limits.standardise(torch.tensor([limits.pay, limits.strike])).tolist() == [0, 1]
