"""Converts ids of any type to text. Files, data frames, requests and flags all use this one conversion."""

import datetime
import decimal
import numbers
import re
import unicodedata
import urllib.parse
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from listrec_jax.errors import ListrecError

_BYTES_TYPES = (bytes, bytearray, memoryview)
_MAX_INTEGER_BITS = 2048  # Python refuses to convert a much longer integer to text.
_WHOLE_NUMBER = re.compile(r"0*(\d+?)(?:\.0*)?")
_TEXT_FORMULA = re.compile(r'="([^"]*)"')


def normalize_id(value: object) -> str | None:
    """Returns the text that identifies `value`, or None if it is missing (None, NaN, NA, NaT) or blank.

    Equal numbers give the same text whatever their type. Text is converted to Unicode form NFC, and
    `="007"`, which exports write so that a spreadsheet keeps the zeros, is `007`.

    >>> [normalize_id(value) for value in (3, 3.0, b"3", "3.0", "003", float("nan"))]
    ['3', '3', '3', '3.0', '003', None]
    """
    text = value if type(value) is str else _convert_to_text(value)
    if text and text[0] == "=" and (formula := _TEXT_FORMULA.fullmatch(text)):
        text = formula[1]
    if not text or text.isspace():
        return None
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ListrecError(f"the id {value!a} is not valid UTF-8 text") from error
    return unicodedata.normalize("NFC", text)


def normalize_ids(values: object) -> list[str]:
    """Normalizes one id, or an iterable or column of ids. A missing or blank id raises `ListrecError`.

    >>> normalize_ids("dune"), normalize_ids(np.array([1.0, 2.0]))
    (['dune'], ['1', '2'])
    """
    ids = []
    for index, value in enumerate(_iter_values(values)):
        normalized = normalize_id(value)
        if normalized is None:
            raise ListrecError(f"an id must not be missing or blank, got {value!r} at index {index}")
        ids.append(normalized)
    return ids


def normalize_id_array(values: pa.Array) -> pa.StringArray:
    """Returns `normalize_id` of each element of an Arrow array."""
    if pa.types.is_dictionary(values.type):
        return normalize_id_array(values.dictionary).take(values.indices)
    if pa.types.is_integer(values.type):
        return values.cast(pa.string())
    if values.type in (pa.string(), pa.large_string(), pa.string_view()):
        text = values.cast(pa.string())
        # Printable ASCII is already normalized, unless it is blank or a formula.
        is_blank_or_formula = pc.or_(pc.equal(pc.ascii_ltrim(text, " "), ""), pc.starts_with(text, "="))
        needs_conversion = pc.or_(pc.invert(pc.ascii_is_printable(text)), is_blank_or_formula).fill_null(
            False
        )
        if not needs_conversion.true_count:
            return text
        converted = [normalize_id(value) for value in text.filter(needs_conversion).to_pylist()]
        return pc.replace_with_mask(text, needs_conversion, pa.array(converted, pa.string()))
    # NumPy scalars keep the precision of a float32, which Python's floats would hide.
    scalars = (
        values.to_numpy(zero_copy_only=False) if pa.types.is_floating(values.type) else values.to_pylist()
    )
    return pa.array([normalize_id(value) for value in scalars], pa.string())


def strip_formatting(text: str) -> str:
    """Removes what spreadsheets, quoting and URLs add to an id, such as quotes, zeros or a final slash.

    >>> [strip_formatting(text) for text in ("007", "'7.0'", "a%20b/")]
    ['7', '7', 'a b']
    """
    stripped = urllib.parse.unquote(text).strip().strip("=\"'[]/ ")
    number = _WHOLE_NUMBER.fullmatch(stripped)
    return number[1] if number else stripped or text


def _iter_values(values: object) -> Iterable[object]:
    if isinstance(values, list | tuple):
        return values
    if hasattr(values, "columns"):
        raise ListrecError(
            f"expected ids, got a data frame ({type(values).__name__}); pass one of its columns"
        )
    if isinstance(values, (str, pa.Scalar, *_BYTES_TYPES)) or not isinstance(values, Iterable):
        return [values]
    if isinstance(getattr(values, "dtype", None), pd.ArrowDtype):
        return _iter_values(pa.array(values))
    if isinstance(values, pa.ChunkedArray):
        return _iter_values(values.combine_chunks())
    if isinstance(values, pa.Array):
        return normalize_id_array(values).to_pylist()
    if hasattr(values, "__array__"):
        array = np.atleast_1d(np.asarray(values))
        return array.tolist() if array.dtype.kind in "iuUO" else array
    return values


def _convert_to_text(value: object) -> str | None:
    if value is None or value is pd.NA or value is pd.NaT:
        return None
    match value:
        case str():
            return str.__str__(value)
        case bool() | np.bool_():
            return "true" if value else "false"
        case datetime.time() | datetime.timedelta() | np.timedelta64():
            raise ListrecError(f"a time of day or a duration cannot be an id, got {value!r}")
        case int() if value.bit_length() > _MAX_INTEGER_BITS:
            raise ListrecError(
                f"an integer id may have {_MAX_INTEGER_BITS:,} bits, got {value.bit_length():,}"
            )
        case numbers.Integral():
            return str(int(value))
        case float() | np.floating():
            return _format_float(value)
        case decimal.Decimal():
            return _format_decimal(value)
        case bytes() | bytearray() | memoryview():
            return bytes(value).decode(errors="surrogateescape")
        case datetime.datetime() | np.datetime64():
            return _format_datetime(value)
        case pa.Scalar():
            return normalize_id_array(pa.repeat(value, 1))[0].as_py()
    if getattr(value, "ndim", None) == 0 and isinstance(value, Iterable):
        return _convert_to_text(np.asarray(value)[()])
    if isinstance(value, Iterable) or type(value).__str__ is object.__str__:
        raise ListrecError(f"an id must be text, a number, a date or a UUID, got {value!r:.80}")
    return str(value)


def _format_float(value: float | np.floating) -> str | None:
    if np.isnan(value):
        return None
    precision = np.finfo(type(value))
    if abs(float(value)) >= 2 ** (precision.nmant + 1):
        raise ListrecError(
            f"the id {value} is too large for a {precision.dtype} to hold exactly, so digits may be lost; "
            "store ids as text or integers"
        )
    return np.format_float_positional(value, trim="-") if value else "0"


def _format_decimal(value: decimal.Decimal) -> str | None:
    if value.is_nan():
        return None
    text = f"{value:zf}"
    return text.rstrip("0").removesuffix(".") if "." in text else text


def _format_datetime(value: datetime.datetime | np.datetime64) -> str | None:
    """Formats in UTC, and midnight as the date alone, because pandas stores dates as datetimes."""
    timestamp = pd.Timestamp(value)
    if timestamp is pd.NaT:
        return None
    if timestamp.tzinfo is not None:
        timestamp = timestamp.tz_convert(None)
    return timestamp.isoformat(sep=" ").removesuffix(" 00:00:00")
