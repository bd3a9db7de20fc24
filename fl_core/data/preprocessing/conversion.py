"""Converts a parsed source to the compact arrays that a schema's `Dataset` encodes."""

import logging
import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
from PIL import Image

from fl_common.errors import TaskError
from fl_core.data.missing_markers import find_missing_keys
from fl_core.data.preprocessing.image_decoding import decode_pixels, read_pixels, to_channels_first
from fl_core.data.preprocessing.number_parsing import NumberParser, find_text_markers
from fl_core.data.preprocessing.tokenizer import tokenize
from fl_core.data.samples import Array
from fl_core.data.schema import (
    CLIP_DEVIATIONS,
    ArraySchema,
    CategoryHash,
    ImageSchema,
    Schema,
    TableSchema,
    TextSchema,
    index_values,
    normalise_value,
)
from fl_core.data.source import DataSource
from fl_core.data.validation import diagnostics
from fl_core.data.validation.diagnostics import ColumnProfile, DataDiagnostic
from fl_core.progress import track

log = logging.getLogger(__name__)

_MISSING, _UNKNOWN = -1, -2
_MAX_TARGET_DEVIATIONS = 1000


def apply_signed_log(values: Array) -> Array:
    """Return sign(x) * log(1 + |x|) for each of `values`."""
    return np.asarray(np.sign(values) * np.log1p(np.abs(values)))


def _index_cells(
    cells: pl.Series,
    indices: dict[str, int],
    schema: Schema,
    default: int,
    category_hash: CategoryHash | None = None,
) -> Array:
    """Return each cell's entry in `indices`, or `default`. Equal cells are normalised once."""
    distinct = cells.unique().drop_nulls()
    keys = [normalise_value(cell) for cell in distinct]
    indices = dict.fromkeys(find_missing_keys(keys, schema.missing), _MISSING) | indices
    if category_hash:
        keys = [key if key in indices else category_hash.hash_key(key) for key in keys]
    distinct_indices = np.array([*(indices.get(key, default) for key in keys), _MISSING])
    codes = cells.cast(pl.Enum(distinct)).to_physical().fill_null(len(distinct))
    return np.asarray(distinct_indices[codes])


def _extract_table(
    source: DataSource, table: TableSchema, schema: Schema
) -> tuple[Array, list[DataDiagnostic]]:
    parser = NumberParser(source, schema.missing)
    rows = np.empty((len(source), len(schema.columns)), np.float32, order="F")

    def read_number(index: int, name: str) -> ColumnProfile:
        number = table.numbers[name]
        column_parser = parser
        if number.text_is_missing:
            markers = find_text_markers(source.get_column(name))
            column_parser = NumberParser(source, [*schema.missing, *markers])
        values = column_parser.parse_column(name)
        scaled = apply_signed_log(values) if number.log else values
        scaled = (scaled - number.mean) / number.deviation
        rows[:, index] = scaled.clip(-CLIP_DEVIATIONS, CLIP_DEVIATIONS)
        return diagnostics.profile_numbers(values, scaled, number)

    def read_category(index: int, name: str) -> ColumnProfile:
        values, cells = table.categories[name], source.get_strings(name)
        category_hash = table.hashes.get(name)
        indices = _index_cells(cells, index_values(values), schema, len(values), category_hash)
        rows[:, index] = indices
        return diagnostics.profile_categories(cells, indices, len(values), category_hash)

    def read_column(index: int, name: str) -> ColumnProfile:
        return (read_number if name in table.numbers else read_category)(index, name)

    names = [*table.number_columns, *table.category_columns]
    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
        results = pool.map(read_column, range(len(names)), names)
        profiles = dict(zip(names, track(results, "reading columns", len(names)), strict=True))
    return rows, diagnostics.diagnose_table(rows, schema, profiles)


def _extract_images(source: DataSource, images: ImageSchema) -> Array:
    if source.arrays is None:
        return read_pixels(source.images, images)
    x = to_channels_first(source.arrays)
    if x.dtype != np.uint8 or x.ndim != 4 or x.shape[1] not in (1, 3):
        raise TaskError(
            f"{source.path}: the task takes images; save x as uint8 pixels", code="wrong-data-kind"
        )
    pixels = x[:, 0] if x.shape[1] == 1 else x.transpose(0, 2, 3, 1)
    return np.stack([decode_pixels(Image.fromarray(image), images) for image in pixels])


