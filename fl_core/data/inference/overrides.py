"""The sponsor's overrides of schema inference."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from fl_common.settings import Settings
from fl_core.data.missing_markers import parse_markers
from fl_core.data.schema import normalise_column_name


def _split_names(value: object) -> object:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


class SchemaOverrides(Settings):
    """The options of `init` and `simulate` for own data. What is None is inferred."""

    label: str | None = Field(default=None, coerce_numbers_to_str=True)
    columns: Annotated[tuple[str, ...], BeforeValidator(_split_names)] | None = None
    text: str | None = None
    regression: bool | None = None
    image_size: int | None = Field(default=None, ge=1, le=1024)
    disclose: Annotated[tuple[str, ...], BeforeValidator(_split_names)] | None = None
    """Columns to keep whatever they look like, and whose values the schema lists in plain text."""
    missing: Annotated[tuple[str, ...], BeforeValidator(parse_markers)] | None = None
    """Further missing-value markers, which the schema lists for all parties."""

    def is_disclosed(self, column: str) -> bool:
        """Return whether `disclose` lists `column`."""
        return normalise_column_name(column) in map(normalise_column_name, self.disclose or ())
