"""Checks across tables, for input that would otherwise be read without error and give wrong results."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from listrec_jax.data.indexing import IdColumns
from listrec_jax.data.table import Table
from listrec_jax.data.timestamps import MIN_EPOCH_SECONDS
from listrec_jax.errors import ListrecError

# The two tables of each pair must have an id in common.
_JOINED_TABLES = {
    "user_id": [("user_items", "user_lists")],
    "item_id": [("list_items", "user_items"), ("list_items", "items")],
    "list_id": [("list_items", "user_lists"), ("list_items", "lists"), ("list_items", "impressions")],
}
_USER_TABLES = ("user_items", "user_lists", "impressions")
_CORRUPT_ID_CAUSES = {
    r"\d(\.\d+|,\d+)?[eE]\+\d\d": "is a number in scientific notation, which loses digits; save ids as text",
    r"#(NAME\?|REF!|VALUE!)": "is a spreadsheet's error value, not an id",
    r"""\[\s*(['"].*['"]|\d+([,\s]+\d+)+)\s*\]""": "is a list written as text; give each element its own row",
}
_SPREADSHEET_DATE = re.compile(r"\d\d?-[A-Z][a-z]{2}(-\d\d)?|[A-Z][a-z]{2}-\d\d|\d\d?/\d\d?/\d{4}")
_SPREADSHEET_DIGITS = 15  # A spreadsheet replaces further digits with zeros.


def needs_list_items(names: Collection[str]) -> bool:
    """Returns whether no task can use the tables `names`. `task_mapping` checks what one task needs."""
    if "list_items" in names or "impressions" in names:
        return False
    return "user_items" not in names or "user_lists" in names or "lists" in names


def check_required_tables(tables: Mapping[str, Table]) -> None:
    if needs_list_items(tables):
        raise ListrecError("the data has no list_items rows, so there are no lists to recommend")


def check_ids(tables: Mapping[str, Table], kind: str, columns: IdColumns) -> None:
    """Raises if the ids of `kind` (`user_id`, `item_id` or `list_id`) do not join the tables correctly."""
    _check_corrupt_ids(tables, columns)
    _check_spellings(tables, columns)
    if (described_table := f"{kind.removesuffix('_id')}s") in tables and kind != "user_id":
        _check_private_ids(tables, columns, described_table)
    for first_name, second_name in _JOINED_TABLES[kind]:
        if {first_name, second_name} <= columns.codes.keys():
            _check_shared_ids(tables, columns, first_name, second_name)
    if described_table in tables and (kind == "user_id" or "list_items" not in tables):
        for other_name in [name for name in _USER_TABLES if name in columns.codes][:1]:
            _check_shared_ids(tables, columns, other_name, described_table)


def check_timestamp_units(times_by_table: Mapping[str, np.ndarray | None]) -> None:
    """Raises if one table has dates and another has counters."""
    table_by_scale = {
        bool(np.median(times[np.isfinite(times)]) < MIN_EPOCH_SECONDS): name
        for name, times in times_by_table.items()
        if times is not None and len(times)
    }
    if len(table_by_scale) > 1:
        raise ListrecError(
            f"the timestamps of {' and '.join(table_by_scale.values())} are on different scales (dates in "
            "one, counters or spreadsheet day numbers in the other), so no one cutoff can split both; "
            "write both as dates"
        )


def _make_id_error(tables: Mapping[str, Table], columns: IdColumns, code: int, cause: str) -> ListrecError:
    name = next(name for name, is_present in columns.is_in_table.items() if is_present[code])
    return tables[name].make_error(columns.column_names[name], columns.find_first_row(name, code), cause)


def _make_mismatch_error(
    tables: Mapping[str, Table], columns: IdColumns, code: int, other_code: int
) -> ListrecError:
    other_name = next(name for name, is_present in columns.is_in_table.items() if is_present[other_code])
    cause = (
        f"does not match {columns.distinct_ids[other_code].as_py()!r} in {tables[other_name].source}, but "
        "seems to be that id after a conversion to a number; save ids as text, the same in every table"
    )
    return _make_id_error(tables, columns, code, cause)


def _check_corrupt_ids(tables: Mapping[str, Table], columns: IdColumns) -> None:
    codes = pc.indices_nonzero(pc.invert(pc.ascii_is_alnum(columns.distinct_ids)))
    ids = columns.distinct_ids.take(codes)
    for pattern, cause in _CORRUPT_ID_CAUSES.items():
        if corrupt_codes := codes.filter(pc.match_substring_regex(ids, f"^{pattern}$")):
            raise _make_id_error(tables, columns, corrupt_codes[0].as_py(), cause)


def _check_spellings(tables: Mapping[str, Table], columns: IdColumns) -> None:
    """Raises for spellings such as `007` and `7` in different tables, unless one table has both."""
    keys = _remove_number_formatting(columns.distinct_ids)
    if keys.equals(columns.distinct_ids):
        return
    key_indices = keys.dictionary_encode().indices.to_numpy()
    codes_by_key = defaultdict(list)
    for code in np.flatnonzero(np.bincount(key_indices)[key_indices] > 1).tolist():
        codes_by_key[key_indices[code]].append(code)
    for codes in codes_by_key.values():
        for other_code, code in itertools.combinations(codes, 2):
            if not any(
                is_present[code] and is_present[other_code] for is_present in columns.is_in_table.values()
            ):
                raise _make_mismatch_error(tables, columns, code, other_code)


def _remove_number_formatting(ids: pa.StringArray) -> pa.StringArray:
    """Returns the ids that are whole numbers without padding, an apostrophe, leading zeros or `.0`."""
    numbers = pc.ascii_ltrim(pc.ascii_rtrim(ids, " "), " '")
    has_fraction = pc.ends_with(numbers, ".0")
    if has_fraction.true_count:
        numbers = pc.if_else(has_fraction, pc.utf8_slice_codeunits(numbers, 0, -2), numbers)
    without_zeros = pc.ascii_lpad(pc.ascii_ltrim(numbers, "0"), 1, "0")
    return pc.if_else(pc.ascii_is_decimal(numbers), without_zeros, ids)


def _check_private_ids(tables: Mapping[str, Table], columns: IdColumns, table_name: str) -> None:
    """Raises if a spreadsheet changed the id of a private list or item, so it would be served."""
    is_used = np.zeros(len(columns.distinct_ids), bool)
    for name in columns.is_in_table.keys() & {"list_items", "user_items"}:
        is_used |= columns.is_in_table[name]
    private_codes = columns.codes[table_name][tables[table_name].get_flags("recommendable") == 0]
    unmatched_codes = private_codes[~is_used[private_codes]]
    undescribed_codes = np.flatnonzero(is_used & ~columns.is_in_table[table_name])
    if not len(unmatched_codes) or not len(undescribed_codes):
        return
    undescribed_ids = columns.distinct_ids.take(undescribed_codes).to_pylist()
    code_by_id = dict(
        zip(map(_simulate_spreadsheet, undescribed_ids), undescribed_codes.tolist(), strict=True)
    )
    for code in unmatched_codes.tolist():
        private_id = columns.distinct_ids[code].as_py()
        if (other_code := code_by_id.get(private_id.strip().casefold().replace(",", ""))) is not None:
            raise _make_mismatch_error(tables, columns, code, other_code)
        if _SPREADSHEET_DATE.fullmatch(private_id):
            cause = "is not in list_items, and seems to be an id that a spreadsheet converted to a date"
            raise _make_id_error(tables, columns, code, cause)


def _simulate_spreadsheet(text: str) -> str:
    """Returns `text` in lowercase as a spreadsheet would save it, since that also capitalizes `true`."""
    if text.isdecimal():
        digits = text.lstrip("0") or "0"
        return digits[:_SPREADSHEET_DIGITS].ljust(len(digits), "0")
    if re.fullmatch(r"\+?\d+(\.\d+)?", text):
        return f"{float(text):.{_SPREADSHEET_DIGITS}g}"
    return text.strip().casefold().replace(",", "")


def _check_shared_ids(
    tables: Mapping[str, Table], columns: IdColumns, first_name: str, second_name: str
) -> None:
    if (columns.is_in_table[first_name] & columns.is_in_table[second_name]).any():
        return
    first_id, second_id = (
        columns.distinct_ids[columns.codes[name][0]].as_py() for name in (first_name, second_name)
    )
    raise ListrecError(
        f"{tables[first_name].source} and {tables[second_name].source} have no "
        f"{columns.column_names[first_name]} in common (they start with {first_id!r} and {second_id!r}); "
        "write each id the same in both"
    )
