"""Converts the cells of frames, JSON and columnar files to flat Arrow columns."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from listrec_jax.data.attributes import format_attribute
from listrec_jax.data.ids import normalize_id
from listrec_jax.data.readers.columns import ColumnSpec
from listrec_jax.data.table import Table
from listrec_jax.errors import ListrecError

_SEQUENCE_TYPES = (list, tuple, range, np.ndarray)
_TEXT_COLUMNS = ("title", "text", "description")


def convert_objects(column: str, cells: Sequence[object], locate_row: Callable[[int], str]) -> pa.Array:
    """Converts Python objects of mixed types to text, or to lists of text if any cell is a sequence."""
    convert_value = normalize_id if column.endswith("_id") else _convert_to_text
    has_sequences = any(isinstance(cell, _SEQUENCE_TYPES) for cell in cells)
    converted: list[str | list[str | None] | None] = []
    for row, cell in enumerate(cells):
        try:
            if isinstance(cell, _SEQUENCE_TYPES):
                converted.append([convert_value(value) for value in cell])
            else:
                converted.append([convert_value(cell)] if has_sequences else convert_value(cell))
        except (ListrecError, UnicodeError) as error:
            raise ListrecError(f"{locate_row(row)}: {column} is invalid: {error}") from error
    return pa.array(converted, pa.list_(pa.string()) if has_sequences else pa.string())


def flatten_table(table: Table, spec: ColumnSpec) -> Table:
    """Decodes categorical columns, and gives each element of a list cell its own row.

    Several list columns are zipped, as ids and their timestamps would be. Lists of text, and the values of
    an attribute, are joined instead.
    """
    columns = {name: _decode_column(table.columns[name]) for name in table.columns.column_names}
    list_columns = []
    for name, values in columns.items():
        if not _is_list_type(values.type):
            continue
        if name in _TEXT_COLUMNS:
            columns[name] = pc.binary_join(values.cast(pa.list_(pa.string())), " ")
        elif name in spec.attributes:
            columns[name] = pa.array(
                [format_attribute(cell, name) for cell in values.to_pylist()], pa.string()
            )
        else:
            list_columns.append(name)
    if not list_columns:
        return dataclasses.replace(table, columns=pa.table(columns))

    # An empty cell removes its row, which must not discard the row's other values.
    if not set(list_columns) & set(spec.required):
        raise ListrecError(f"{table.source}: each {list_columns[0]} must be one value, not a list")
    if "position" in columns and "position" not in list_columns:
        raise ListrecError(f"{table.source}: {list_columns[0]} holds lists, so position must hold lists too")
    if spec.keeps_empty_lists:
        columns |= {name: _fill_empty_lists(columns[name]) for name in list_columns}
    lengths = np.array([pc.list_value_length(columns[name]).fill_null(-1) for name in list_columns])
    is_invalid = (lengths < 0).any(axis=0) | (lengths != lengths[0]).any(axis=0)
    if is_invalid.any():
        raise ListrecError(
            f"{table.get_location(int(is_invalid.argmax()))}: a list in {' or '.join(list_columns)} "
            "is missing, or differs in length from another in its row"
        )
    source_rows = np.repeat(np.arange(len(table)), lengths[0])
    for name, values in columns.items():
        is_list = name in list_columns
        columns[name] = _decode_column(pc.list_flatten(values)) if is_list else values.take(source_rows)
    return Table(
        table.source, pa.table(columns), table.header, lambda row: table.get_location(int(source_rows[row]))
    )


def _fill_empty_lists(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Replaces each empty or missing list by a list of one missing value."""
    value_type = pa.large_list(values.type.value_type)
    cells = [cell or [None] for cell in values.to_pylist()]
    return pa.chunked_array([pa.array(cells, value_type)])


def _convert_to_text(value: object) -> str | None:
    if pd.api.types.is_list_like(value):
        raise ListrecError(f"expected one value, got {value!r:.80}")
    if pd.isna(value):
        return None
    encoded = value if isinstance(value, bytes) else str(value).encode()  # Encoding rejects lone surrogates.
    return encoded.decode()


def _is_list_type(value_type: pa.DataType) -> bool:
    return isinstance(value_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _decode_column(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Replaces the encodings that many of Arrow's functions do not support."""
    value_type = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
    replacements = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    plain_type = next((new for old, new in replacements.items() if old == value_type), value_type)
    if pa.types.is_dictionary(values.type):
        values = values.cast(pa.dictionary(values.type.index_type, plain_type))
    return values.cast(plain_type)
