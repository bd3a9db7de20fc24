"""The features of the latest probes, in guard's memory."""

from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from coordinator.policies.guard.features import UpdateFeatures
from coordinator.policies.guard.probes import Probe

POOL_SIZE = 256
_HALF_PRECISION_FIELDS = "directions", "output_directions"


@dataclass(frozen=True)
class ProbePool:
    """A row for each probe, oldest first. The other fields are those of `UpdateFeatures`."""

    kinds: Tensor
    folds: Tensor
    norms: Tensor
    directions: Tensor
    output_directions: Tensor
    log_lengths: Tensor
    confusion: Tensor
    reversal: Tensor

    @classmethod
    def extend(
        cls, memory: dict[str, Tensor], probes: list[Probe], features: UpdateFeatures
    ) -> Self:
        """Add `probes` with their `features` to the pool in `memory`, and return the pool."""
        device = features.norms.device
        latest = vars(features) | {
            "kinds": torch.tensor([probe.kind for probe in probes], device=device),
            "folds": torch.tensor([probe.fold for probe in probes], device=device),
        }
        columns = {}
        for name in (field.name for field in fields(cls)):
            is_half, key = name in _HALF_PRECISION_FIELDS, f"pool.{name}"
            rows = latest[name].half() if is_half else latest[name]
            memory[key] = torch.cat([memory.get(key, rows[:0]), rows])[-POOL_SIZE:]
            columns[name] = memory[key].float() if is_half else memory[key]
        return cls(**columns)
