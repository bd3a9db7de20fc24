"""Infers a schema from the sponsor's sample, with a note on each decision."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

from fl_common.errors import TaskError
from fl_core.data.inference.category_hashing import hash_categories
from fl_core.data.inference.columns import (
    DATE,
    FREE_TEXT,
    DroppedColumn,
    count_values,
    estimate_scale,
    estimate_target_limit,
    find_missing_markers,
    infer_column,
)
from fl_core.data.inference.overrides import SchemaOverrides
from fl_core.data.missing_markers import find_missing_keys, require_table
from fl_core.data.preprocessing.image_decoding import open_image, read_pixels, to_channels_first
from fl_core.data.preprocessing.number_parsing import NumberParser, are_numbers
from fl_core.data.preprocessing.tokenizer import split_words
from fl_core.data.samples import Array
from fl_core.data.schema import (
    MAX_CLASSES,
    MISSING_MARKERS,
    CategoryHash,
    ImageSchema,
    LabelSchema,
    NumberSchema,
    Schema,
    normalise_boolean,
    normalise_column_name,
    normalise_value,
)
from fl_core.data.source import DataSource

_CLASS_LIKE_MARKERS = ("none", "-")  # Among labels these are classes, as in none, mild and severe.
_SAMPLED_ROW_COUNT = 500
_MAX_NUMBERED_CLASSES = 20
_MAX_WORDS = 256
_MAX_SCALE_COUNT = 4096
_SAMPLED_ELEMENT_COUNT = 1 << 22
# A built-in model's dense layer grows with the image. A task file's is often pretrained at 224.
_MAX_IMAGE_SIZE, _MAX_TASK_FILE_IMAGE_SIZE = 64, 224
# Pretrained models expect ImageNet's statistics.
_IMAGENET_RGB = {"mean": (0.485, 0.456, 0.406), "deviation": (0.229, 0.224, 0.225)}
_IMAGENET_GREY = {"mean": (0.449,), "deviation": (0.226,)}

_PartialSchema = tuple[dict[str, Any], list[str]]
"""Some fields of a schema, and the notes that explain them."""


def _resolve_label_column(source: DataSource, label: str | None) -> str:
    if source.label:
        return source.label
    names = source.table.columns
    is_column_name = bool(label and source.has_column(label))
    is_position = bool(label and label.isdecimal() and 0 < int(label) <= len(names))
    if not (source.has_header or is_column_name or is_position):
        raise TaskError(
            f"{source.path} has no header row; pass the label's position, like"
            f" `label={len(names)}`, or name all columns with `columns=`",
            code="header-missing",
        )
    if not label:
        raise TaskError(
            f"{source.path}: pass `label=`, one of {', '.join(names):.300}", code="label-required"
        )
    return source.resolve_column_name(label)


def _is_continuous(values: Array) -> bool:
    """Detect fractions, too many values for classes, or scores that are rare at both extremes."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= 2:
        return False
    is_score = 5 * max(counts[0], counts[-1]) < counts.max()
    is_numbering = distinct[0] in (0, 1) and np.ptp(distinct) + 1 == len(distinct)
    is_even = is_numbering and 10 * counts.min() >= counts.max() and counts.min() >= 5
    too_many = len(distinct) > _MAX_NUMBERED_CLASSES and not is_even
    return bool((distinct % 1).any() or too_many or is_score)


