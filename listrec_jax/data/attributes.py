"""Converts attributes to their stored form: one text with `VALUE_SEPARATOR` between the values."""

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa

from listrec_jax.data.categories import VALUE_SEPARATOR
from listrec_jax.data.ids import normalize_id
from listrec_jax.data.table import Table
from listrec_jax.errors import ListrecError

# The setting that keeps further columns of each table.
ATTRIBUTE_SETTINGS = {
    "lists": "list_attributes",
    "items": "item_attributes",
    "users": "user_attributes",
    "impressions": "context",
}

type AttributeNames = Mapping[str, Sequence[str]]
"""By table, the further columns to keep."""

_ARRAY_TEXT = re.compile(r"""\[\s*(['"].*['"]|-?[\d.]+(,\s*-?[\d.]+)*)?\s*\]|\{[^:]*\}""")
_ARRAY_ELEMENT = re.compile(r""""([^"]*)"|'([^']*)'(?=\s|,|$)|([^,\s][^,]*)""")


def check_attribute_name(
    name: object, known_names: Collection[str], argument: str, kind: str = "list"
) -> None:
    """Raises `ListrecError` unless `name`, a key of `argument`, is one of `known_names`."""
    if name not in known_names:
        raise ListrecError(
            f"`{argument}` has the unknown column {name!r:.80}; this run has "
            f"{', '.join(known_names) or 'none'}. Keep more columns of `{kind}s` with data.{kind}_attributes."
        )


def format_attribute(values: object, name: str) -> str:
    """Returns one value, or a collection of them, as stored."""
    values = values if isinstance(values, list | tuple | np.ndarray) else [values]
    texts = (format_value(value, f"each value of the attribute {name!r}") for value in values)
    return VALUE_SEPARATOR.join(filter(None, texts))


def format_value(value: object, location: str) -> str:
    """Returns `value` converted to text as an id is. An error names `location`."""
    try:
        return normalize_id(value) or ""
    except ListrecError as error:
        raise ListrecError(
            f"{location} must be one text, number, boolean or date, like an id: {error}"
        ) from error


def parse_attributes(names: Collection[str], values: Mapping[str, object]) -> dict[str, str]:
    """Returns the attributes of one list as text. Each key of `values` must be one of `names`.

    >>> parse_attributes(["year", "free", "genre"], {"year": 2020.0, "free": True, "genre": None})
    {'year': '2020', 'free': 'true', 'genre': ''}
    """
    if not isinstance(values, Mapping):
        raise ListrecError(f"each value of `attributes` must map columns to values, got {values!r:.80}")
    for name in values:
        check_attribute_name(name, names, "attributes")
    return {name: format_attribute(value, name) for name, value in values.items()}


def read_attribute(table: Table, column: str, separator: str | None = None) -> pa.Array:
    """Returns a column as stored. A cell may hold an array as JSON, Python or PostgreSQL writes one.

    Args:
        separator: The value of `data.attribute_separator`.
    """
    cells = table.get_ids(column, optional=True)
    values_by_cell = [
        _split_cell(text, separator or VALUE_SEPARATOR) for text in cells.dictionary.to_pylist()
    ]
    if separator is None:
        known_values = {value.strip() for values in values_by_cell for value in values}
        for other in ",;":
            is_joined = [_joins_known_values(values, other, known_values) for values in values_by_cell]
            table.check_rows(
                column,
                np.array(is_joined, bool)[cells.indices.to_numpy()],
                f"seems to be several values; set data.attribute_separator={other!r} if so, or else '|'",
            )
    texts = [format_attribute(values, column) for values in values_by_cell]
    return pa.array(texts, pa.large_string()).take(cells.indices)


def _split_cell(text: str, separator: str) -> list[str]:
    if _ARRAY_TEXT.fullmatch(text):
        return [next(filter(None, groups), "") for groups in _ARRAY_ELEMENT.findall(text[1:-1])]
    return text.split(separator)


def _joins_known_values(values: list[str], separator: str, known_values: set[str]) -> bool:
    fields = [field.strip() for field in values[0].split(separator)] if len(values) == 1 else []
    return len(fields) > 1 and known_values.issuperset(fields) and not all(map(str.isdecimal, fields))
