"""The rows of a calibration's simulated clients."""

from itertools import combinations

import numpy as np
import pytest
import torch

from fedchain.calibration.client_data import (
    MAX_TEST_ROWS,
    TYPICAL,
    RowSampler,
    get_max_client_rows,
    get_max_federation_size,
    limit_test_rows,
    list_honest_kinds,
)
from fl_core.data.samples import Dataset, Form, RawData


def create_sampler(row_count, positive_count, classes=2):
    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(size=(row_count, 3)), rng.integers(2, size=row_count)].astype("float32")
    y = (np.arange(row_count) < positive_count).astype(int) if classes else x[:, 0]
    dataset, test = Dataset(Form((4,), classes), None, torch.from_numpy), RawData(x, y)
    return RowSampler(dataset, test, get_max_client_rows(row_count), rng), dataset, test


@pytest.mark.parametrize("classes", [0, 2])
@pytest.mark.parametrize("row_count", [64, 75, 400])
def test_no_two_clients_are_near_copies(row_count, classes):
    sampler, *_ = create_sampler(row_count, row_count // 2, classes)
    clients = [set(sampler.draw_client(kind).rows) for kind in list_honest_kinds(row_count) * 3]
    assert min(map(len, clients)) == 16
    overlaps = [len(a & b) / (len(a) * len(b)) ** 0.5 for a, b in combinations(clients, 2)]
    assert max(overlaps) < 0.6
    assert np.mean(overlaps) < 0.27


@pytest.mark.parametrize("row_count", [16, 31, 40, 63])
@pytest.mark.parametrize("kind", sorted(set(list_honest_kinds(16))))
def test_with_few_rows_a_federation_is_small_and_its_clients_share_none(row_count, kind):
    sampler, *_ = create_sampler(row_count, 5)
    client_count = get_max_federation_size(row_count)
    kinds = [kind] * client_count
    rows = np.concatenate([sampler.draw_client(kind).rows for kind in kinds])
    assert len(set(rows)) == len(rows) == 16 * (row_count // 16)


def test_a_rare_row_goes_to_one_client_and_a_targeted_flipper_gets_one():
    sampler, _, test = create_sampler(500, 3)
    flipper = sampler.draw_client("small", required_class=1)
    rows = np.concatenate([flipper.rows, *(sampler.draw_client(TYPICAL).rows for _ in range(20))])
    assert test.y[flipper.rows].any()
    assert sorted(rows[test.y[rows] == 1]) == [0, 1, 2]


def test_each_kind_of_honest_client_has_its_property():
    sampler, dataset, test = create_sampler(400, 200)
    clients = {kind: sampler.draw_client(kind) for kind in list_honest_kinds(400)}
    assert [len(clients[kind].rows) for kind in ("small", TYPICAL, "large")] == [16, 100, 160]
    assert len(set(test.y[clients["one-class"].rows])) == 1

    first, second = (clients["changed-file"].load_samples(dataset, test, half) for half in (0, 1))
    assert not first.x.equal(second.x)

    shifted = clients["feature-shifted"]
    offsets = shifted.load_samples(dataset, test, False).x.numpy() - test.x[shifted.rows]
    assert np.abs(offsets).mean(0) == pytest.approx([0.25, 0.25, 0.25, 0], abs=0.07)


def test_large_test_data_is_sampled_in_proportion_and_keeps_a_rare_class():
    y = np.arange(10 * MAX_TEST_ROWS) % 4 // 3
    y[-1] = 2
    test = RawData(np.zeros((len(y), 1)), y)
    counts = np.bincount(limit_test_rows(test, has_classes=True).y)
    assert counts == pytest.approx([0.75 * MAX_TEST_ROWS, 0.25 * MAX_TEST_ROWS, 1], rel=0.001)
    assert len(limit_test_rows(RawData(test.x, y.cumsum() / 2), has_classes=False)) == MAX_TEST_ROWS
    small = test[:MAX_TEST_ROWS]
    assert limit_test_rows(small, has_classes=True) is small
