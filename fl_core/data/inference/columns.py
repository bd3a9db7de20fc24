"""Infers whether a column of the sponsor's sample is numeric, categorical or dropped.

Every client gets the result, so it holds nothing that fewer than `MIN_GROUP_SIZE` rows share. One
person can have that many rows, so scales are also rounded, and `category_hashing` hides the
categories.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from fl_core.data.inference.personal_data import is_personal_column, match_identifiers, split_name
from fl_core.data.missing_markers import find_missing_keys
from fl_core.data.preprocessing.conversion import apply_signed_log
from fl_core.data.preprocessing.number_parsing import NumberParser, are_numbers, find_text_markers
from fl_core.data.samples import Array
from fl_core.data.schema import (
    CLIP_DEVIATIONS,
    MISSING_MARKERS,
    NumberSchema,
    Scale,
    normalise_value,
)
from fl_core.data.source import DataSource

MIN_GROUP_SIZE = 5
MAX_CATEGORIES = 100
FREE_TEXT = "free text"
DATE = "a date or time"
_PERSONAL = "an id or a personal detail"
_CONSTANT = "nearly constant"
_MAX_SAMPLED_ROWS = 20_000
_LOW_CARDINALITY = 10
_MAX_MARKER_COUNT = 3
_MEAN_DIGITS, _DEVIATION_DIGITS = 4, 2

# Patterns for a column's name.
# A measure such as `years at address` only ends like a date or a personal detail.
_MEASURE_NAME = re.compile(
    r"\b(years|months|weeks|days|hours|minutes|count|since|until|per|to date)\b"
)
_SERIAL_NAME = re.compile(r"\b(no|nr|num|ref|reference|key)$|(number|nummer)$")
_CODE_NAME = re.compile(r"\b(zip|(zip|post)?code)$")
_DATE_NAME = re.compile(r"^date of |\b(date|timestamp|(created|updated) (at|on))$")

# Patterns for a column's values.
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_VALUE = (
    rf"^([a-z]+,? )?(\d{{1,4}}[-/.]\d{{1,2}}[-/.]\d{{1,4}}([ t]\d.*)?|\d{{1,2}}:\d\d.*"
    rf"|\d{{1,2}}[ -]{_MONTH}[ ,-]+\d+|{_MONTH} \d{{1,2}},? \d+"
    r"|(19|20)\d\d(-[01]\d|[01]\d[0-3]\d))$"
)


@dataclass(frozen=True)
class DroppedColumn:
    """A column that the schema omits."""

    reason: str


def _get_exponent(value: float) -> int:
    return math.floor(math.log10(abs(value)))


def estimate_scale(values: Array) -> Scale:
    """Return the scale of `values`, winsorised and rounded so that no row skews it or leaks.

    The mean keeps at most `_MEAN_DIGITS` significant digits, even if all `values` are near one
    phone number. The deviation is at least the resulting rounding step.
    """
    values = np.sort(values)
    trim_count = min(MIN_GROUP_SIZE - 1, len(values) // 10)
    winsorised = values.clip(values[trim_count], values[-1 - trim_count])
    mean, deviation = float(winsorised.mean()), float(winsorised.std())
    if winsorised[0] == winsorised[-1]:
        # At most a few rows differ from `mean`, so only an order of magnitude is published.
        spread = float(values.std()) if values[0] < values[-1] else abs(mean)
        deviation = 10.0 ** round(math.log10(spread or 1))
        decimals = -_get_exponent(deviation)
    else:
        decimals = _DEVIATION_DIGITS - 1 - _get_exponent(deviation)
    if mean:
        decimals = min(decimals, _MEAN_DIGITS - 1 - _get_exponent(mean))
    step = round(10.0**-decimals, decimals)
    return Scale(mean=round(mean, decimals), deviation=max(round(deviation, decimals), step))


def estimate_target_limit(targets: Array, scale: Scale) -> int:
    """Return the number of deviations of `scale` at which to clip `targets`.

    It is large enough to keep a long tail, such as that of insurance claims, but not a typo.
    """
    tail = np.sort(np.abs(targets - scale.mean))[-MIN_GROUP_SIZE:][0] / scale.deviation
    return int(2 ** math.ceil(math.log2(max(tail**2, CLIP_DEVIATIONS))))


def _is_serial(values: Array, words: str) -> bool:
    if len(values) < 30 or (values % 1).any() or len(np.unique(values)) < len(values):
        return False
    low, high = values.min(), values.max()
    is_dense, is_long = high - low < 1.5 * len(values), low >= 1e7 and high < 10 * low
    return bool(is_dense or is_long or _SERIAL_NAME.search(words))


def _are_identifiers(values: Array) -> bool:
    """Detect phone or card numbers: long integers of one magnitude, not rounded as amounts are."""
    low, high = values.min(), values.max()
    # Both ranges exclude Unix times in seconds and in milliseconds.
    is_in_range = high < 10 * low and ((low >= 2e9 and high < 1e12) or low >= 2e14)
    return bool(is_in_range and not (values % 1).any() and np.mean(values % 100 == 0) < 0.5)


def _infer_number(column: Array, words: str, is_disclosed: bool) -> NumberSchema | DroppedColumn:
    values = column[~np.isnan(column)]
    if len(values) - np.unique(values, return_counts=True)[1].max() < MIN_GROUP_SIZE:
        return DroppedColumn(_CONSTANT)
    if not is_disclosed and (_is_serial(values, words) or _are_identifiers(values)):
        return DroppedColumn("an id")
    median, percentile_99 = np.quantile(np.abs(values), [0.5, 0.99])
    log = bool(0 < 20 * median < percentile_99)
    scale = estimate_scale(apply_signed_log(values) if log else values)
    return NumberSchema(
        **dict(scale), log=log, flag_missing=len(column) - len(values) >= MIN_GROUP_SIZE
    )


def _infer_categories(
    counts: Counter[str], row_count: int, is_disclosed: bool
) -> tuple[str, ...] | DroppedColumn:
    ranked = sorted(counts, key=lambda value: (-counts[value], value))
    common = [value for value in ranked[:MAX_CATEGORIES] if counts[value] >= MIN_GROUP_SIZE]
    if 2 * sum(counts[value] for value in common) < counts.total():
        words = sum(len(value.split()) * count for value, count in counts.items())
        return DroppedColumn(
            FREE_TEXT if words >= 4 * counts.total() else "too many different values"
        )
    if row_count - counts[ranked[0]] < MIN_GROUP_SIZE:
        return DroppedColumn(_CONSTANT)
    keys = pl.Series(common, dtype=pl.String)
    is_identifier = match_identifiers(keys)
    # Disclosing a column of identifiers lists them, but a stray one among other values stays out.
    if is_disclosed and 2 * is_identifier.sum() > len(keys):
        return tuple(sorted(keys))
    return tuple(sorted(keys.filter(~is_identifier))) or DroppedColumn(_PERSONAL)


def count_values(cells: pl.Series, missing: Sequence[str] = MISSING_MARKERS) -> Counter[str]:
    """Count the `cells` by key, omitting blanks and the markers in `missing`."""
    counts: Counter[str] = Counter()
    for cell, count in cells.drop_nulls().rename("cell").value_counts().iter_rows():
        counts[normalise_value(cell)] += count
    for key in find_missing_keys(counts, missing):
        del counts[key]
    return counts


def _sample_cells(cells: pl.Series) -> pl.Series:
    return cells.sample(_MAX_SAMPLED_ROWS, seed=0) if len(cells) > _MAX_SAMPLED_ROWS else cells


def find_missing_markers(source: DataSource, name: str) -> list[str]:
    """Return the missing-value markers, such as `n.k.` or -999, in column `name` of `source`."""
    column = source.get_column(name)
    if not (column.dtype == pl.String or column.dtype.is_numeric()):
        return []
    counts = count_values(_sample_cells(column).cast(pl.String))
    values = pl.Series(list(counts), dtype=pl.String)
    words = values.filter(~are_numbers(values))
    if len(values) - len(words) <= _LOW_CARDINALITY or len(words) > _MAX_MARKER_COUNT:
        return []
    markers = find_text_markers(words)
    negative = [value for value in counts if value.startswith("-")]
    if len(negative) == 1 and re.fullmatch("-99+", negative[0]):
        markers += negative
    return [marker for marker in markers if counts[marker] >= MIN_GROUP_SIZE]


def infer_column(
    source: DataSource,
    name: str,
    parser: NumberParser,
    missing: Sequence[str],
    *,
    is_disclosed: bool,
) -> NumberSchema | tuple[str, ...] | DroppedColumn:
    """Return a numeric schema or the categories of column `name` in `source`, or why it is dropped.

    `parser` reads its numbers, and `missing` lists its missing-value markers. If `is_disclosed`, it
    is kept even if it looks like an id, a date or personal data.
    """
    if (dtype := source.get_column(name).dtype).is_temporal() and not is_disclosed:
        return DroppedColumn(DATE)
    if dtype.is_nested() or dtype == pl.Binary:
        return DroppedColumn("neither number nor text")
    cells = _sample_cells(source.get_strings(name))
    if (counts := count_values(cells, missing)).total() < MIN_GROUP_SIZE:
        return DroppedColumn("nearly empty")
    values, weights = pl.Series(list(counts)), np.array(list(counts.values()))

    def compute_fraction(mask: pl.Series) -> float:
        return float(weights @ mask.to_numpy() / counts.total())

    words = split_name(name)
    numeric_fraction = compute_fraction(are_numbers(values))
    is_numeric, is_varied = numeric_fraction == 1, len(counts) > _LOW_CARDINALITY
    if not is_disclosed:
        is_measure = is_numeric and _MEASURE_NAME.search(words)
        if not is_measure and is_personal_column(name, counts, is_numeric=is_numeric):
            return DroppedColumn(_PERSONAL)
        has_date_name = _DATE_NAME.search(words) and not is_measure
        if has_date_name or compute_fraction(values.str.contains(_DATE_VALUE)) > 0.8:
            return DroppedColumn(DATE)
    # At low cardinality, a non-numeric value is a category, as in 0, 1, 2 and 3+.
    if (is_numeric or (numeric_fraction > 0.9 and is_varied)) and not _CODE_NAME.search(words):
        return _infer_number(parser.parse_column(name), words, is_disclosed)
    return _infer_categories(counts, len(cells), is_disclosed)
