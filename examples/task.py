"""A task file with a model, a loss and an optimiser of its own, for classes in tables or images.

fedchain simulate --dataset digits --task examples/task.py
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from fl_core.data.samples import Form


def model(form: Form) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(form.shape), 128),
        nn.BatchNorm1d(128),
        nn.GELU(),
        nn.Linear(128, form.outputs),
    )


def loss(outputs: Tensor, y: Tensor) -> Tensor:
    return functional.cross_entropy(outputs, y, label_smoothing=0.05, reduction="none")


def optimizer(model: nn.Module, lr: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=lr)
