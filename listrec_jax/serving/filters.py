"""Encodes the arguments that refer to attributes: `where`, `max_per` and `attributes`."""

import numbers
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_list_like

from listrec_jax._internal import csr
from listrec_jax.data.attributes import check_attribute_name, format_attribute, format_value
from listrec_jax.data.categories import split_values
from listrec_jax.data.dataset import Catalog
from listrec_jax.data.features import Attributes, hash_attributes
from listrec_jax.errors import ListrecError
from listrec_jax.retrieval.caps import Cap
from listrec_jax.serving.request import MaxPer, Where


def encode_where(catalog: Catalog, where: Where) -> tuple[np.ndarray, int]:
    """Returns [lists] whether each list matches `where`, and the number of values that no list has."""
    is_match, unknown_count = np.ones(len(catalog.lists), bool), 0
    for column, values in _check_columns(catalog, where, "where").items():
        if isinstance(values, Mapping | pd.DataFrame):
            raise ListrecError(f"`where[{column!r}]` must be a value or a list of values, got {values!r:.80}")
        is_accepted = np.zeros(len(catalog.lists), bool)
        for value in values if isinstance(values, Iterable) and is_list_like(values) else [values]:
            is_accepted |= (has_value := _find_lists(catalog, column, value))
            unknown_count += not has_value.any()
        is_match &= is_accepted
    return is_match, unknown_count


def encode_max_per(catalog: Catalog, max_per: MaxPer) -> tuple[Cap, ...]:
    caps: list[Cap] = []
    for column, limit in _check_columns(catalog, max_per, "max_per").items():
        if isinstance(limit, bool) or not isinstance(limit, numbers.Integral) or limit < 1:
            raise ListrecError(f"`max_per[{column!r}]` must be an integer of at least 1, got {limit!r:.80}")
        caps.append(Cap(catalog.categories[column], min(int(limit), len(catalog.lists))))
    return tuple(caps)


def encode_user_attributes(catalog: Catalog, values: Mapping[str, object]) -> Attributes:
    """Returns one row."""
    if not isinstance(values, Mapping):
        raise ListrecError(f"`attributes` must be a dict keyed by column name, got a {type(values).__name__}")
    for name in values:
        check_attribute_name(name, catalog.profiles.attributes, "attributes", "user")
    return hash_attributes(
        {name: pa.array([format_attribute(value, name)]) for name, value in values.items()}
    )


def _check_columns[Value](
    catalog: Catalog, mapping: Mapping[str, Value] | None, argument: str
) -> Mapping[str, Value]:
    if mapping is None:
        return {}
    if not isinstance(mapping, Mapping):
        raise ListrecError(f"`{argument}` must be a dict keyed by column name, got {mapping!r:.80}")
    for column in mapping:
        check_attribute_name(column, catalog.categories, argument, catalog.task.target)
    return mapping


def _find_lists(catalog: Catalog, column: str, value: object) -> np.ndarray:
    """Returns [lists] whether each has `value`. Text with several values selects the lists that have all."""
    categories = catalog.categories[column]
    text = format_value(value, f"each value of `where[{column!r}]`")
    if column not in catalog.attributes and text:
        user_index = catalog.users.find_index(text)
        return categories.find_members([] if user_index is None else [user_index])
    if not (texts := split_values(text)):
        return csr.count_per_row(categories.memberships) == 0
    return np.all([categories.find_members(categories.find_codes(value, text)) for text in texts], axis=0)
