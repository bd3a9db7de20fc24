"""Estimates how many validation rows a policy needs to detect label flips.

A flipper's update moves each output away from the true label. The t statistic of that covariance
on the validation rows grows with the square root of their count.
"""

import math

import numpy as np
import torch

from fedchain.calibration.client_data import TYPICAL, RowSampler
from fedchain.calibration.federation import CalibrationInputs
from fedchain.calibration.result import LABEL_FLIP
from fl_core.behaviours import load_behaviour
from fl_core.data.datasets.registry import get_task_dataset
from fl_node.trainer import Trainer

# Honest clients with skewed labels reach a t of about 5.
SUFFICIENT_T = 6.0
# Below this, the estimate would be mostly noise.
_MIN_MEASURABLE_T = 2.0
_FLIPPER_COUNT = 7


def _measure_flip_statistic(inputs: CalibrationInputs, client_rows: int, seed: int) -> float:
    job_spec, engine = inputs.job_spec, inputs.engine
    dataset = get_task_dataset(job_spec.task)
    data = RowSampler(dataset, inputs.test, client_rows, np.random.default_rng(seed))
    samples = dataset.to_samples(inputs.test[data.draw_client(TYPICAL).rows])
    trainer = Trainer(seed, job_spec.task, engine, lambda: samples, load_behaviour(LABEL_FLIP))
    weights = engine.layout.decode_model(job_spec.first_model).to(engine.device)
    update = trainer.compute_update(1, weights, []).to(engine.device)

    validation, classes = dataset.to_samples(job_spec.validation), dataset.form.classes
    before, after = engine.logits(torch.stack([weights, weights + update]), validation.x).cpu()
    y = torch.eye(classes)[validation.y] if classes else validation.y[:, None]
    # Centring removes a change of the class priors, which honest clients cause too.
    change = after - before
    products = ((change - change.mean(0)) * (y - y.mean(0))).sum(1)
    return float((-products.mean() / products.std()).nan_to_num()) * math.sqrt(len(y))


def estimate_validation_samples(inputs: CalibrationInputs, client_rows: int) -> int | None:
    """Return the validation size at which a flipper of `client_rows` rows has `SUFFICIENT_T`.

    Return None if the data of `inputs` show no effect of the flips to extrapolate from.
    """
    statistics = [_measure_flip_statistic(inputs, client_rows, s) for s in range(_FLIPPER_COUNT)]
    if (t := float(np.median(statistics))) < _MIN_MEASURABLE_T:
        return None
    row_count = len(inputs.job_spec.validation) * (SUFFICIENT_T / t) ** 2
    return math.ceil(float(f"{row_count:.2g}"))
