"""Each signal separates its attack from honest work, at any scale of the update."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.policies.guard.verdicts import AVERAGED_TESTS
from fl_core.data.samples import Samples
from tests.support.guard import CLASS_COUNT, GuardRunner, sample_clusters

CLIENT_COUNT = 3
SCALE_FREE_SIGNALS = "noise", "twin", "stale", "confusion", "synthesis"
scales = st.floats(-6, 4).map(lambda exponent: 10**exponent)


class ThirdRound:
    """A prepared round after two honest ones, with updates that client 1 could submit."""

    def __init__(self):
        self.runner = runner = GuardRunner().warm_up()
        for _ in range(2):
            earlier = runner.train_honest_updates(CLIENT_COUNT)
            runner.run_round(earlier)
        honest, *self.others = runner.prepare_round().train_honest_updates(CLIENT_COUNT)
        own, generator = sample_clusters(128, 0), torch.Generator().manual_seed(500)
        noise = torch.randn(len(honest), generator=generator)
        noise *= honest.norm() / noise.norm()
        self.updates = {
            "honest": honest,
            "noise": noise,
            "random signs": honest * noise.sign(),
            "copy of a current update": self.others[0],
            "noisy copy of a current update": self.others[0] + 0.1 * noise,
            "copy of an own update": earlier[0],
            "noisy copy of an own update": earlier[0] + 0.1 * noise,
            "copy of another's earlier update": earlier[1],
            "shifted labels": runner.train_update(Samples(own.x, (own.y + 1) % CLASS_COUNT)),
        }

    def measure_update(self, name, scale=1):
        return self.runner.measure_updates([scale * self.updates[name], *self.others])[0]


@pytest.fixture(scope="module")
def third_round():
    return ThirdRound()


@pytest.mark.parametrize(
    ("update_name", "signal"),
    [
        ("noise", "noise"),
        ("random signs", "noise"),
        ("copy of a current update", "twin"),
        ("noisy copy of a current update", "twin"),
        ("copy of an own update", "stale"),
        ("noisy copy of an own update", "stale"),
        ("copy of another's earlier update", "stale"),
        ("shifted labels", "mislabelling"),
    ],
)
@settings(max_examples=10)
@given(scale=scales)
def test_an_attack_exceeds_its_limit_for_pay_at_any_scale(third_round, update_name, signal, scale):
    assert third_round.measure_update(update_name, scale)[signal] > 0


def test_an_honest_update_exceeds_no_limit(third_round):
    row = third_round.measure_update("honest")
    assert [name for name in (*AVERAGED_TESTS, "inversion", "ascent") if row[name] > 0] == []


@given(scale=scales, update_name=st.sampled_from(["honest", "noise", "shifted labels"]))
def test_scale_changes_no_sign_of_a_scale_free_signal(third_round, scale, update_name):
    original, scaled = (third_round.measure_update(update_name, factor) for factor in (1, scale))
    assert scaled["size"] == pytest.approx(scale * original["size"], rel=1e-3)
    for name in SCALE_FREE_SIGNALS:
        assert (scaled[name] > 0) == (original[name] > 0), name


def test_the_order_of_updates_changes_no_measurement(third_round):
    runner, updates = third_round.runner, list(third_round.updates.values())
    forward, backward = (
        runner.policy.measure_alone(runner.build_round(rows)) for rows in (updates, updates[::-1])
    )
    backward = {name: values.flip(0) for name, values in backward.items()}
    torch.testing.assert_close(forward, backward, rtol=1e-2, atol=1e-3, equal_nan=True)
