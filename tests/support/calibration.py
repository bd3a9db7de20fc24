"""A fixed calibration result, for tests that deploy but do not test calibration."""

import torch

import fedchain
from fedchain.calibration.result import ENFORCED_ATTACKS, AttackResult, Calibration, ClientCounts


def create_calibration(_inputs=None, pay_share=0.0, **changes):
    """Return a calibration in which each attack has `pay_share`, with `changes` to its fields."""
    attack = AttackResult(
        clients=3, banned=3, updates=9, paid_updates=0, pay_share=pay_share, options={}
    )
    return Calibration(
        policy="guard",
        honest_paid_rate=0.99,
        honest_ban_rate=0,
        honest=ClientCounts(clients=50, banned=0, updates=1000, paid_updates=990),
        honest_by_kind={},
        attacks=dict.fromkeys(ENFORCED_ATTACKS, attack),
        federations=1,
        rounds=20,
        client_samples=100,
        validation_samples=200,
    ).model_copy(update=changes)


def cache_stub_calibration(directory):
    """Cache the stub's result in `directory`, which a child process's `deploy --seed 0` reuses.

    The child must have `OMP_NUM_THREADS=1`, as the cache's key includes the first model.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        fedchain.Sponsor(directory).calibrate(seed=0)
    finally:
        torch.set_num_threads(thread_count)
