"""Parses dates and times written as text. No field is defaulted, and no field order is guessed."""

import contextlib
import dataclasses
import datetime
import functools
import re
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from listrec_jax.data.table import Table

# The range of 64-bit nanoseconds. Dates outside it, such as 9999-12-31, are placeholders.
MIN_YEAR, MAX_YEAR = 1678, 2261
OUT_OF_RANGE = f"is outside the years {MIN_YEAR} to {MAX_YEAR}"
_INVALID = "is not a date in a supported format; write it as 2024-01-31 or 2024-01-31T21:15:00+02:00"

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_FIELD_ORDERS = ("day", "month", "year")  # Each is named after its first field.
_EPOCH = datetime.date(1970, 1, 1)
_CENTURY_PIVOT = 69  # As in POSIX, the two-digit years are 1969 to 2068.

# The patterns match lowercase text.
_CLOCK_SUFFIX = r"""
    (?:\s?(?P<meridiem>[ap])\.?\s?m\b\.?)?
    (?:\s?(?:z|utc?|gmt)\b)?
    (?:\s?(?P<offset>[+-]\d\d?(?::?\d\d)?)(?!\d)
       (?:\s[a-z]+\b|\s[+-]\d+$|\s?\(.*\)|\[.*\])?  # a zone name, which the offset makes redundant
    )?"""
