"""Guard's memory is bounded, and that of version 2 migrates."""

import torch

from coordinator.policies.guard import sketch_history
from coordinator.policies.guard.sketch_history import SketchHistory
from coordinator.policies.registry import load_policy
from tests.support.guard import GuardRunner, create_mlp


def count_values(memory):
    return sum(tensor.numel() for tensor in memory.values())


def test_the_history_stops_growing_and_keeps_each_clients_first_update():
    memory, sizes = {}, []
    for number in range(1, sketch_history.MAX_UPDATE_COUNT + 30):
        history = SketchHistory(memory, number, torch.full([64], float(number)))
        if number > 1:
            assert history.get_model_displacement(1, since=0).equal(torch.full([64], number - 1.0))
            assert history.get_updates(1)[[0, -1], 0].tolist() == [1, number - 1]
        sketches = torch.full([2, 64], float(number))
        history.add_round([1, 2 + number % 3], sketches, torch.ones(64))
        sizes.append(count_values(memory))
    assert len(set(sizes[-20:])) == 1


def test_a_round_without_a_step_adds_no_history():
    memory = {}
    SketchHistory(memory, 1, torch.ones(64)).add_round([1], torch.ones(1, 64), torch.zeros(64))
    assert memory == {}


def test_the_whole_memory_stops_growing(monkeypatch):
    monkeypatch.setattr(sketch_history, "MAX_UPDATE_COUNT", 32)
    runner, sizes = GuardRunner(lambda: create_mlp(width=4)), []
    for _ in range(36):
        runner.run_round(runner.train_honest_updates(3))
        sizes.append(count_values(runner.policy.memory))
    assert len(set(sizes[-6:])) == 1


def test_migration_from_version_2_keeps_only_the_sketches_of_clients_and_steps():
    kept = "steps", "weights.1", "updates.1", "rounds.1", "updates.10", "rounds.10"
    dropped = "probes.data", "first.response", "standing.1", "updates.0", "rounds.0"
    memory = {key: torch.tensor([index]) for index, key in enumerate((*kept, *dropped))}
    migrated = load_policy("guard", {}).migrate_memory(dict(memory), 2)
    assert migrated == {key: memory[key] for key in kept}
