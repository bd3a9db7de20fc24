"""The values that stand for a missing one, such as -9: parsing a party's own, and matching them."""

import math
from collections.abc import Iterable, Sequence

from fl_common.errors import TaskError
from fl_core.data.schema import Schema, normalise_value

DeclaredMarkers = str | float | Sequence[str | float] | None
"""The value of a `missing=` option: one marker, or several."""


def parse_markers(missing: object) -> tuple[str, ...]:
    """Return the distinct keys of the markers in `missing`, a `DeclaredMarkers`.

    Raise `TaskError` if one is neither a string nor a number.
    """
    if missing is None:
        return ()
    markers = missing if isinstance(missing, list | tuple | set) else [missing]
    if not all(isinstance(m, str | int | float) and not isinstance(m, bool) for m in markers):
        raise TaskError(
            f"`missing=` takes strings or numbers, got {missing!r:.60}; pass a list such as [-9]",
            code="invalid-missing-marker",
        )
    return tuple(dict.fromkeys(normalise_value(str(marker)) for marker in markers))


def require_table(schema: Schema | None) -> Schema:
    """Return `schema`. Raise `TaskError` unless it describes a table, as markers require."""
    if not (schema and schema.table):
        raise TaskError(
            "`missing=` applies only to a task on a table; omit it, and write NaN in arrays",
            code="conflicting-options",
        )
    return schema


def add_markers(schema: Schema | None, missing: DeclaredMarkers) -> Schema | None:
    """Return a copy of `schema` that also reads the markers in `missing`, for one party's file.

    Raise `TaskError` if there are markers, and `schema` does not describe a table.
    """
    if not (markers := parse_markers(missing)):
        return schema
    schema = require_table(schema)
    return schema.model_copy(update={"missing": (*schema.missing, *markers)})


def _parse_number(key: str) -> float:
    try:
        return float(key)
    except ValueError:
        return math.nan


def find_missing_keys(keys: Iterable[str], markers: Sequence[str]) -> set[str]:
    """Return those of the normalised `keys` that are blank, or equal to one of `markers`.

    Numbers are compared by value, so the marker -9 matches `-9.000`.
    """
    texts = {"", *map(normalise_value, markers)}
    numbers = set(filter(math.isfinite, map(_parse_number, texts)))
    return {key for key in keys if key in texts or (numbers and _parse_number(key) in numbers)}
