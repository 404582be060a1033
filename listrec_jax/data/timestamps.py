"""Converts a timestamp column to seconds since 1970. Each value is read exactly, or is an error."""

import contextlib
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from listrec_jax.data import date_text
from listrec_jax.data.date_text import MAX_YEAR, MIN_YEAR, OUT_OF_RANGE
from listrec_jax.data.table import Table
from listrec_jax.errors import ListrecError

MIN_EPOCH_SECONDS = 1e8  # March 1973. A smaller number is a counter.
_UNIT_THRESHOLDS = (1e11, 1e14, 1e17)  # Above each, the unit is milliseconds, microseconds, nanoseconds.
_COMPACT_FORMATS = {"%Y%m%d": 1e4, "%Y%m%d%H%M": 1e8, "%Y%m%d%H%M%S": 1e10}  # with the factor of the year
_COMPACT_YEARS = (1900, 2200)
_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?([eE][+-]?\d+)?")


def parse_timestamps(table: Table, column: str) -> np.ndarray:
    """Returns seconds since 1970, or the values of a counter. A time without a zone is in UTC."""
    values = table.columns[column]
    if pa.types.is_date(values.type):
        values = values.cast(pa.timestamp("ms"))
    if pa.types.is_timestamp(values.type):
        years = pc.year(values.cast(pa.timestamp(values.type.unit))).fill_null(0).to_numpy()
        table.check_rows(column, (years < MIN_YEAR) | (years > MAX_YEAR), OUT_OF_RANGE)
        return _convert_to_seconds(values)
    if pa.types.is_temporal(values.type) or pa.types.is_boolean(values.type):
        raise ListrecError(f"{table.source}: {column} holds {values.type}, not dates, datetimes or numbers")
    text = table.get_text(column) if not pa.types.is_primitive(values.type) else None
    if text is None or _NUMBER.fullmatch(text[0].as_py().strip()):
        return _parse_numbers(table, column)
    return _convert_to_seconds(_parse_iso_text(text) or date_text.parse_column(table, column))


def _convert_to_seconds(timestamps: pa.Array | pa.ChunkedArray) -> np.ndarray:
    durations = timestamps.cast(pa.int64()).to_numpy().view(f"timedelta64[{timestamps.type.unit}]")
    return np.array(pd.TimedeltaIndex(durations).total_seconds())


def _parse_iso_text(text: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """The fast path: ISO 8601 with a zone in every row or in none. Returns None for other text."""
    bounds = pc.min_max(text).as_py()
    if str(MIN_YEAR) <= bounds["min"] and bounds["max"] < str(MAX_YEAR + 1):
        for timestamp_type in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
            with contextlib.suppress(pa.ArrowInvalid):
                text[:1].cast(timestamp_type)  # A cast that fails in every row is slow.
                return text.cast(timestamp_type)
    return None


def _parse_numbers(table: Table, column: str) -> np.ndarray:
    numbers = table.get_numbers(column)
    is_epoch = numbers >= MIN_EPOCH_SECONDS
    for date_format, year_factor in _COMPACT_FORMATS.items():
        is_compact = (numbers > _COMPACT_YEARS[0] * year_factor) & (numbers < _COMPACT_YEARS[1] * year_factor)
        if not is_compact.any() or not (is_compact | is_epoch).all():
            continue
        digits = pa.array(numbers[is_compact].astype(np.int64)).cast(pa.string())
        dates = pd.to_datetime(digits.to_pandas(), format=date_format, errors="coerce")
        is_date = is_compact.copy()
        is_date[is_compact] = dates.notna() & (numbers[is_compact] % 1 == 0)
        # About 4% of the numbers in this range are dates by chance, so a counter does not reach half.
        if 2 * is_date.sum() >= is_compact.sum():
            table.check_rows(
                column, ~is_date, f"is not a date in the format {date_format}, as other rows are"
            )
            return _convert_to_seconds(pa.array(dates))

    unit = np.searchsorted(_UNIT_THRESHOLDS, np.median(numbers))
    has_other_unit = is_epoch & (np.searchsorted(_UNIT_THRESHOLDS, numbers) != unit)
    unit_name = ("seconds", "milliseconds", "microseconds", "nanoseconds")[unit]
    table.check_rows(column, has_other_unit, f"is not in {unit_name} since 1970, as other rows are")
    return numbers / 1000.0**unit
