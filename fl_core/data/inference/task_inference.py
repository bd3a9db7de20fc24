"""Infers a task from a sample of own data: its schema, model, training configuration and split."""

import math
from dataclasses import dataclass

import numpy as np

from fl_common.errors import TaskError
from fl_core.data.formats.registry import open_source
from fl_core.data.inference.disclosure import require_impersonal_classes, require_real_header
from fl_core.data.inference.overrides import SchemaOverrides
from fl_core.data.inference.schema_inference import infer_schema
from fl_core.data.preprocessing.conversion import extract_labels
from fl_core.data.samples import Array
from fl_core.data.schema import Schema
from fl_core.data.source import ReadHints
from fl_core.task import MIN_HELD_OUT_SAMPLES, OWN_DATASET, DataFiles, Task

_MAX_UNWEIGHTED_CLASS_RATIO = 4
# Verification's time grows with the validation set, so it takes what the rarest class needs.
_DEFAULT_SPLIT_SIZE, _MAX_SPLIT_SIZE = 200, 2000
_VALIDATION_SAMPLES_PER_CLASS = 50
_MAX_TEST_SIZE = 10_000


@dataclass(frozen=True)
class InferredTask:
    """A task, and notes for the sponsor that explain how it was inferred."""

    task: Task
    notes: list[str]


def _choose_model_and_training(schema: Schema) -> tuple[str, dict[str, object]]:
    if schema.text:
        return "text-cnn", {"optimizer": "adam", "lr": 0.001, "batch_size": 64}
    shaped = schema.images or schema.arrays
    if shaped and len(shaped.shape) == 3 and min(shaped.shape[1:]) >= 16:
        # A higher rate moves a warmed-up network so far that honest updates look poisoned.
        return "cnn-small", {"epochs": 2, "lr": 0.005}
    if schema.table and not schema.label.classes:
        # In fewer steps, negated targets only flatten a regression, as narrow true ones do.
        return "mlp", {"epochs": 5, "lr": 0.01}
    # Gradients are larger with squared error than with cross-entropy, and with many inputs.
    return "mlp", {"epochs": 2, "lr": 0.05 if schema.table and schema.label.classes else 0.01}


def _choose_split_sizes(counts: Array, files: DataFiles, for_clients: bool) -> dict[str, int]:
    row_count = int(counts.sum())
    needed = math.ceil(_VALIDATION_SAMPLES_PER_CLASS * row_count / counts.min())
    validation = min(max(_DEFAULT_SPLIT_SIZE, needed), _MAX_SPLIT_SIZE)
    if for_clients:
        sizes = {
            "validation_samples": min(validation, row_count * 3 // 20),
            "warmup_samples": min(_DEFAULT_SPLIT_SIZE, row_count // 10),
            "test_samples": min(_MAX_TEST_SIZE, row_count // 5),
        }
    else:
        part_count = 1 + 2 * (files.validation is None) + (files.test is None)
        sizes = {
            "validation_samples": min(validation, 2 * row_count // part_count),
            "warmup_samples": min(_MAX_SPLIT_SIZE, row_count // part_count),
        }
    return {name: max(size, MIN_HELD_OUT_SAMPLES) for name, size in sizes.items()}


def infer_task(
    files: DataFiles,
    overrides: SchemaOverrides,
    code: str | None = None,
    *,
    for_clients: bool = False,
    site_column: str | None = None,
) -> InferredTask:
    """Infer a task from `files.sample` under `overrides`, with the task file source `code`, if any.

    `for_clients` reserves most of the sample for simulated clients. `site_column` is never an
    input. Raise `TaskError` if the sample is unreadable or too small, or if the schema would
    publish personal data.
    """
    source = open_source(files.sample, ReadHints(overrides.label, header=overrides.columns or ()))
    if len(source) < MIN_HELD_OUT_SAMPLES:
        raise TaskError(
            f"{source.path} has only {len(source)} samples; provide 100 or more",
            code="too-few-samples",
        )
    schema, notes = infer_schema(
        source, overrides, has_code=code is not None, site_column=site_column
    )
    require_real_header(source, schema, overrides)
    if not for_clients:  # A simulation sends its task to nobody.
        require_impersonal_classes(source, schema, overrides)
    model, training_config = _choose_model_and_training(schema)
    label, y = schema.label, extract_labels(source, schema)
    if label.classes:
        counts = np.bincount(y)
        listed = ", ".join(f"{name} ({n:,})" for name, n in zip(label.classes, counts, strict=True))
        notes.insert(0, f"The classes, from {label.column!r}, are {listed:.600}.")
        if not for_clients:
            notes.append(
                "Every client will see the names of the classes and of the columns in use."
            )
        if counts.max() > _MAX_UNWEIGHTED_CLASS_RATIO * counts.min():
            training_config["class_weights"] = [float(f"{w:.2g}") for w in counts.mean() / counts]
            notes.append("The classes are imbalanced, so rare ones get more weight in training.")
    else:
        counts = np.array([len(y)])
        notes.insert(
            0, f"The label {label.column} is a number; pass `regression=False` for classes."
        )
    values = {
        "dataset": OWN_DATASET,
        "model": model,
        "code": code,
        "training": training_config,
        "data": schema,
    }
    split = _choose_split_sizes(counts, files, for_clients)
    return InferredTask(Task.parse(values | {"split": split}, str(source.path)), notes)
