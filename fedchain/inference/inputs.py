"""Read the inputs of evaluation and prediction, from a path or from rows in memory."""

import os
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import polars as pl

from fedchain.errors import CommandError
from fl_core.data.datasets.registry import get_task_dataset
from fl_core.data.formats.npz import conform_inputs
from fl_core.data.formats.registry import open_source
from fl_core.data.missing_markers import DeclaredMarkers, add_markers
from fl_core.data.preprocessing.conversion import extract_inputs, extract_labels
from fl_core.data.reading import read_raw
from fl_core.data.samples import Array, RawData
from fl_core.data.schema import normalise_column_name
from fl_core.data.source import DataSource, ReadHints
from fl_core.task import Task


class DataFrameLike(Protocol):
    """A pandas or polars data frame."""

    @property
    def columns(self) -> Any: ...

    def __getitem__(self, name: Any, /) -> Any: ...


Data = str | os.PathLike[str] | Sequence[Mapping[str, object]] | DataFrameLike | Array

_MEMORY_PATH = Path("the data")


def _build_memory_source(data: Any) -> DataSource:
    if isinstance(data, np.ndarray) and data.ndim > 1 and data.dtype.kind in "biuf":
        source = DataSource(
            _MEMORY_PATH, pl.DataFrame({"index": np.arange(len(data))}), arrays=data
        )
    elif isinstance(data, pl.DataFrame):
        source = DataSource(_MEMORY_PATH, data)
    elif hasattr(data, "notna") and hasattr(data, "columns"):
        if not data.columns.is_unique:
            raise CommandError(
                "the data has duplicate column names; rename one", code="duplicate-column"
            )
        # polars does not know pandas' markers for a missing value.
        cells = {
            name: column.astype(object).where(column.notna(), None) for name, column in data.items()
        }
        source = _build_column_source({name: column.tolist() for name, column in cells.items()})
    elif isinstance(data, Sequence) and all(isinstance(row, Mapping) for row in data):
        names = dict.fromkeys(name for row in data for name in row)
        source = _build_column_source({name: [row.get(name) for row in data] for name in names})
    else:
        raise CommandError(
            f"a model cannot read this {type(data).__name__};"
            " give a path, a list of dicts, a data frame or a NumPy array with one row per sample",
            code="unsupported-data-type",
        )
    if not len(source):
        raise CommandError("the data has no rows; give at least one", code="no-rows")
    return source


def _build_column_source(columns: Mapping[object, list[object]]) -> DataSource:
    series = [_build_series(str(name), values) for name, values in columns.items()]
    return DataSource(_MEMORY_PATH, pl.DataFrame(series))


def _build_series(name: str, values: list[object]) -> pl.Series:
    """Convert mixed types to text, as polars would turn values of another type into nulls."""
    values = [v.item() if isinstance(v, np.number | np.bool_) else v for v in values]
    value_types = {type(value) for value in values if value is not None}
    if not any(
        value_types <= native_types for native_types in ({int, float}, {bool}, {date}, {datetime})
    ):
        values = [None if value is None else str(value) for value in values]
    return pl.Series(name, values, strict=False)


def read_labelled(data: Data, task: Task, missing: DeclaredMarkers = None) -> RawData:
    """Return the inputs and labels in `data` for `task`, with the further markers `missing`.

    Raises `CommandError` if `data` is in memory and cannot have labels.
    """
    if isinstance(data, str | os.PathLike):
        return read_raw(Path(data), task, missing)
    if (schema := add_markers(task.data, missing)) is None or isinstance(data, np.ndarray):
        raise CommandError(
            "these inputs have no labels; give an NPZ file with x and y", code="missing-labels"
        )
    source = _build_memory_source(data)
    return RawData(extract_inputs(source, schema), extract_labels(source, schema))


def read_unlabelled(
    data: Data, task: Task, missing: DeclaredMarkers = None
) -> tuple[Array, pl.DataFrame]:
    """Return the raw inputs in `data` for `task`, and the columns that identify each sample.

    `missing` adds to the task's missing-value markers. Raises `CommandError` if `task` needs arrays
    and `data` has none.
    """
    schema = add_markers(task.data, missing)
    columns, header = (schema.columns, schema.header) if schema else ((), ())
    if isinstance(data, str | os.PathLike):
        source = open_source(Path(data), ReadHints(None, columns, header, labelled=False))
    else:
        source = _build_memory_source(data)
    if schema:
        x = extract_inputs(source, schema)
    elif source.arrays is not None:
        x = conform_inputs(source.path, source.arrays, get_task_dataset(task))
    else:
        raise CommandError(
            f"a model of {task.dataset} reads arrays; give an NPZ file with x",
            code="arrays-required",
        )
    input_names = {
        normalise_column_name(name) for name in ([source.text] if source.text else columns)
    }
    id_columns = pl.DataFrame(
        [column for column in source.table if normalise_column_name(column.name) not in input_names]
    )
    if source.arrays is None and not (source.images or source.text):
        numbers = np.arange(1, len(x) + 1) if source.row_numbers is None else source.row_numbers
        id_columns = pl.DataFrame(
            [pl.Series("row", numbers), *rename_conflicting_columns(["row"], id_columns)]
        )
    return x, id_columns


def rename_conflicting_columns(reserved: Sequence[str], table: pl.DataFrame) -> list[pl.Series]:
    """Return the columns of `table`, with `input_` prefixed to each name in `reserved`."""
    used = {*reserved, *table.columns}

    def find_unused_name(name: str) -> str:
        return find_unused_name(f"input_{name}") if name in used else name

    return [
        column.alias(find_unused_name(column.name)) if column.name in reserved else column
        for column in table
    ]
