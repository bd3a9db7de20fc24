"""Finds how a party's inputs differ from the sponsor's, from the schema and that party's data only.

Real sites differ, so most findings are warnings. They explain a refused update, but predict none.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from fl_core.data.preprocessing.image_decoding import open_image
from fl_core.data.samples import Array
from fl_core.data.schema import (
    CategoryHash,
    NumberSchema,
    Schema,
    normalise_boolean,
    normalise_value,
)
from fl_core.data.source import DataSource
from fl_core.data.validation.units import (
    INCONCLUSIVE_COUNT,
    compute_spread_ratio,
    detect_unit_mismatch,
    sample_rows,
)

_MARKER_PATTERN = re.compile(r"-9+|9{3,}")
_MIN_MARKER_COUNT = 3
_MIN_MARKER_DEVIATIONS = 4
_MIN_CONSTANT_ROWS = 100
_FALSE_ALARM_RATE = 1e-3
_SAMPLED_CELL_COUNT, _SAMPLED_IMAGE_COUNT = 2000, 200
# The schema would list a value that is this frequent in the sponsor's sample.
_MIN_FREQUENT_COUNT, _MIN_FREQUENT_SHARE = 5, 0.02
_MIN_UNKNOWN_SHARE = 0.1
_MAX_SPREAD_RATIO = 4
_MAX_PIXEL_SHIFT = 3  # In deviations.
_MAX_LISTED_NAMES = 20


@dataclass(frozen=True)
class DataDiagnostic:
    """One difference from the sponsor's data. `message` may quote the party's values."""

    code: str
    message: str
    is_error: bool = False
    """Whether it stops a client, whatever the verdict of its trial."""


@dataclass(frozen=True)
class ColumnProfile:
    """What is unusual about one column of a table."""

    is_empty: bool = False
    constant: str | None = None
    marker: str | None = None
    """An undeclared value that seems to stand for a missing one."""
    unknown_values: str | None = None
    """Describes the frequent categories that the sponsor lacks."""


def _find_numeric_marker(values: Array, scaled: Array) -> str | None:
    """Return the minimum or maximum of `values` if it is all nines, and apart from the others."""
    for row in (values.argmin(), values.argmax()):
        value = values[row]
        if not _MARKER_PATTERN.fullmatch(text := f"{value:.15g}"):
            continue
        others = values[values != value]
        is_outlier = abs(scaled[row]) > _MIN_MARKER_DEVIATIONS
        if is_outlier and (others / value < 0.5).all():
            return text
        is_repeated = len(values) - len(others) >= _MIN_MARKER_COUNT
        if is_repeated and value < 0 <= others.min(initial=0):
            return text
    return None


def profile_numbers(values: Array, scaled: Array, number: NumberSchema) -> ColumnProfile:
    """Profile a column's `values`, NaN if missing. `scaled` has them standardised by `number`."""
    is_present = ~np.isnan(values)
    row_count, present_count = len(values), int(np.count_nonzero(is_present))
    # With `flag_missing`, the sponsor may have nearly as many missing values.
    max_present_count = 0 if number.flag_missing else row_count // 10
    is_empty = row_count > INCONCLUSIVE_COUNT and present_count <= max_present_count
    if not present_count:
        return ColumnProfile(is_empty)
    if present_count < row_count:
        values, scaled = values[is_present], scaled[is_present]
    if marker := _find_numeric_marker(values, scaled):
        return ColumnProfile(marker=marker)
    if is_empty or present_count <= INCONCLUSIVE_COUNT or values.min() < values.max():
        return ColumnProfile(is_empty)
    # By Cantelli's inequality, a value at z deviations has at most 1 / (1 + z^2) of the rows.
    log_probability = -2 * present_count * math.log(math.hypot(1, scaled[0]))
    if present_count >= _MIN_CONSTANT_ROWS or log_probability < math.log(_FALSE_ALARM_RATE):
        return ColumnProfile(constant=f"{values[0]:g}")
    return ColumnProfile()


def profile_categories(
    cells: pl.Series, indices: Array, unknown_index: int, category_hash: CategoryHash | None
) -> ColumnProfile:
    """Profile a column's `cells`, whose category `indices` are negative if missing.

    `unknown_index` is that of a value which the schema lacks, under `category_hash` if any.
    """
    if len(cells) <= INCONCLUSIVE_COUNT:
        return ColumnProfile()
    if indices.max() < 0:
        return ColumnProfile(is_empty=True)
    # Not a stride, which could follow a period of the rows.
    rows = np.random.default_rng(0).choice(
        len(cells), min(len(cells), _SAMPLED_CELL_COUNT), replace=False
    )
    rows = rows[indices[rows] >= 0]
    counts_by_index: defaultdict[int, Counter[str]] = defaultdict(Counter)
    spellings: dict[str, str] = {}
    pairs = Counter(zip(indices[rows].tolist(), cells.gather(rows).to_list(), strict=True))
    for (index, cell), count in pairs.most_common():
        spelling = spellings.setdefault(normalise_value(cell), cell.strip())
        counts_by_index[index][spelling] += count

    min_count = max(_MIN_FREQUENT_COUNT, _MIN_FREQUENT_SHARE * len(rows))
    unknown = counts_by_index.pop(unknown_index, Counter())
    marker = next((s for s in unknown if _MARKER_PATTERN.fullmatch(normalise_value(s))), None)
    if marker and unknown[marker] >= _MIN_MARKER_COUNT:
        return ColumnProfile(marker=normalise_value(marker))
    # At most half of the sponsor's own rows have values too rare to be listed.
    if unknown.total() <= max(0.75 * len(rows), INCONCLUSIVE_COUNT):
        unknown = Counter({value: n for value, n in unknown.items() if n >= min_count})
    descriptions = [f"{value!r:.40}" for value, _ in unknown.most_common()]
    unknown_count = unknown.total()
    # The sponsor's values never share a bucket, so all but one of those that do here are unknown.
    for counts in counts_by_index.values() if category_hash else ():
        frequent = [(value, n) for value, n in counts.most_common() if n >= min_count]
        if len(frequent) > 1 and not _are_booleans([v for v, _ in frequent]):
            descriptions.append(" or ".join(f"{value!r:.40}" for value, _ in frequent))
            unknown_count += sum(n for _, n in frequent[1:])
    if unknown_count and (share := unknown_count / len(rows)) >= _MIN_UNKNOWN_SHARE:
        return ColumnProfile(unknown_values=f"{_join_names(descriptions)} in {share:.0%} of rows")
    is_constant = len(cells) >= _MIN_CONSTANT_ROWS and indices.min() == indices.max()
    return ColumnProfile(constant=f"{cells[0]!r:.40}" if is_constant else None)


