import copy
import math
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from coordinator.policies.base import Policy, accept, reject
from coordinator.policies.registry import POLICIES
from coordinator.replay import tolerance
from coordinator.storage.archive import Archive
from coordinator.storage.schema import DATABASE_NAME
from coordinator.storage.store import Store
from coordinator.verification.verifier import Verifier
from fedchain.errors import CommandError
from fedchain.workspace.directory import Workspace
from fl_common.sqlite import append_checksum
from fl_core.updates.weights import WeightLayout
from fl_ledger.contract.reasons import Reason
from tests.support import network, rigged
from tests.support.errors import raises_code
from tests.support.network import TASK
from tests.support.rigged import NOISY_CLIENT, ROUND_COUNT, TAMPERED_ROUND, RiggedFederation

UPDATES = ROUND_COUNT * NOISY_CLIENT


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        return RiggedFederation(tmp_path_factory.mktemp("honest")).run_rounds(patch)


@pytest.fixture
def honest(original, tmp_path):
    """An honest run, with a copy of its archive that the test may corrupt."""
    run = copy.copy(original)
    run.path = shutil.copytree(original.path, tmp_path / "archive")
    return run


def execute_sql(run, sql, *values):
    with closing(sqlite3.connect(run.path / DATABASE_NAME)) as database, database:
        return database.execute(sql, values).fetchall()


def test_an_honest_run_replays_clean_on_another_thread_count(honest):
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 2)
    try:
        result = honest.audit()
    finally:
        torch.set_num_threads(threads)
    assert (result.problems, result.not_checked) == ([], [])
    each = dict.fromkeys(("receipts", "signatures", "verdicts", "measurements"), UPDATES)
    assert result.to_json()["checked"] == each | {"models": ROUND_COUNT}
    assert [client.verdicts["accepted"] for client in result.clients] == [ROUND_COUNT] * 3 + [0]


@pytest.mark.parametrize("policy", sorted(POLICIES.keys() - {"guard"}))
def test_every_policy_replays_clean(tmp_path, monkeypatch, policy):
    result = RiggedFederation(tmp_path, policy).run_rounds(monkeypatch, rounds=2).audit(receipts=[])
    assert (result.problems, result.not_checked) == ([], [])
    assert result.findings.checked["models"] == 2


def reject_honest_update(run):
    run.alter_row("judge", 1, lambda _judgement: reject(Reason.NO_DATA))


def forge_evidence(run):
    run.alter_row("measure", 1, lambda row: row | {"noise": 0.9})


def forge_memory(run):
    def change_statistics(weights, *_args):
        run.policy.memory["standing.1"][2] += 0.001
        return weights

    run.alter_verifier("aggregate", change_statistics)


def pay_colluder(run):
    run.alter_row("judge", NOISY_CLIENT, lambda _judgement: accept())


def pay_colluder_with_copied_evidence(run):
    def copy_evidence(rows, *_args):
        return [*rows[:-1], rows[0] | {"client": NOISY_CLIENT}]

    run.alter_verifier("measure", copy_evidence)


def aggregate_unpaid_update(run):
    def add_noise(weights, round_, _judgements):
        return weights + round_.updates.weighted_sum([0, 0, 0, 1 / NOISY_CLIENT])

    run.alter_verifier("aggregate", add_noise)


def reject_but_aggregate(run):
    run.alter_row("judge", 2, lambda _judgement: replace(reject(Reason.STALE), weight=1))


def drop_upload(run):
    run.alter(run, "collect", lambda uploads, _open_round: uploads[1:])


def drop_upload_and_record(run):
    run.patch.setattr(run, "unrecorded", {3})


def forge_upload(run):
    run.patch.setitem(run.signers, 2, run.net.coordinator)


def admit_nan_update(run):
    def insert_nan(update, client, _open_round):
        return update * math.nan if client == NOISY_CLIENT else update

    run.alter(run, "compute_update", insert_nan)


def settle_after_client_left(run):
    def delay_settlement(uploads, _open_round):
        run.federation.leave(run.net.clients[0])
        run.net.node.advance_time(2 * run.federation.terms.epoch_length)
        run.selected = {client: 0 for client in run.selected if client != 1}
        return uploads

    run.alter(run, "collect", delay_settlement)


def swap_validation_set(run):
    run.alter_verifier("build_round", lambda round_, *_: replace(round_, validation=round_.warmup))


