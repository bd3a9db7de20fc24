"""The clients that guard simulates on the validation set."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from coordinator.policies.guard.probes import (
    FOLD_COUNT,
    MAX_ROW_COUNT,
    TRACKED_PROBE_IDS,
    ProbeKind,
    ProbeSampler,
    get_class_indices,
)
from coordinator.policies.guard.round_analysis import FIRST_PROBE_COUNT
from fl_core.data.samples import Samples
from fl_core.task import MIN_SAMPLES
from tests.support.guard import GuardRunner

MAX_VALIDATION_ROWS = 200


def create_round(row_count=MAX_VALIDATION_ROWS, class_count=3, secret=0):
    """Return a round whose inputs are row indices, as tokens. 0 classes make it a regression."""

    def sample_rows(count, seed):
        generator = torch.Generator().manual_seed(seed)
        y = torch.randn(count, generator=generator)
        if class_count:
            y = torch.randint(class_count, [count], generator=generator)
        return Samples(torch.arange(count)[:, None], y)

    runner = GuardRunner(
        lambda: nn.Sequential(nn.Embedding(MAX_VALIDATION_ROWS, class_count or 1), nn.Flatten()),
        sample_rows,
        sample_rows(row_count, secret),
    )
    return replace(runner.build_round(), secret=secret)


def sample_probes(round_, count=FIRST_PROBE_COUNT):
    return list(map(ProbeSampler(round_).sample_probe, range(count)))


@settings(max_examples=15)
@given(st.integers(20, MAX_VALIDATION_ROWS), st.sampled_from([0, 2, 30]), st.integers(0, 2**32))
def test_probes_of_different_folds_share_no_row(row_count, class_count, secret):
    round_ = create_round(row_count, class_count, secret)
    rows_by_fold = [set() for _ in range(FOLD_COUNT)]
    for probe in sample_probes(round_):
        assert MIN_SAMPLES <= len(probe.job.samples) <= MAX_ROW_COUNT
        if probe.kind != ProbeKind.SYNTHETIC:
            rows_by_fold[probe.fold].update(probe.job.samples.x.flatten().tolist())
    # Tracked probes are scored against the subspace of fold 0.
    for job in map(ProbeSampler(round_).sample_tracked_job, TRACKED_PROBE_IDS):
        rows_by_fold[1].update(job.samples.x.flatten().tolist())
    assert all(rows_by_fold)
    assert sum(map(len, rows_by_fold)) == len(set().union(*rows_by_fold))


def test_a_large_models_first_probes_cover_every_kind_in_every_fold():
    probes = sample_probes(create_round(), FIRST_PROBE_COUNT // 2)
    assert len({(probe.kind, probe.fold) for probe in probes}) == len(ProbeKind) * FOLD_COUNT


@pytest.mark.parametrize("class_count", [0, 2, 10])
def test_honest_probes_have_mostly_true_labels_and_dishonest_ones_do_not(class_count):
    round_ = create_round(class_count=class_count)
    error_rates = {kind: [] for kind in ProbeKind}
    for probe in sample_probes(round_):
        samples = probe.job.samples
        is_wrong = samples.y != round_.validation.y[samples.x[:, 0]]
        error_rates[probe.kind].append(is_wrong.float().mean())
    assert torch.stack(error_rates[ProbeKind.HONEST]).median() == 0
    assert torch.stack(error_rates[ProbeKind.WRONG_LABELS]).median() > 0.3


def test_probes_depend_only_on_the_secret():
    round_ = create_round()
    first, same, other = (
        torch.cat([probe.job.samples.x for probe in sample_probes(replace(round_, secret=secret))])
        for secret in (1, 1, 2)
    )
    assert first.equal(same)
    assert not first.equal(other)


@pytest.mark.parametrize("probe_id", TRACKED_PROBE_IDS)
def test_a_tracked_probe_keeps_its_rows_and_changes_its_seed(probe_id):
    round_ = create_round()
    first, later = (
        ProbeSampler(replace(round_, number=number)).sample_tracked_job(probe_id)
        for number in (1, 9)
    )
    assert first.samples.x.equal(later.samples.x)
    assert first.seed != later.seed


def test_a_regressions_classes_are_quantiles_of_its_target():
    targets = torch.tensor([9.0, -1.0, 1e6, 0.0, 2.0, 3.0])
    assert get_class_indices(targets, 3).tolist() == [2, 0, 2, 0, 1, 1]
