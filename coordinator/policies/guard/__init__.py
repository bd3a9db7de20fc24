"""Guard, the default policy: pays for updates whose statistics match honest training on real data.

`round_analysis` calibrates the tests on probes and computes the signals, and `verdicts` judges
them. `mixing`, `cleaning` and `masking` build the step. docs/reference/guard.md defines the tests.
"""

from types import MappingProxyType
from typing import override

import torch
from torch import Tensor

from coordinator.policies.base import Evidence, Judgement, Policy, Round
from coordinator.policies.guard import verdicts
from coordinator.policies.guard.cleaning import remove_triggers
from coordinator.policies.guard.masking import mask_step
from coordinator.policies.guard.mixing import compute_clip_factors, optimise_mixing_weights
from coordinator.policies.guard.round_analysis import RoundAnalysis


class Guard(Policy):
    """Subclasses override the last three methods to disable a stage of aggregation."""

    version = 3
    earlier_releases = MappingProxyType({1: "fedchain 0.1.0", 2: "fedchain 0.2.0"})
    warms_up = True

    @override
    def migrate_memory(self, memory: dict[str, Tensor], from_version: int) -> dict[str, Tensor]:
        if from_version == 1:
            return memory
        # Sketches carry over. Version 2's statistics have other scales, and its probe had id 0.
        dropped = "probes.", "first.", "standing.", "updates.0", "rounds.0"
        return {key: value for key, value in memory.items() if not key.startswith(dropped)}

    @override
    def prepare(self, round_: Round) -> None:
        self._analysis = RoundAnalysis(round_, self.memory)

    @override
    def measure_alone(self, round_: Round) -> dict[str, Tensor]:
        return self._analysis.measure_updates(round_.updates)

    @override
    def measure(self, round_: Round) -> dict[str, Tensor]:
        measurements = super().measure(round_)  # It may run `prepare`, which sets `_analysis`.
        return self._analysis.compute_signals(round_, measurements)

    @override
    def judge(self, evidence: list[Evidence]) -> list[Judgement]:
        judgements = []
        for row in evidence:
            key = f"standing.{row['client']}"
            statistics = verdicts.ClientStatistics()
            if key in self.memory:
                statistics = statistics.from_values(self.memory[key].tolist())
            judgements.append(verdicts.decide_verdict(row, statistics))
            self.memory[key] = torch.tensor(statistics.to_values(), dtype=torch.float64)
        return judgements

    @override
    def aggregate(self, round_: Round, judgements: list[Judgement]) -> Tensor:
        weights = round_.weights.new_zeros(len(judgements))
        if accepted := [row for row, judgement in enumerate(judgements) if judgement.weight]:
            weights[accepted] = self.compute_weights(round_, accepted)
        step = self.sanitise_step(round_, round_.updates.weighted_sum(weights.tolist()))
        # Buffers must be a convex combination, since extrapolation can make a variance negative.
        step[round_.engine.layout.parameter_size :] /= weights.sum().clamp(min=1)
        update_norms = weights[accepted] * self._analysis.rows["norms"][accepted]
        step = self.apply_mask(round_, step, update_norms)
        self._analysis.record_step(step)
        return step

    def compute_weights(self, round_: Round, accepted: list[int]) -> Tensor:
        """Return the aggregation weight of each `accepted` row of `round_`, after norm clipping."""
        analysis, y = self._analysis, round_.validation.y
        scales = compute_clip_factors(analysis.rows["full_norms"][accepted], analysis.honest_norm)
        return scales * optimise_mixing_weights(
            analysis.base_logits,
            analysis.compute_scaled_logit_changes(accepted, scales),
            lambda outputs: round_.engine.sample_losses(outputs, y),
        )

    def sanitise_step(self, round_: Round, step: Tensor) -> Tensor:
        """Return `step` without its response to backdoor triggers."""
        return remove_triggers(round_, step)

    def apply_mask(self, round_: Round, step: Tensor, update_norms: Tensor) -> Tensor:
        """Return the `step` of `round_`, masked if one of `update_norms` dominates it."""
        return mask_step(round_, step, update_norms)
