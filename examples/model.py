"""A model of your own: two hidden layers with LayerNorm, for images or tables.

fedchain simulate --dataset digits --model examples/model.py:deep_mlp
"""

import math

from torch import nn

from fl_core.data.samples import Form


def deep_mlp(form: Form) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(form.shape), 128),
        nn.LayerNorm(128),
        nn.GELU(),
        nn.Linear(128, 64),
        nn.GELU(),
        nn.Linear(64, form.outputs),
    )
