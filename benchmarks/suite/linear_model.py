"""A task file with a linear model."""

from torch import nn

from fl_core.data.samples import Form


def model(form: Form) -> nn.Module:
    return nn.Linear(form.shape[0], form.outputs)
