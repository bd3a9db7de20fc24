"""Guard with one component disabled."""

import math
from typing import override

from torch import Tensor

from coordinator.policies.base import Evidence, Judgement, Round
from coordinator.policies.guard import Guard
from fl_common.settings import Settings


class Ablation(Settings):
    without: str | None = None
    """A stage of aggregation, or the names of tests, joined by `+`."""


class Ablated(Guard):
    settings_class = Ablation

    @override
    def judge(self, evidence: list[Evidence]) -> list[Judgement]:
        inactive = dict.fromkeys((self.settings.without or "").split("+"), math.nan)
        return super().judge([row | inactive for row in evidence])

    @override
    def compute_weights(self, round_: Round, used: list[int]) -> Tensor:
        if self.settings.without == "mixing":
            return round_.weights.new_full([len(used)], 1 / len(used))
        return super().compute_weights(round_, used)

    @override
    def sanitise_step(self, round_: Round, step: Tensor) -> Tensor:
        return step if self.settings.without == "cleaning" else super().sanitise_step(round_, step)

    @override
    def apply_mask(self, round_: Round, step: Tensor, update_norms: Tensor) -> Tensor:
        if self.settings.without == "masking":
            return step
        return super().apply_mask(round_, step, update_norms)