def _are_booleans(values: Sequence[str]) -> bool:
    return all(normalise_boolean(normalise_value(value)) in ("0", "1") for value in values)


def _join_names(names: Sequence[str]) -> str:
    extra_count = len(names) - _MAX_LISTED_NAMES
    listed = ", ".join(names[:_MAX_LISTED_NAMES])
    return f"{listed} and {extra_count:,} more" if extra_count > 0 else listed


def _diagnose_units(x: Array, schema: Schema) -> list[DataDiagnostic]:
    mismatch = detect_unit_mismatch(x, schema)
    return [DataDiagnostic("data-unit-mismatch", mismatch, is_error=True)] if mismatch else []


def diagnose_table(
    x: Array, schema: Schema, profiles: Mapping[str, ColumnProfile]
) -> list[DataDiagnostic]:
    """Return the diagnostics of the raw inputs `x` under `schema`.

    `profiles` has each column's, in the order of `x`.
    """
    x = sample_rows(x)
    has_marker = np.array([profile.marker is not None for profile in profiles.values()])
    diagnostics = _diagnose_units(np.where(has_marker, np.nan, x), schema)
    # Markers distort a column as much as another unit does, if they fill most of it.
    is_distorted = detect_unit_mismatch(np.where(has_marker, x, np.nan), schema) is not None
    for marker in sorted({p.marker for p in profiles.values() if p.marker}):
        names = _join_names([name for name, p in profiles.items() if p.marker == marker])
        message = (
            f"{marker} seems to stand for a missing value in {names}"
            f" (if so, pass `missing={marker}`)"
        )
        diagnostics.append(DataDiagnostic("undeclared-missing-marker", message, is_distorted))
    if names := _join_names([name for name, p in profiles.items() if p.is_empty]):
        message = f"nearly every value of {names} is missing, unlike the sponsor's"
        diagnostics.append(DataDiagnostic("empty-column", message))
    constants = [f"{name} is always {p.constant}" for name, p in profiles.items() if p.constant]
    if constants:
        message = f"{_join_names(constants)}, unlike the sponsor's"
        diagnostics.append(DataDiagnostic("constant-column", message))
    unknown = [f"{name} is {p.unknown_values}" for name, p in profiles.items() if p.unknown_values]
    if unknown:
        message = f"{_join_names(unknown)}, unknown to the task (ask the sponsor for its spelling)"
        diagnostics.append(DataDiagnostic("unknown-categories", message))
    return diagnostics


def _is_spread_unusual(ratio: float) -> bool:
    return not 1 / _MAX_SPREAD_RATIO < ratio < _MAX_SPREAD_RATIO


def diagnose_arrays(x: Array, schema: Schema) -> list[DataDiagnostic]:
    """Return the diagnostics of the raw inputs `x` under `schema`, which describes arrays."""
    assert schema.arrays is not None
    if (diagnostics := _diagnose_units(x, schema)) or len(x) <= INCONCLUSIVE_COUNT:
        return diagnostics
    ratio = compute_spread_ratio(sample_rows(x), schema.arrays.deviation)
    message = f"the deviation of x is {ratio:.2g} times the sponsor's"
    return [DataDiagnostic("value-range", message)] if _is_spread_unusual(ratio) else []


def diagnose_images(x: Array, schema: Schema, source: DataSource) -> list[DataDiagnostic]:
    """Return the diagnostics of the uint8 pixels `x` from `source`, under the image `schema`."""
    assert schema.images is not None
    if len(x) <= INCONCLUSIVE_COUNT:
        return []
    pixels = x[:: len(x) // _SAMPLED_IMAGE_COUNT + 1]
    means, deviations = (255 * np.array(v) for v in (schema.images.mean, schema.images.deviation))
    ratio = compute_spread_ratio(pixels, deviations.tolist()) if np.ptp(pixels) else 0
    shift = np.median(np.abs(pixels.mean(axis=(0, 2, 3)) - means) / deviations)
    if not (_is_spread_unusual(ratio) or shift > _MAX_PIXEL_SHIFT):
        return []
    message = (
        f"the pixels range from {pixels.min()} to {pixels.max()} of 255, where the task expects a"
        f" mean of {means.mean():.0f} and a deviation of {deviations.mean():.0f}"
    )
    if source.images and ratio < 1 and (bit_count := 8 + int(x.max()).bit_length()) < 16:
        with open_image(source.images[0]) as image:
            if image.mode.startswith("I"):
                message += (
                    f", since the 16-bit files hold values of at most {bit_count} bits"
                    f" (multiply them by {2 ** (16 - bit_count)})"
                )
    return [DataDiagnostic("value-range", message)]