def swap_model(run):
    run.alter_verifier("aggregate", lambda weights, *_args: weights.flip(0))


def change_model_in_empty_round(run):
    run.patch.setattr(run, "selected", {})
    run.coordinator.weights = 2 * run.coordinator.weights


@pytest.mark.parametrize(
    ("tamper", "client", "problem"),
    [
        (
            reject_honest_update,
            1,
            "the chain has rejected (no-data, score 0), but its evidence gives",
        ),
        (forge_evidence, 1, "its evidence has 'noise' at 0.9, but measuring again gives"),
        (forge_memory, None, "memory is not what the round leaves, in ['standing.1']"),
        (pay_colluder, NOISY_CLIENT, "the chain has accepted"),
        (pay_colluder_with_copied_evidence, NOISY_CLIENT, "but measuring again gives"),
        (aggregate_unpaid_update, NOISY_CLIENT, "its update went into the model, but was not paid"),
        (reject_but_aggregate, 2, "the chain has rejected"),
        (drop_upload, 1, "the coordinator took update 0x"),
        (drop_upload_and_record, 3, "the coordinator signed for update 0x"),
        (forge_upload, 2, "which the client did not sign"),
        (admit_nan_update, NOISY_CLIENT, "an update that it must refuse (not-finite)"),
        (settle_after_client_left, 1, "its update was accepted but not paid"),
        (swap_validation_set, 1, "but measuring again gives"),
        (swap_model, None, "from the one that its updates and verdicts give"),
        (change_model_in_empty_round, None, "the model changed without any update"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_tampering_is_detected_in_its_round(tmp_path, monkeypatch, tamper, client, problem):
    result = RiggedFederation(tmp_path).run_rounds(monkeypatch, tamper).audit()
    where = f"round {TAMPERED_ROUND}, client {client}: " if client else f"round {TAMPERED_ROUND}: "
    assert any(message.startswith(where) and problem in message for message in result.problems)
    assert all(message.startswith(f"round {TAMPERED_ROUND}") for message in result.problems)
    assert not result.ok
    assert result.mismatches == []
    assert any("went into the model" in message for message in result.problems) == (
        tamper is aggregate_unpaid_update
    )


def test_pay_below_the_clients_tier_is_caught_unless_the_tier_rose_during_the_round(
    tmp_path, monkeypatch
):
    def promote(run):
        run.federation.invite(run.net.sponsor, [run.net.clients[0].address], 1)

    def add_second_tier(create):
        def create_and_edit(workspace, *args):
            create(workspace, *args)
            text = workspace.config_path.read_text()
            workspace.config_path.write_text(text.replace('ether"]', 'ether", "0.002 ether"]'))

        return create_and_edit

    monkeypatch.setattr(Workspace, "create", add_second_tier(Workspace.create))
    result = RiggedFederation(tmp_path, "fedavg").run_rounds(monkeypatch, promote).audit()
    assert result.problems == [
        f"round {ROUND_COUNT}, client 1: it is paid at tier 0, but holds tier 1"
    ]


class StatefulPolicy(Policy):
    """Rejects the noisy client, and client 1 if its memory has a penalty."""

    asks = ("samples",)

    def measure(self, round_):
        self.memory["history"] = self.memory.get("history", torch.zeros(2)) + torch.tensor(
            [100.0, 0]
        )
        self.memory["rounds"] = torch.tensor([1000 + round_.number])
        return {"penalty": self.memory["history"][1].expand(len(round_.clients))}

    def judge(self, evidence):
        return [
            reject()
            if row["client"] == NOISY_CLIENT or (row["client"] == 1 and row["penalty"])
            else accept()
            for row in evidence
        ]


class UnstablePolicy(StatefulPolicy):
    """Any perturbation of the weights turns its signal to NaN."""

    def measure(self, round_):
        weights = round_.weights
        is_perturbed = not torch.equal(weights, self.memory.get("model", weights))
        return {"penalty": torch.full([len(round_.clients)], math.nan if is_perturbed else 0.0)}

    def aggregate(self, round_, judgements):
        step = super().aggregate(round_, judgements)
        self.memory["model"] = round_.weights + step
        return step


@pytest.fixture
def run_and_audit(tmp_path, monkeypatch):
    def run(tamper, policy=StatefulPolicy):
        monkeypatch.setitem(POLICIES, "fedavg", lambda: policy)
        return (
            RiggedFederation(tmp_path, "fedavg").run_rounds(monkeypatch, tamper).audit(receipts=[])
        )

    return run


def forge_memory_key(key, change):
    def tamper(run):
        def change_memory(weights, *_args):
            run.policy.memory[key] = change(run.policy.memory[key])
            return weights

        run.alter_verifier("aggregate", change_memory)

    return tamper


def test_forged_memory_within_the_tolerance_cannot_decide_a_verdict_unnoticed(run_and_audit):
    result = run_and_audit(
        forge_memory_key("history", lambda history: history + torch.tensor([0, 1.0]))
    )
    assert result.not_checked == [
        "round 3: the verdict on client 1, which small differences in the memory decide"
    ]


@pytest.mark.parametrize("change", [lambda rounds: rounds + 1, torch.Tensor.double])
def test_integers_in_the_memory_have_no_tolerance(run_and_audit, change):
    assert run_and_audit(forge_memory_key("rounds", change)).problems == [
        "round 2: the policy's memory is not what the round leaves, in ['rounds']"
    ]


@pytest.mark.parametrize("other", [{"samples": 2.01}, {"client": 2}, {"extra": 0}])
def test_evidence_holds_exactly_what_the_client_signed(run_and_audit, other):
    result = run_and_audit(lambda run: run.alter_row("measure", 3, lambda row: row | other))
    assert [problem.partition(" at ")[0] for problem in result.problems] == [
        f"round 2, client 3: its evidence has {next(iter(other))!r}"
    ]


def test_a_difference_that_only_extreme_sensitivity_explains_is_not_checked(run_and_audit):
    def tamper(run):
        run.alter_row("measure", 2, lambda row: row | {"penalty": 7})

    assert run_and_audit(tamper, UnstablePolicy).not_checked == [
        "round 2: some evidence or memory, which rounding alone moves too far"
    ]


@pytest.mark.parametrize("is_masked", [False, True])
def test_a_colluders_huge_update_hides_no_unpaid_one(run_and_audit, is_masked):
    def tamper(run):
        def add_huge_weight(update, client, _open_round):
            update[0] += 1e6 * (client == 3)  # Digits leave this pixel blank.
            return update

        run.alter(run, "compute_update", add_huge_weight)
        aggregate_unpaid_update(run)
        if is_masked:
            run.alter_verifier("aggregate", lambda weights, *_: weights + 0.01)

    result = run_and_audit(tamper)
    unpaid = ["round 2, client 4: its update went into the model, but was not paid"]
    unchecked = ["round 2: the model, as its tolerance is wide enough to hide an update"]
    assert (result.problems, result.not_checked) == (([], unchecked) if is_masked else (unpaid, []))


def test_pruning_during_the_audit_is_no_problem(honest, monkeypatch):
    measure = Verifier.measure

    def prune_and_measure(*args):
        with closing(Store(honest.path)) as store:
            store.prune_old_rounds(ROUND_COUNT - 1)
        return measure(*args)

    monkeypatch.setattr(Verifier, "measure", prune_and_measure)
    result = honest.audit(receipts=[])
    assert result.problems == []
    assert result.not_checked == ["round 1: what was deleted during the audit"]


def read_locked_database(run, archive):
    with closing(sqlite3.connect(run.path / DATABASE_NAME)) as other:
        other.execute("BEGIN EXCLUSIVE")
        archive.connection.execute("PRAGMA busy_timeout = 0")
        archive.read_last_round()


def raise_permission_error(_run, _archive):
    raise PermissionError(13, "Permission denied")


@pytest.mark.parametrize(
    "fail",
    [
        read_locked_database,
        raise_permission_error,
        lambda *_: torch.empty(1 << 60, dtype=torch.uint8),
        lambda *_: bytearray(1 << 60),
    ],
)
def test_an_error_on_the_auditors_machine_is_skipped_and_no_problem(honest, monkeypatch, fail):
    monkeypatch.setattr(
        Archive, "iter_update_chunks", lambda archive, _digest: fail(honest, archive)
    )
    result = honest.audit(receipts=[])
    assert result.problems == []
    assert result.not_checked[0].startswith("rounds 1 to 3: what this machine failed to replay")


def test_different_frozen_weights_on_the_auditors_machine_raise_an_error(honest, monkeypatch):
    monkeypatch.setattr("fl_core.updates.weights.fingerprint_tensors", lambda _tensors: "other")
    with raises_code("frozen-weights-mismatch"):
        honest.audit(receipts=[])


def test_another_federations_archive_raises_an_error(honest, tmp_path, monkeypatch):
    honest.path = (
        RiggedFederation(tmp_path / "other", "fedavg").run_rounds(monkeypatch, rounds=1).path
    )
    with raises_code("wrong-federation", "`replay=`"):
        honest.audit(receipts=[])


def test_an_archive_cannot_make_a_query_run_for_ever(honest):
    execute_sql(honest, "DROP TABLE settlements")
    infinite_query = (
        "WITH RECURSIVE n(round) AS (SELECT 1 UNION SELECT round + 1 FROM n) SELECT * FROM n"
    )
    execute_sql(honest, f"CREATE VIEW settlements AS {infinite_query}")
    with raises_code("file-damaged"):
        honest.audit(receipts=[])


def test_an_audit_never_rolls_back_the_archives_journal(honest, tmp_path):
    with closing(sqlite3.connect(honest.path / DATABASE_NAME)) as database:
        database.execute("PRAGMA cache_size = 1")
        database.execute("UPDATE charter SET validation = zeroblob(1000000)")
        honest.path = shutil.copytree(honest.path, tmp_path / "copy")
    with raises_code("unfinished-transaction"):
        honest.audit(receipts=[])
    assert (honest.path / f"{DATABASE_NAME}-journal").exists()


@pytest.mark.parametrize("change", ["validation = x'00'", "secret = '-1'", "task = 7"])
def test_a_forged_job_spec_is_a_problem(honest, change):
    execute_sql(honest, f"UPDATE charter SET {change}")
    assert honest.audit(receipts=[]).problems[0].startswith("from round 1: the archive does not")


def test_an_integer_as_the_first_models_hash_names_no_file(honest):
    execute_sql(honest, "UPDATE charter SET first_model = ?", 1 << 60)
    assert "lacks the first model" in honest.audit(receipts=[]).not_checked[0]


def test_an_archive_with_another_validation_set_is_caught(honest):
    execute_sql(honest, "UPDATE charter SET validation = warmup")
    result = honest.audit()
    assert result.problems == [
        "from round 1: the archive has another validation set, warm-up data or seed than the"
        " terms commit to"
    ]
    assert result.findings.checked["verdicts"] == 0


@pytest.mark.parametrize("directory", ["updates", "models", "memories"])
def test_a_changed_file_is_a_problem(honest, directory):
    for file in (honest.path / directory).iterdir():
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert "is missing or damaged" in honest.audit().problems[0]


@pytest.mark.parametrize(
    "sql",
    [
        "UPDATE settlements SET evidence = '[{}]' WHERE round = 2",
        "UPDATE settlements SET evidence = replace(evidence, '1', '\"1\"') WHERE round = 2",
        "UPDATE uploads SET signature = 7 WHERE round = 2",
        "UPDATE uploads SET report = '{\"data\": 9}' WHERE round = 2",
        "DELETE FROM uploads WHERE round = 2",
        "DELETE FROM settlements WHERE round = 2",
    ],
)
def test_forged_rows_are_a_problem_of_their_round(honest, sql):
    execute_sql(honest, sql)
    for table in ("settlements", "uploads"):  # An attacker would recompute the checksums.
        for rowid, *row, _ in execute_sql(honest, f"SELECT rowid, * FROM {table}"):
            checksum = append_checksum(*row)[-1]
            execute_sql(honest, f"UPDATE {table} SET checksum = ? WHERE rowid = ?", checksum, rowid)
    first, *_ = honest.audit().problems
    assert first.startswith("round 2")
    assert "damaged" not in first


def test_without_the_updates_verdicts_are_still_checked(honest):
    shutil.rmtree(honest.path / "updates")
    result = honest.audit()
    assert (result.problems, result.complete, result.ok) == ([], False, False)
    assert result.not_checked == ["rounds 1 to 3: measurements and models, as their files are gone"]
    assert (result.findings.checked["verdicts"], result.findings.checked["models"]) == (UPDATES, 0)


def test_rounds_past_retention_keep_only_their_signatures(honest):
    with closing(Store(honest.path)) as store:
        store.prune_old_rounds(1)
    result = honest.audit()
    assert (result.problems, result.complete, result.ok) == ([], False, False)
    assert result.not_checked == ["rounds 1 to 2: verdicts and models, as their files are gone"]
    checked = result.findings.checked
    assert (checked["signatures"], checked["measurements"]) == (UPDATES, NOISY_CLIENT)


def test_an_old_copy_of_the_archive_leaves_later_rounds_unchecked(honest):
    execute_sql(honest, "DELETE FROM settlements WHERE round = 3")
    result = honest.audit()
    assert (result.problems, result.complete, result.ok) == ([], False, False)
    assert result.not_checked == ["round 3: everything, as the archive ends earlier"]


def test_a_replay_runs_the_committed_policy_code_and_only_with_consent(tmp_path, monkeypatch):
    file = shutil.copy(Path(__file__).parents[3] / "examples" / "policy.py", tmp_path)
    run = RiggedFederation(tmp_path / "run", f"{file}:NormBound").run_rounds(monkeypatch)

    def refuse(path):
        raise CommandError(f"read {path}", code="untrusted-code")

    with raises_code("untrusted-code", ".py"):
        run.audit(trust_code=refuse)
    deployed_code, shown_paths = Path(file).read_text(), []
    Path(file).write_text(deployed_code.replace("<= 3", "<= 0"))
    result = run.audit(trust_code=shown_paths.append)
    assert (result.problems, result.not_checked) == ([], [])
    assert result.findings.checked["verdicts"] == UPDATES
    assert [path.read_text() for path in shown_paths] == [deployed_code]


def is_mismatch(stored, replayed, *, decisive=False, perturbed=None):
    def make_values(value):
        return tolerance.RoundValues([{"x": value}], torch.zeros(1), {})

    expected, other = (
        make_values(replayed),
        make_values(replayed if perturbed is None else perturbed),
    )
    tolerances = dict(
        tolerance.iter_tolerances(expected, torch.ones(1), set(), {0} if decisive else set())
    )
    mismatches, _ = tolerance.find_differences(
        make_values(stored), expected, tolerances, lambda _seed: other
    )
    return bool(mismatches)


@given(st.floats(width=32), st.booleans())
def test_a_signal_agrees_with_itself_and_not_with_a_clearly_other_one(value, decisive):
    assert not is_mismatch(value, value, decisive=decisive)
    other = abs(value) * 1.1 + 0.1 if math.isfinite(value) else 0
    assert is_mismatch(other, value, decisive=decisive)


def test_a_tiny_difference_counts_only_if_it_decides_the_verdict():
    assert (is_mismatch(0, 0.001), is_mismatch(0, 0.001, decisive=True)) == (False, True)


def test_a_difference_is_tolerated_only_within_the_signals_sensitivity():
    assert [is_mismatch(2, 1, perturbed=perturbed) for perturbed in (1, 1.05, 1.2)] == [
        True,
        True,
        False,
    ]


def test_training_that_amplifies_rounding_still_replays_clean(tmp_path, monkeypatch):
    # Before BatchNorm a bias has no gradient but rounding, which Adam turns into whole steps.
    task = TASK.with_changes(
        {"model": "mlp-bn", "training.optimizer": "adam", "training.lr": 0.003}
    )
    for module in (network, rigged):
        monkeypatch.setattr(module, "TASK", task)
    run = RiggedFederation(tmp_path).run_rounds(monkeypatch)
    original = WeightLayout.decode_model
    monkeypatch.setattr(
        WeightLayout,
        "decode_model",
        lambda *args: torch.nextafter(original(*args), torch.tensor(9.0)),
    )
    assert run.audit().problems == []
    monkeypatch.setattr(tolerance, "PERTURBATION_COUNT", 0)
    assert run.audit().problems != []


def test_a_device_that_rounds_differently_leaves_nothing_unchecked(honest, monkeypatch):
    original = Verifier.build_round

    def build_rounded_round(verifier, number, weights, uploads):
        return original(verifier, number, torch.nextafter(weights, torch.tensor(9.0)), uploads)

    monkeypatch.setattr(Verifier, "build_round", build_rounded_round)
    result = honest.audit(receipts=[])
    assert (result.problems, result.not_checked) == ([], [])
