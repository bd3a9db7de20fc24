"""The rules that turn a client's sequence of signals into verdicts."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.policies.guard.verdicts import AVERAGED_TESTS, ClientStatistics, decide_verdict
from fl_ledger.contract.reasons import Reason
from fl_ledger.contract.records import Verdict

SIGNALS = *AVERAGED_TESTS, "ascent", "total_ascent", "inversion"
HONEST = dict.fromkeys(SIGNALS, -1.0) | {"size": 0.05, "honest_size": 0.05, "repetition": 0.5}
ASCENT = {"ascent": 2.0, "total_ascent": 2.0}

signal_values = st.floats(-3, 3) | st.floats()
signal_changes = st.fixed_dictionaries(dict.fromkeys(SIGNALS, signal_values))
histories = st.lists(signal_changes, max_size=8)


def judge_sequence(changes, statistics=None):
    """Judge `HONEST` with each of `changes`. By default, the model changes in every round."""
    statistics = statistics or ClientStatistics()
    return [
        decide_verdict(HONEST | {"step_count": index} | change, statistics)
        for index, change in enumerate(changes)
    ]


def list_verdicts(changes):
    return [judgement.verdict for judgement in judge_sequence(changes)]


@given(histories)
def test_no_verdict_is_malicious_and_only_an_accepted_update_has_weight(changes):
    for judgement in judge_sequence(changes):
        assert judgement.verdict != Verdict.MALICIOUS
        assert (judgement.weight > 0) == (judgement.verdict == Verdict.ACCEPTED)


@given(signal_changes, st.integers(0, 100))
def test_the_first_update_earns_no_strike(change, step_count):
    assert list_verdicts([change | {"step_count": step_count}]) != [Verdict.SUSPECT]


@given(histories, histories)
def test_an_unchanged_model_earns_no_strike(earlier, later):
    repeats = [change | {"step_count": len(earlier)} for change in later]
    assert Verdict.SUSPECT not in list_verdicts([*earlier, *repeats])[len(earlier) + 1 :]


@given(histories, st.sampled_from([math.nan, math.inf, 0]))
def test_a_non_finite_or_zero_update_is_rejected_without_changing_the_statistics(changes, size):
    statistics = ClientStatistics()
    judge_sequence(changes, statistics)
    before = statistics.to_values()
    (judgement,) = judge_sequence([{"size": size}], statistics)
    expected_reason = Reason.NOT_FINITE if size else Reason.NO_DATA
    assert (judgement.verdict, judgement.reason) == (Verdict.REJECTED, expected_reason)
    assert statistics.to_values() == before


@given(histories)
def test_statistics_stay_finite_and_survive_serialisation(changes):
    statistics = ClientStatistics()
    judge_sequence(changes, statistics)
    assert all(map(math.isfinite, statistics.to_values()))
    assert ClientStatistics.from_values(statistics.to_values()) == statistics


def test_inactive_tests_reject_nothing():
    assert set(list_verdicts([dict.fromkeys(SIGNALS, math.nan)] * 12)) == {Verdict.ACCEPTED}


@pytest.mark.parametrize("name", AVERAGED_TESTS)
def test_persistent_failure_earns_strikes_with_the_reason_of_its_test(name):
    judgements = judge_sequence([{name: 5.0}] * 6)
    assert [judgements[0].verdict, judgements[-1].verdict] == [Verdict.REJECTED, Verdict.SUSPECT]
    assert {judgement.reason for judgement in judgements} == {AVERAGED_TESTS[name]}


@pytest.mark.parametrize("name", AVERAGED_TESTS)
def test_one_outlier_is_unpaid_but_earns_no_strike(name):
    verdicts = list_verdicts([*[{}] * 3, {name: 1e9}, *[{}] * 3])
    assert verdicts == [*[Verdict.ACCEPTED] * 3, Verdict.REJECTED, *[Verdict.ACCEPTED] * 3]


@pytest.mark.parametrize("name", AVERAGED_TESTS)
def test_a_signal_between_its_limits_is_unpaid_but_earns_no_strike(name):
    assert set(list_verdicts([{name: 0.9}] * 30)) == {Verdict.REJECTED}


@pytest.mark.parametrize("name", ["noise", "twin", "stale"])
def test_real_training_does_not_offset_noise_or_a_copy_in_the_next_round(name):
    assert Verdict.ACCEPTED not in list_verdicts([{}, {name: 0.1}] * 6)[1::2]


def test_persistent_ascent_earns_a_strike():
    last = judge_sequence([ASCENT] * 12)[-1]
    assert (last.verdict, last.reason) == (Verdict.SUSPECT, Reason.REVERSED)


def test_ascent_earns_no_strike_if_the_update_repeats_the_previous_one():
    assert Verdict.SUSPECT not in list_verdicts([ASCENT | {"repetition": 0.9999}] * 12)


def test_an_update_near_the_rounding_error_earns_no_strike():
    converged = {"size": 1e-8, "honest_size": 1e-8}
    assert set(list_verdicts([converged] * 6)) == {Verdict.ACCEPTED}
    assert set(list_verdicts([converged | {"noise": 5.0}] * 6)) == {Verdict.REJECTED}


def test_a_change_of_data_since_the_first_update_does_not_count_as_ascent():
    assert set(list_verdicts([{"total_ascent": 5.0}] * 30)) == {Verdict.ACCEPTED}


def test_a_comparison_with_old_updates_alone_earns_no_strike():
    changes = [{"total_ascent": 5.0, "inversion": 5.0}] * 30
    assert set(list_verdicts(changes)) == {Verdict.REJECTED}
