"""The comparison of a policy's memory between two points of a replay."""

import torch

from coordinator.replay.tolerance import find_changed_keys


class FakeGpuTensor:
    """Like a CUDA tensor, it can be compared with a CPU tensor only after `cpu()`."""

    def __init__(self, value):
        self._value = value

    def cpu(self):
        return torch.tensor(self._value)


def test_memory_restored_to_a_gpu_is_compared_with_values_written_on_the_cpu():
    before = {"changed": FakeGpuTensor(128), "same": FakeGpuTensor(1)}
    after = {"changed": torch.tensor(144), "same": torch.tensor(1), "new": torch.tensor(0)}
    assert find_changed_keys(before, after) == {"changed", "new"}
