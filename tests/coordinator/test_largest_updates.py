"""The largest updates that the coordinator accepts, under every policy."""

import pytest
import torch

from coordinator.job_spec import create_job_spec
from coordinator.policies.registry import POLICIES, load_policy
from coordinator.rules import Rules
from coordinator.verification.updates import ClientUpdate
from coordinator.verification.verifier import Verifier
from fl_core.engine import TrainingJob
from fl_core.engine_factory import build_engine
from fl_core.updates.validation import MAX_CHANGE
from fl_core.updates.weights import is_admissible
from fl_ledger.contract.records import Verdict
from tests.support.network import CPU, TASK, load_digits

HONEST_COUNT = 5
# Guard's probes read no update, and their statistics are NaN where a test is inactive.
PROBE_KEY_PREFIXES = "pool.", "null."


@pytest.fixture(scope="module")
def setup():
    engine, splits = build_engine(TASK, CPU), load_digits()
    job_spec = create_job_spec(TASK, Rules(), load_policy("guard", {}), splits, engine, 0, b"")
    return (
        engine,
        job_spec,
        [splits.dataset.to_samples(splits.train[rows]) for rows in splits.partition_clients(8)],
    )


@pytest.mark.parametrize("name", POLICIES)
def test_updates_at_the_limit_overflow_no_step_and_no_memory(setup, name):
    engine, job_spec, shards = setup
    policy, weights = load_policy(name, {}), engine.layout.decode_model(job_spec.first_model)
    verifier, report = Verifier(job_spec, policy, engine), dict.fromkeys(policy.asks, 1e12)
    for number in (1, 2):
        jobs = [TrainingJob(shard, number) for shard in shards[:HONEST_COUNT]]
        # Trained from the first model, since a policy without defences diverges.
        first_weights = engine.layout.decode_model(job_spec.first_model)
        rows = list(engine.train_many(first_weights, jobs, TASK.training, number))
        rows += [MAX_CHANGE * rows[0].sign(), torch.full_like(weights, -MAX_CHANGE)]
        assert all(map(is_admissible, rows))
        uploads = [ClientUpdate(client, b"", row, report) for client, row in enumerate(rows, 1)]
        round_ = verifier.build_round(number, weights, uploads)
        judgements = verifier.judge(verifier.measure(round_, uploads))
        step = policy.aggregate(round_, judgements)
        assert step.isfinite().all()
        for key, tensor in policy.memory.items():
            assert not tensor.isinf().any(), key
            assert key.startswith(PROBE_KEY_PREFIXES) or not tensor.isnan().any(), key
        if name == "guard":
            assert {judgement.verdict for judgement in judgements[1:HONEST_COUNT]} == {
                Verdict.ACCEPTED
            }
            assert step.norm() < weights.norm()
        weights = weights + step
