"""Reads a user's labelled data for a task, from any format."""

import logging
from pathlib import Path

import numpy as np

from fl_core.data.datasets.registry import get_task_dataset
from fl_core.data.formats.npz import read_npz
from fl_core.data.formats.registry import open_source
from fl_core.data.missing_markers import DeclaredMarkers, add_markers
from fl_core.data.preprocessing.conversion import (
    extract_diagnosed_inputs,
    extract_labels,
    log_diagnostics,
)
from fl_core.data.samples import RawData, Samples
from fl_core.data.schema import Schema
from fl_core.data.source import DataSource, ReadHints
from fl_core.data.validation.diagnostics import DataDiagnostic
from fl_core.task import Task

log = logging.getLogger(__name__)


def open_labelled_source(path: Path, schema: Schema) -> DataSource:
    """Parse `path`, locating its header by the columns of `schema`, or raise `TaskError`."""
    return open_source(path, ReadHints(schema.label.column, schema.columns, schema.header))


def read_raw(path: Path, task: Task, missing: DeclaredMarkers = None) -> RawData:
    """Return the data of `read_diagnosed(path, task, missing)`, and log its diagnostics."""
    raw, diagnostics = read_diagnosed(path, task, missing)
    log_diagnostics(path, diagnostics)
    return raw


def read_diagnosed(
    path: Path, task: Task, missing: DeclaredMarkers = None
) -> tuple[RawData, list[DataDiagnostic]]:
    """Return the labelled data at `path`, and how it differs from the sponsor's.

    The data has the compact form that the `Dataset` of `task` encodes. `missing` adds to the task's
    missing-value markers. Raise `TaskError` if it is unreadable or does not match `task`.
    """
    if (schema := add_markers(task.data, missing)) is None:
        return read_npz(path, get_task_dataset(task)), []
    source, label = open_labelled_source(path, schema), schema.label
    x, diagnostics = extract_diagnosed_inputs(source, schema)
    raw = RawData(x, extract_labels(source, schema))
    if not label.classes and (clipped := np.abs(raw.y) > label.limit).any():
        row, name = int(np.abs(raw.y).argmax()), source.label or label.column
        cause = (
            f"{name} is {source.get_column(name)[row]!r:.60}, where the sponsor's are near"
            f" {label.mean:g}; training clips such targets, {clipped.sum():,} in all, so check them"
        )
        log.warning("%s: %s", source.describe_row(row), cause)
    return raw, diagnostics


def read_samples(path: Path, task: Task) -> Samples:
    """Return the labelled data at `path`, encoded for the model of `task`."""
    return get_task_dataset(task).to_samples(read_raw(path, task))