_CLOCK = re.compile(
    r"""(?<![\d+-])(?P<hour>\d\d?)
    (?::(?P<minute>\d\d?)(?::(?P<second>\d\d?)(?:[.,](?P<fraction>\d+))?)?(?!\d)|(?=\s?[ap]\.?\s?m\b))"""
    + _CLOCK_SUFFIX,
    re.VERBOSE,
)
_ISO_BASIC_CLOCK = re.compile(
    r"""(?:(?<=^\d{8}[t\s])|(?<=^\d{4}-\d\d-\d\d[t\s]))
    (?P<hour>\d\d)(?:(?P<minute>\d\d)(?:(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?)?"""
    + _CLOCK_SUFFIX,
    re.VERBOSE,
)
_FILLER = re.compile(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|\b(at|of)\b|(?<=\d)(st|nd|rd|th|t)\b")
_SEPARATORS = re.compile(r"[\s,./:_年月日-]+")


class _InvalidTimeError(Exception):
    """Its message is the cause."""


@dataclasses.dataclass(frozen=True)
class _DateCandidates:
    row: int  # the first row that has this text
    shape: str  # Dates of one shape, such as 0/0/0000, must have one field order.
    dates: Mapping[str, datetime.date]  # by each field order that gives a valid date


def parse_column(table: Table, column: str) -> pa.TimestampArray:
    """Returns the times of a text column in UTC."""
    candidates: dict[str, _DateCandidates] = {}
    date_texts, clock_times = [], []
    encoded = table.get_text(column).dictionary_encode().combine_chunks()
    indices = encoded.indices.to_numpy()
    first_rows = np.unique(indices, return_index=True)[1].tolist()
    for row, text in zip(first_rows, encoded.dictionary.to_pylist(), strict=True):
        try:
            date_text, nanoseconds = _split_clock(text.strip().lower())
            if date_text not in candidates:
                candidates[date_text] = _parse_date(date_text, row)
        except _InvalidTimeError as error:
            raise table.make_error(column, row, str(error)) from None
        date_texts.append(date_text)
        clock_times.append(nanoseconds)

    field_orders = _resolve_field_orders(table, column, list(candidates.values()))
    days = {text: (date.dates[field_orders[date.shape]] - _EPOCH).days for text, date in candidates.items()}
    midnights = np.array([days[text] for text in date_texts]) * (86_400 * 10**9)
    return pa.array((midnights + np.array(clock_times))[indices], pa.timestamp("ns"))


def _split_clock(text: str) -> tuple[str, int]:
    """Returns the text without its time of day, and the nanoseconds from that date's midnight in UTC."""
    clock = _CLOCK.search(text) or _ISO_BASIC_CLOCK.search(text)
    if clock is None:
        return text, 0
    hour, minute, second = int(clock["hour"]), int(clock["minute"] or 0), int(clock["second"] or 0)
    if hour > (12 if clock["meridiem"] else 23) or minute > 59 or second > 59:
        raise _InvalidTimeError("has an invalid time of day")
    if clock["meridiem"]:
        hour = hour % 12 + (12 if clock["meridiem"] == "p" else 0)
    seconds = 3600 * hour + 60 * minute + second - _parse_offset(clock["offset"])
    nanoseconds = int((clock["fraction"] or "")[:9].ljust(9, "0"))
    return f"{text[: clock.start()]} {text[clock.end() :]}", seconds * 10**9 + nanoseconds


@functools.cache
def _parse_offset(offset: str | None) -> int:
    """Returns the seconds east of UTC for an offset such as `+2`, `-0530` or `+02:00`."""
    if offset is None:
        return 0
    digits = offset[1:].replace(":", "")
    hours, minutes = divmod(int(digits), 100) if len(digits) > 2 else (int(digits), 0)
    if hours > 14 or minutes > 59:
        raise _InvalidTimeError("has an invalid UTC offset")
    return (3600 * hours + 60 * minutes) * (-1 if offset[0] == "-" else 1)


def _parse_date(text: str, row: int) -> _DateCandidates:
    text = _FILLER.sub(" ", text).strip()
    dates = {}
    for field_order, (year, month, day) in _list_field_assignments(text).items():
        if len(year) not in (2, 4) or len(day) > 2 or not (year + month + day).isdecimal():
            continue
        century = 0 if len(year) == 4 else 1900 if int(year) >= _CENTURY_PIVOT else 2000
        with contextlib.suppress(ValueError, OverflowError):
            dates[field_order] = datetime.date(century + int(year), int(month), int(day))
    if not dates:
        raise _InvalidTimeError(_INVALID)
    if not all(MIN_YEAR <= date.year <= MAX_YEAR for date in dates.values()):
        raise _InvalidTimeError(OUT_OF_RANGE)
    shape = re.sub(r"\d+", lambda digits: "0000" if len(digits[0]) > 2 else "0", text).strip(" ,")
    return _DateCandidates(row, shape, dates)


def _list_field_assignments(text: str) -> dict[str, tuple[str, str, str]]:
    """Returns (year, month, day) for each field order that the form of `text` allows."""
    if match := re.fullmatch(r"(\d{4})(\d\d)(\d\d)|(\d{4})-(\d\d)", text):
        fields = [*filter(None, match.groups()), "1"][:3]  # ISO 8601 allows a month without a day.
    else:
        spaced_text = re.sub(r"[a-z]+", r" \g<0> ", text)
        fields = list(filter(None, _SEPARATORS.split(spaced_text)))
    if len(fields) != 3:
        return {}
    for index, field in enumerate(fields):
        if month := _find_month(field):
            first, last = fields[:index] + fields[index + 1 :]
            return {"year": (first, month, last)} if len(first) == 4 else {"day": (last, month, first)}
    first, middle, last = fields
    if len(first) == 4:
        return {"year": (first, middle, last)}
    assignments = {"day": (last, middle, first), "month": (last, first, middle)}
    if len(first) == len(middle) == len(last):
        assignments["year"] = (first, middle, last)
    return assignments


def _find_month(name: str) -> str | None:
    """Returns the number of an English month name or abbreviation."""
    numbers = (str(number) for number, month in enumerate(_MONTHS, 1) if month.startswith(name))
    return next(numbers, None) if len(name) >= 3 else None


def _resolve_field_orders(table: Table, column: str, candidates: list[_DateCandidates]) -> dict[str, str]:
    """Returns the field order of each shape. Raises if no order fits all its rows, or if several do."""
    field_orders: defaultdict[str, list[str]] = defaultdict(lambda: list(_FIELD_ORDERS))
    for date in candidates:
        remaining = [order for order in field_orders[date.shape] if order in date.dates]
        if not remaining:
            own_order, other_order = next(iter(date.dates)), field_orders[date.shape][0]
            cause = f"has the {own_order} first, but other rows have the {other_order} first"
            raise table.make_error(column, date.row, cause)
        field_orders[date.shape] = remaining
    for date in candidates:
        first_order, *other_orders = field_orders[date.shape]
        for order in other_orders:
            if date.dates[order] != date.dates[first_order]:
                cause = f"could have its {first_order} and {order} swapped; write it as 2024-01-31"
                raise table.make_error(column, date.row, cause)
    return {shape: orders[0] for shape, orders in field_orders.items()}
