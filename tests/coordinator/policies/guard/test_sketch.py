"""Sketches preserve inner products, and the optimisations for large models change no evidence."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from coordinator.policies.guard import features, round_analysis, sketch
from coordinator.policies.guard.sketch import SKETCH_SIZE, CountSketch
from tests.support.guard import CPU, GuardRunner


@given(st.sampled_from([100, SKETCH_SIZE, SKETCH_SIZE + 1, 50_000]), st.integers(0, 99))
def test_sketches_preserve_inner_products(size, secret):
    first, noise = torch.randn(2, size, generator=torch.Generator().manual_seed(secret))
    rows = torch.stack([first + 1, first + noise])
    sketches = CountSketch(size, secret, CPU)(rows)
    torch.testing.assert_close(sketches @ sketches.T, rows @ rows.T, rtol=0.15, atol=0)


def test_small_blocks_and_chunked_sketch_signs_give_the_same_evidence(monkeypatch):
    def measure_evidence():
        runner = GuardRunner().warm_up().prepare_round()
        return runner.measure_updates(runner.train_honest_updates(2))

    monkeypatch.setattr(features, "get_sketcher", CountSketch)
    monkeypatch.setattr(sketch, "SKETCH_SIZE", 509)
    expected = measure_evidence()
    monkeypatch.setattr(sketch, "FOLDS_PER_CHUNK", 3)
    monkeypatch.setitem(round_analysis.BLOCK_FLOATS, "cpu", 1)
    assert measure_evidence() == [
        pytest.approx(row, rel=1e-2, abs=1e-3, nan_ok=True) for row in expected
    ]