def _infer_label(source: DataSource, name: str, overrides: SchemaOverrides) -> LabelSchema:
    cells, regression = source.get_strings(name), overrides.regression
    declared = overrides.missing or ()
    missing = [marker for marker in MISSING_MARKERS if marker not in _CLASS_LIKE_MARKERS]
    counts = count_values(cells, missing)
    if marked := sorted(find_missing_keys(counts, declared)):
        raise TaskError(
            f"{source.path}: the label {name} has the value {marked[0]!r:.40}, which `missing=`"
            " marks as missing in every column; remove those rows, or if it is a real label, omit"
            " that marker and leave the missing cells blank",
            code="label-missing",
        )
    if len(counts) < 2:
        raise TaskError(
            f"{source.path}: the label {name} is constant; add rows with other labels",
            code="constant-label",
        )
    is_numeric = are_numbers(pl.Series(list(counts))).to_numpy().mean() > 0.9
    if regression or (regression is None and is_numeric and not source.path.is_dir()):
        targets = NumberParser(source, MISSING_MARKERS).parse_column(name)
        targets = targets[~np.isnan(targets)]
        if regression or _is_continuous(targets):
            scale = estimate_scale(targets)
            return LabelSchema(
                column=name, limit=estimate_target_limit(targets, scale), **dict(scale)
            )
    if len(counts) > min(MAX_CLASSES, max(len(source) // 3, 2)):
        raise TaskError(
            f"{source.path}: the label {name} has {len(counts):,} values in {len(source):,} rows,"
            " too many for classes; check `label=`",
            code="too-many-classes",
        )
    spellings = cells.drop_nulls().rename("cell").value_counts().sort("count", "cell")["cell"]
    common_spellings = {normalise_value(cell): cell.strip() for cell in spellings}
    names = {key: key if key.isdecimal() else common_spellings[key] for key in counts}
    keys = sorted(counts, key=lambda key: key.zfill(20) if key.isdecimal() else key)
    keys_by_boolean = {normalise_boolean(key): key for key in sorted(keys, key=counts.__getitem__)}
    if keys_by_boolean.keys() <= {"0", "1"}:
        keys = [keys_by_boolean[boolean] for boolean in sorted(keys_by_boolean)]
    return LabelSchema.parse(
        {"column": name, "classes": [names[key] for key in keys]}, str(source.path)
    )


def _infer_text(source: DataSource, name: str) -> _PartialSchema:
    texts = source.get_strings(name).drop_nulls()
    lengths = [
        len(split_words(text)) for text in texts.gather_every(len(texts) // _SAMPLED_ROW_COUNT + 1)
    ]
    words = int(np.clip(8 * math.ceil(np.quantile(lengths or [0], 0.95) / 8), 8, _MAX_WORDS))
    text = {"column": source.get_column(name).name, "words": words}
    return {"text": text}, [f"The input is the text in {name}, up to {words} words of it."]


def _build_categories(
    values_by_column: dict[str, tuple[str, ...]], overrides: SchemaOverrides
) -> _PartialSchema:
    categories = dict(values_by_column)
    hashes: dict[str, CategoryHash] = {}
    for name, values in values_by_column.items():
        if not overrides.is_disclosed(name):
            categories[name], category_hash = hash_categories(values)
            hashes |= {name: category_hash} if category_hash else {}
    groups = {
        "Categories, whose values are hashed": [*hashes],
        "Categories, whose common values every client will see": [
            n for n in categories if n not in hashes
        ],
    }
    return {"categories": categories, "hashes": hashes}, _format_notes(groups)


def _infer_table(
    source: DataSource, excluded: set[str], overrides: SchemaOverrides
) -> _PartialSchema:
    names = sorted(set(source.table.columns) - excluded, key=normalise_column_name)
    markers_by_column = {name: find_missing_markers(source, name) for name in names}
    markers = sorted({marker for group in markers_by_column.values() for marker in group})
    # A text marker can be anything, such as a name, so the schema lists only codes such as -999.
    codes = [marker for marker in markers if marker.removeprefix("-").isdecimal()]
    missing = list(dict.fromkeys([*MISSING_MARKERS, *codes, *(overrides.missing or ())]))
    markers = sorted({*markers, *(overrides.missing or ())})
    parser = NumberParser(source, missing)

    def infer_with_markers(name: str) -> NumberSchema | tuple[str, ...] | DroppedColumn:
        text_markers = [marker for marker in markers_by_column[name] if marker not in missing]
        column_missing = [*missing, *text_markers]
        column_parser = NumberParser(source, column_missing) if text_markers else parser
        result = infer_column(
            source, name, column_parser, column_missing, is_disclosed=overrides.is_disclosed(name)
        )
        if text_markers and isinstance(result, NumberSchema):
            return result.with_changes({"text_is_missing": True})
        return result

    results = {name: infer_with_markers(name) for name in names}
    numbers = {name: result for name, result in results.items() if isinstance(result, NumberSchema)}
    categories = {name: result for name, result in results.items() if isinstance(result, tuple)}
    dropped = defaultdict(list)
    for name, result in results.items():
        if isinstance(result, DroppedColumn):
            dropped[result.reason].append(name)

    usable = [*numbers, *categories]
    if FREE_TEXT in dropped and len(usable) <= 2 and not any(map(overrides.is_disclosed, usable)):
        longest = max(dropped[FREE_TEXT], key=lambda n: source.get_strings(n).str.len_bytes().sum())
        values, notes = _infer_text(source, longest)
        others = [name for name in names if name != longest]
        return values, notes + _format_notes({"Left out": others})
    reasons = _format_notes({f"Left out ({reason})": names for reason, names in dropped.items()})
    if not usable:
        raise TaskError(
            f"{source.path} has no column to learn from. {' '.join(reasons):.300}",
            code="no-usable-columns",
        )
    table, category_notes = _build_categories(categories, overrides)
    notes = [*_format_notes({"Numbers": [*numbers]}), *category_notes]
    notes += _format_notes({"Taken as missing": markers}) + reasons
    if FREE_TEXT in dropped:
        notes.append("To learn from a column of text instead, name it with `text=`.")
    if DATE in dropped:
        notes.append("To learn from a date, have every party add a number, such as an age in days.")
    return {"table": {"numbers": numbers, **table}, "missing": missing}, notes


def _format_notes(groups: dict[str, list[str]]) -> list[str]:
    return [f"{title}: {', '.join(names):.600}." for title, names in groups.items() if names]


def _infer_images(source: DataSource, size: int | None, has_code: bool) -> _PartialSchema:
    paths, sizes, is_grey = source.images[:: len(source) // _SAMPLED_ROW_COUNT + 1], [], True
    for path in paths:
        with open_image(path) as image:
            sizes.append(image.size)
            is_grey &= image.mode in ("1", "L", "LA") or image.mode.startswith("I")
    (width, height), max_size = sizes[0], _MAX_TASK_FILE_IMAGE_SIZE if has_code else _MAX_IMAGE_SIZE
    if size or len(set(sizes)) > 1 or max(width, height) > max_size:
        width = height = size or min(max_size, int(np.median(sizes)))
    images = ImageSchema(
        height=height, width=width, **(_IMAGENET_GREY if is_grey else _IMAGENET_RGB)
    )
    if not has_code:
        channels = read_pixels(paths[:: len(paths) // 100 + 1], images).swapaxes(0, 1) / 255
        images = images.with_changes(_estimate_scales([channel.ravel() for channel in channels]))
    return {"images": images}, [
        f"Images are {width} by {height}, in {'grey' if is_grey else 'colour'},"
        f" scaled by {'ImageNet' if has_code else 'your sample'}'s mean and deviation."
    ]


def _estimate_scales(parts: Iterable[Array]) -> dict[str, list[float]]:
    finite_parts = (part[np.isfinite(part)].astype(float) for part in parts)
    scales = [estimate_scale(part if len(part) else np.zeros(1)) for part in finite_parts]
    return {"mean": [s.mean for s in scales], "deviation": [s.deviation for s in scales]}


def _infer_arrays(x: Array) -> _PartialSchema:
    stride = 1 + min(x.size // _SAMPLED_ELEMENT_COUNT, len(x) // _SAMPLED_ROW_COUNT)
    x = to_channels_first(x[::stride])
    # Scaled separately, the corner pixels of flattened images would be all noise.
    is_flat_image = x.ndim == 2 and x.shape[1] >= 64 and x.min() >= 0 and x.max() in (1, 255)
    parts = [x] if is_flat_image or x.shape[1] > _MAX_SCALE_COUNT else list(x.swapaxes(0, 1))
    arrays = {"shape": x.shape[1:], **_estimate_scales(parts)}
    return {"arrays": arrays}, [f"Each input is an array of shape {list(x.shape[1:])}."]


def infer_schema(
    source: DataSource, overrides: SchemaOverrides, has_code: bool, site_column: str | None = None
) -> tuple[Schema, list[str]]:
    """Return the schema of `source` under `overrides`, and notes that explain it.

    With a task file (`has_code`), images suit a pretrained model. `site_column` is never an input.
    Raise `TaskError` if the label is unusable, a named column is missing, `site_column` is the
    label or the text, or no input column remains.
    """
    name = _resolve_label_column(source, overrides.label)
    excluded, text = {name}, source.text or overrides.text
    if site_column is not None:
        site_column = source.resolve_column_name(site_column)
        if site_column in (name, text and source.get_column(text).name):
            raise TaskError(
                f"{source.path}: the site column {site_column!r} is also the label or the text;"
                " name another column in `partition=`",
                code="conflicting-options",
            )
        excluded.add(site_column)
    label = _infer_label(source, name, overrides)
    for column in overrides.disclose or ():
        source.get_column(column)  # Raises for a misspelt name.
    if source.images:
        values, notes = _infer_images(source, overrides.image_size, has_code)
    elif source.arrays is not None:
        values, notes = _infer_arrays(source.arrays)
    elif text:
        values, notes = _infer_text(source, text)
    else:
        values, notes = _infer_table(source, excluded, overrides)
    header = [] if source.has_header else source.table.columns
    schema = Schema.parse({"label": label, "header": header, **values}, str(source.path))
    if overrides.missing:
        require_table(schema)
    return schema, notes
