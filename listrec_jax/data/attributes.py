"""Sets the attributes of added and edited lists. An attribute is one text per list; "" is missing."""

import dataclasses
from collections.abc import Collection, Mapping

import pyarrow as pa

from listrec_jax.data.dataset import Catalog
from listrec_jax.data.ids import normalize_id
from listrec_jax.errors import ListrecError


def check_attribute_name(
    name: object, known_names: Collection[str], argument: str, kind: str = "list"
) -> None:
    """Raises `ListrecError` unless `name`, a key of `argument`, is one of `known_names`."""
    if name not in known_names:
        raise ListrecError(
            f"`{argument}` has the unknown column {name!r:.80}; this run has "
            f"{', '.join(known_names) or 'none'}. Keep more columns of `{kind}s` with data.{kind}_attributes."
        )


def format_attribute(value: object, location: str) -> str:
    """Returns `value` as stored: converted to text as an id is. An error names `location`."""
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
    return {name: format_attribute(value, f"the attribute {name!r}") for name, value in values.items()}


def set_attributes(catalog: Catalog, values_by_list: Mapping[str, Mapping[str, str]]) -> Catalog:
    """Returns `catalog` with these values, and with each column padded to its possibly extended lists.

    Columns and list ids that `catalog` lacks are ignored.
    """
    attributes = {}
    for name, column in catalog.attributes.items():
        texts = column.to_pylist() + [""] * (len(catalog.lists) - len(column))
        for list_id, values in values_by_list.items():
            if name in values and (index := catalog.lists.index.get(list_id)) is not None:
                texts[index] = values[name]
        attributes[name] = pa.array(texts, pa.large_string())
    return dataclasses.replace(catalog, attributes=attributes)