def _extract_arrays(source: DataSource, x: Array, arrays: ArraySchema) -> Array:
    x = x if x.shape[1:] == arrays.shape else to_channels_first(x)
    if x.shape[1:] not in (arrays.shape, (math.prod(arrays.shape),)):
        raise TaskError(
            f"{source.path}: each x has shape {x.shape[1:]}; make it {arrays.shape}",
            code="invalid-inputs",
        )
    x = np.ascontiguousarray(x, np.uint8 if x.dtype == np.uint8 else np.float32)
    if (infinite := np.isinf(x).reshape(len(x), -1).any(axis=1)).any():
        raise source.build_row_error(
            int(infinite.argmax()),
            "x is infinite; use finite numbers, or NaN",
            code="non-finite-value",
        )
    return x.reshape(len(x), *arrays.shape)


def extract_diagnosed_inputs(
    source: DataSource, schema: Schema
) -> tuple[Array, list[DataDiagnostic]]:
    """Return the raw inputs of `source` under `schema`, and how they differ from the sponsor's.

    Raise `TaskError` if the data is of another kind or shape, or a value is invalid.
    """
    is_table = not source.images and source.arrays is None
    match inputs := schema.inputs:
        case TableSchema() if is_table and not source.text:
            return _extract_table(source, inputs, schema)
        case TextSchema() if is_table:
            texts = source.get_strings(source.text or inputs.column).fill_null("")
            return tokenize(texts.to_list(), inputs.words), []
        case ImageSchema() if not is_table:
            x = _extract_images(source, inputs)
            return x, diagnostics.diagnose_images(x, schema, source)
        case ArraySchema() if source.arrays is not None:
            x = _extract_arrays(source, source.arrays, inputs)
            return x, diagnostics.diagnose_arrays(x, schema)
    expected = {
        TableSchema: "a CSV or Parquet table",
        TextSchema: "a table or a directory of texts",
        ImageSchema: "a directory of images, or an NPZ file",
        ArraySchema: "an NPZ file",
    }
    raise TaskError(
        f"{source.path} is not the task's kind of data; pass {expected[type(inputs)]}",
        code="wrong-data-kind",
    )


def log_diagnostics(path: Path, found: Iterable[DataDiagnostic]) -> None:
    """Log a warning for each diagnostic `found` in the data at `path`."""
    for diagnostic in found:
        log.warning("%s: %s", path, diagnostic.message)


def extract_inputs(source: DataSource, schema: Schema) -> Array:
    """Return the inputs of `extract_diagnosed_inputs(source, schema)`, and log its diagnostics."""
    x, found = extract_diagnosed_inputs(source, schema)
    log_diagnostics(source.path, found)
    return x


def extract_labels(source: DataSource, schema: Schema) -> Array:
    """Return the class indices or standardised targets of `source` under `schema`.

    Raise `TaskError` for the first row whose label is missing or invalid.
    """
    label = schema.label
    name = source.label or label.column
    title = "the label" if name.lower() == "label" else f"the label {name}"
    if label.classes:
        y = _index_cells(source.get_strings(name), label.index_classes(), schema, default=_UNKNOWN)
        missing, invalid = y == _MISSING, y == _UNKNOWN
        advice = f"write one of {', '.join(label.classes):.200}, or remove the row"
    else:
        y = (NumberParser(source, schema.missing).parse_column(name) - label.mean) / label.deviation
        missing, invalid = np.isnan(y), np.abs(y) > _MAX_TARGET_DEVIATIONS
        advice = f"the sponsor's are near {label.mean:g}, so check it"
    if (rejected := missing | invalid).any():
        row = int(rejected.argmax())
        if missing[row]:
            raise source.build_row_error(
                row, f"{title} is missing; fill it in, or remove the row", code="label-missing"
            )
        raise source.build_row_error(
            row, f"{title} is {source.get_column(name)[row]!r:.60}; {advice}", code="invalid-label"
        )
    return y.astype(np.int64 if label.classes else np.float32)
