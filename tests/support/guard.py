"""Runs guard's hooks directly on synthetic data, without a coordinator or a contract."""

from dataclasses import replace

import torch
from torch import nn

from coordinator.job_spec import train_first_model
from coordinator.policies.base import Round
from coordinator.policies.registry import load_policy
from coordinator.verification.updates import Updates
from fl_core.data.samples import Samples
from fl_core.engine import Engine, TrainingJob
from fl_core.training_config import TrainingConfig

CPU = torch.device("cpu")
FEATURE_COUNT, CLASS_COUNT = 40, 4


def sample_clusters(row_count, seed, feature_count=FEATURE_COUNT, class_count=CLASS_COUNT):
    """Return balanced Gaussian classes. Their means depend only on the two dimensions."""
    means = torch.randn(class_count, feature_count, generator=torch.Generator().manual_seed(0))
    noise = torch.randn(row_count, feature_count, generator=torch.Generator().manual_seed(seed + 1))
    y = torch.arange(row_count) % class_count
    return Samples(3 * means[y] / feature_count**0.5 + noise, y)


def create_mlp(feature_count=FEATURE_COUNT, output_count=CLASS_COUNT, width=48):
    return nn.Sequential(nn.Linear(feature_count, width), nn.ReLU(), nn.Linear(width, output_count))


class GuardRunner:
    """Holds guard and the global model between rounds. The update at index 0 is client 1's."""

    def __init__(self, create_module=create_mlp, sample=sample_clusters, validation=None):
        """`sample(row_count, seed)` returns the task's data, and `validation` overrides it."""
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.engine = Engine(create_module(), CPU)
        self.sample, self.config = sample, TrainingConfig(lr=0.1)
        self.validation = sample(200, 1000) if validation is None else validation
        self.warmup = sample(len(self.validation), 1001)
        self.weights, self.number = self.engine.initial_weights, 1
        self.policy = load_policy("guard", {})

    def warm_up(self):
        self.weights = train_first_model(self.engine, self.config, self.warmup, self.validation)
        return self

    def train_update(self, samples):
        job = TrainingJob(samples, self.number)
        return self.engine.train(self.weights, job, self.config, self.number)

    def train_honest_updates(self, client_count):
        return [self.train_update(self.sample(128, seed)) for seed in range(client_count)]

    def build_round(self, updates=()):
        return Round(
            number=self.number,
            weights=self.weights,
            clients=list(range(1, len(updates) + 1)),
            updates=Updates(updates, len(self.weights), CPU),
            engine=self.engine,
            training_config=self.config,
            validation=self.validation,
            warmup=self.warmup,
            secret=7,
        )

    def prepare_round(self):
        self.policy.prepare(self.build_round())
        return self

    def measure_updates(self, updates):
        """Return the evidence for `updates` in the prepared round. The memory does not change."""
        round_ = self.build_round(updates)
        signals = self.policy.measure(
            replace(round_, measured_alone=self.policy.measure_alone(round_))
        )
        return [
            {"client": client} | {name: float(values[row]) for name, values in signals.items()}
            for row, client in enumerate(round_.clients)
        ]

    def run_round(self, updates):
        """Return the judgements of `updates`, and apply the round's step to `weights`."""
        judgements = self.policy.judge(self.prepare_round().measure_updates(updates))
        self.weights = self.weights + self.policy.aggregate(self.build_round(updates), judgements)
        self.number += 1
        return judgements
