"""Sizes a calibration by a deterministic cost estimate, so that the result is repeatable."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from coordinator.job_spec import JobSpec
from fedchain.calibration.result import LABEL_FLIP
from fl_core.data.datasets.registry import get_task_dataset
from fl_core.engine_factory import build_engine
from fl_core.models.builder import cast_input, get_input_dtype
from fl_core.task import MIN_SAMPLES

# Costs are in multiply-adds.
COST_BUDGET = 6e11
LARGE_CLIENT_FACTOR = 3

# The interpreter's overhead, per optimiser step, update and round.
_STEP_COST, _UPDATE_COST, _ROUND_COST = 3e7, 1.5e8, 1e9
# A policy's passes over each weight per update.
_PASSES_PER_WEIGHT = 300
# The clients that guard simulates itself, in a federation's first round and in each round.
_FIRST_PROBES, _PROBES_PER_ROUND, _ROWS_PER_PROBE = 109, 19, 250
_PROBE_ROW_COUNT = 2


@dataclass(frozen=True)
class CalibrationPlan:
    """The size of a calibration's federations."""

    groups_per_federation: int | None
    """None puts all groups in one federation, which saves a policy's cost per round."""
    group_size: int
    """The number of attackers in a group, which all use one attack."""
    honest_per_attacker: int
    max_rounds: int
    max_client_rows: int

    def assign_groups(self, attacks: Iterable[str]) -> list[Sequence[str]]:
        """Return the attack of each group, by federation.

        Of several, label flippers get their own, as their number changes how the model learns.
        """
        others = (name for name in attacks if name != LABEL_FLIP)
        if self.groups_per_federation is None:
            return [[LABEL_FLIP, LABEL_FLIP, *others]]
        return [[LABEL_FLIP] * 2, *itertools.batched(others, self.groups_per_federation)]


# In order of preference. The last ones keep their rows, as tiny flippers would cause refusals.
_PLANS = [
    *(CalibrationPlan(3, 3, 2, 20, rows) for rows in (400, 200, 100)),
    CalibrationPlan(3, 3, 2, 12, 100),
    CalibrationPlan(8, 2, 2, 12, 100),
    CalibrationPlan(None, 2, 2, 12, 200),
    CalibrationPlan(None, 2, 1, 8, 200),
    CalibrationPlan(None, 1, 1, 6, 200),
]


def count_federations(client_count: int, max_size: float) -> int:
    """Return how many federations of at most `max_size`, which may be inf, hold `client_count`."""
    return max(math.ceil(client_count / max_size), 1)


def count_forward_operations(job_spec: JobSpec) -> int:
    """Return about how many multiply-adds the model of `job_spec` needs for one sample."""
    task = job_spec.task
    engine = build_engine(task, torch.device("cpu"), allow_file=task.code is not None)
    module, counts = engine.release(engine.initial_weights), []

    def count_layer(layer: nn.Module, _inputs: object, output: object) -> None:
        weight_count = sum(p.numel() for p in layer.parameters(recurse=False) if p.dim() > 1)
        while isinstance(output, tuple):
            output = output[0]
        if isinstance(output, Tensor) and output.dim() > 1:
            feature_axis = 1 if hasattr(layer, "out_channels") else -1
            counts.append(weight_count * output.numel() // max(output.shape[feature_axis], 1))

    # An embedding multiplies nothing, and a TorchScript module accepts no hook.
    skipped_types = nn.Embedding, nn.EmbeddingBag, torch.jit.ScriptModule
    layers = [layer for layer in module.modules() if not isinstance(layer, skipped_types)]
    handles = [layer.register_forward_hook(count_layer) for layer in layers]
    x = get_task_dataset(task).encode(job_spec.validation.x[:_PROBE_ROW_COUNT])
    try:
        with torch.no_grad():
            module(cast_input(x, get_input_dtype(module)))
    finally:
        for handle in handles:  # A task file may share a layer between its models.
            handle.remove()
    return sum(counts) // len(x)


@dataclass(frozen=True)
class CostModel:
    """The cost of calibrating `job_spec` for `attacks` and `round_count` rounds."""

    job_spec: JobSpec
    weight_count: int
    forward_cost: int
    attacks: Sequence[str]
    round_count: int
    max_client_rows: int
    """The most rows that the test data can give a typical client."""
    max_federation_size: float
    """The most clients that the test data can give one federation."""

    def estimate_cost(self, plan: CalibrationPlan) -> float:
        """Return the cost of simulating each attack once under `plan`, if nobody is banned."""
        job_spec, training = self.job_spec, self.job_spec.task.training
        rows = max(min(plan.max_client_rows, self.max_client_rows), MIN_SAMPLES)
        update_cost = (
            _UPDATE_COST
            + _PASSES_PER_WEIGHT * self.weight_count
            + self.forward_cost * (3 * rows * training.epochs + len(job_spec.validation))
        )
        probe_cost = (
            _PASSES_PER_WEIGHT * self.weight_count
            + self.forward_cost * _ROWS_PER_PROBE * (3 * training.epochs + 1)
        )
        step_count = training.epochs * math.ceil(LARGE_CLIENT_FACTOR * rows / training.batch_size)
        round_cost = _ROUND_COST + _STEP_COST * step_count + _PROBES_PER_ROUND * probe_cost
        clients_per_group = plan.group_size * (1 + plan.honest_per_attacker)
        sizes = [len(groups) * clients_per_group for groups in plan.assign_groups(self.attacks)]
        federation_count = sum(count_federations(n, self.max_federation_size) for n in sizes)
        round_count = min(plan.max_rounds, self.round_count)
        federation_cost = _FIRST_PROBES * probe_cost + round_count * round_cost
        return federation_count * federation_cost + round_count * sum(sizes) * update_cost

    def select_plan(self) -> CalibrationPlan:
        """Return the largest plan within `COST_BUDGET`, or else the smallest plan."""
        return next((p for p in _PLANS if self.estimate_cost(p) <= COST_BUDGET), _PLANS[-1])
