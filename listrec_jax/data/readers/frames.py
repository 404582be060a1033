"""Reads a table from a pandas or Polars frame, an Arrow table, or a dict of columns."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from listrec_jax.data.readers.cells import convert_objects, flatten_table
from listrec_jax.data.readers.columns import ColumnSpec
from listrec_jax.data.table import Table
from listrec_jax.errors import ListrecError

type _Column = Any  # a list, or an array or series of NumPy, pandas, Arrow or Polars, which is optional

# The results of `infer_dtype` for which Arrow's own conversion changes no value.
_UNIFORM_TYPES = ("string", "integer", "boolean", "datetime")


def read_frame(frame: object, spec: ColumnSpec, source: str) -> Table:
    """Returns the columns of `frame` that `spec` selects. A named pandas index counts as a column."""
    try:
        header, all_columns = _split_columns(frame)
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise ListrecError(
            f"{source} must be a data frame or a dict of columns, got {type(frame).__name__}: {error}"
        ) from error
    columns = {}
    for column, index in spec.select_columns(header, source).items():
        try:
            columns[column] = convert_column(all_columns[index], column, source)
        except ListrecError:
            raise
        except (TypeError, ValueError, pa.ArrowException) as error:
            raise ListrecError(f"{source}: the column {header[index]!r} cannot be read: {error}") from error
    return flatten_table(Table(source, pa.table(columns), header), spec)


def _split_columns(frame: object) -> tuple[list[str], Sequence[_Column]]:
    """Returns the column names and the unconverted columns, so that an unused column cannot fail."""
    if isinstance(frame, Mapping):
        if not any(isinstance(values, pd.Series | Mapping) for values in frame.values()):
            return [str(name) for name in frame], _broadcast_columns(list(frame.values()))
        frame = pd.DataFrame(frame)  # It aligns the columns by index.
    if isinstance(frame, pd.DataFrame):
        index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
        columns = [values for _, values in frame.items()]
        index_levels = [frame.index.get_level_values(name) for name in index_names]
        return [str(name) for name in (*frame.columns, *index_names)], columns + index_levels
    if hasattr(frame, "collect_schema") and hasattr(frame, "lazy"):  # Polars, eager or lazy
        collected = frame.lazy().collect()
        return collected.columns, collected.get_columns()
    table = pa.table(frame)
    return table.column_names, table.columns


def _broadcast_columns(values_by_column: Sequence[_Column]) -> list[_Column]:
    """Repeats each scalar. Unlike `pd.DataFrame`, it does not convert integers with a gap to floats."""
    columns = [list(values) if isinstance(values, Iterator) else values for values in values_by_column]
    lengths = {len(values) for values in columns if pd.api.types.is_list_like(values)}
    if len(lengths) != 1:
        raise ValueError(f"the columns must have one length, got {sorted(lengths)}")
    return [values if pd.api.types.is_list_like(values) else [values] * max(lengths) for values in columns]


def convert_column(values: _Column, column: str, source: str) -> pa.Array | pa.ChunkedArray:
    # Arrow would read a Polars series of Python objects as their addresses.
    if isinstance(values, Sequence) or str(getattr(values, "dtype", None)) == "Object":
        values = pd.Series(list(values), dtype=object)
    if isinstance(values, pa.Array):
        return values
    if hasattr(values, "__arrow_c_stream__") and not isinstance(values, pd.Series):
        return pa.chunked_array(values)
    if isinstance(values, np.ndarray) and values.dtype.kind in "OSU":
        values = pd.Series(values, dtype=object)
    series = pd.Series(values)
    dtype = series.dtype.categories.dtype if isinstance(series.dtype, pd.CategoricalDtype) else series.dtype
    has_objects = dtype == np.dtype(object) or isinstance(dtype, pd.PeriodDtype)
    if not has_objects or pd.api.types.infer_dtype(series) in _UNIFORM_TYPES:
        # `convert_objects` handles integers beyond 64 bits, and reports the row of invalid text.
        with contextlib.suppress(OverflowError, UnicodeError, pa.ArrowException):
            return pa.array(series)
    return convert_objects(column, series.tolist(), lambda row: f"{source}, row {row + 1}")
