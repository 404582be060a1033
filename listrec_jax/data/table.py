"""One input table. Its accessors convert a column, and their errors name the file, line and value."""

import bisect
import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from listrec_jax.data.ids import normalize_id_array
from listrec_jax.errors import ListrecError

MISSING_FLAG = -1
_FLAG_VALUES = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "public"), 1),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "private"), 0),
    "": MISSING_FLAG,
}
_NUMBER_KEYWORDS = {"true": 1.0, "false": 0.0, **dict.fromkeys(("", "na", "n/a", "null", "\\n"), np.nan)}
_DECIMAL_COMMA = re.compile(r",(?=\d\d?$)")  # Three digits could follow a thousands separator.


@dataclasses.dataclass(frozen=True)
class Table:
    source: str  # the file, directory or argument that the table came from
    columns: pa.Table  # the selected columns, under their standard names
    header: Sequence[str] = ()  # every column name in the source
    locate_row: Callable[[int], str] | None = None  # for example "lists.csv, line 3"
    private_columns: Collection[str] = ()  # An error does not quote their values.

    def __len__(self) -> int:
        return len(self.columns)

    def get_location(self, row: int) -> str:
        return self.locate_row(row) if self.locate_row else f"{self.source}, row {row + 1}"

    def make_error(self, column: str, row: int, cause: str) -> ListrecError:
        """Returns an error that quotes the value at `row`."""
        value = self.columns[column].slice(row, 1)
        text = (
            value[0].as_py() if isinstance(value.type, pa.BaseExtensionType) else _cast_text(value)[0].as_py()
        )
        description = f"{str(text)[:80]!r} {cause}" if text else "is empty"
        description = cause if column in self.private_columns else description
        return ListrecError(f"{self.get_location(row)}: {column} {description}")

    def check_rows(self, column: str, is_invalid: np.ndarray, cause: str) -> None:
        """Raises at the first row for which `is_invalid` is true."""
        if is_invalid.any():
            raise self.make_error(column, int(is_invalid.argmax()), cause)

    def has_column(self, column: str) -> bool:
        """Returns whether the column exists and has at least one value."""
        return column in self.columns.column_names and bool(self.find_values(column).any())

    def find_values(self, column: str) -> np.ndarray:
        """Returns [rows] whether the column has a value."""
        values = self.columns[column]
        if _is_text_type(values.type):
            return np.asarray(pc.not_equal(values, "").fill_null(False))
        return ~np.asarray(pc.is_null(values, nan_is_null=True))

    def take_rows(self, rows: np.ndarray) -> "Table":
        return Table(
            self.source, self.columns.take(rows), self.header, lambda row: self.get_location(int(rows[row]))
        )

    def get_text(self, column: str) -> pa.ChunkedArray:
        """Returns the column as text. A missing value or column is the empty string."""
        if column not in self.columns.column_names:
            return pa.chunked_array([pa.repeat("", len(self))])
        try:
            return _cast_text(self.columns[column])
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            value_type = self.columns[column].type
            raise ListrecError(f"{self.source}: {column} holds {value_type}, not UTF-8 text") from error

    def get_ids(self, column: str, *, optional: bool = False) -> pa.DictionaryArray:
        """Returns normalized ids. A missing id is an error or, if `optional`, the empty string."""
        values = self.columns[column] if column in self.columns.column_names else self.get_text(column)
        try:
            distinct_values, indices = _encode_values(values)
            ids = normalize_id_array(distinct_values)
        except pa.ArrowNotImplementedError as error:
            raise ListrecError(f"{self.source}: {column} holds {values.type}, not ids") from error
        except ListrecError as error:
            raise ListrecError(f"{self.source}, column {column}: {error}") from error
        if ids.null_count and not optional:
            self.check_rows(column, np.asarray(ids.is_null().take(indices)), "is an empty id")
        return pa.DictionaryArray.from_arrays(indices, ids.fill_null(""), safe=False)

    def get_numbers(self, column: str, *, optional: bool = False) -> np.ndarray:
        """Returns finite floats. A missing value is an error or, if `optional`, NaN."""
        values = self.columns[column]
        if optional and _is_text_type(values.type):
            values = pc.if_else(pc.equal(values, ""), None, values)
        try:
            numbers = values.cast(pa.float64(), safe=False).to_numpy()
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            text = self.get_text(column).dictionary_encode().combine_chunks()
            numbers = np.array([_parse_number(value) for value in text.dictionary.to_pylist()])[text.indices]
        self.check_rows(column, np.isinf(numbers) if optional else ~np.isfinite(numbers), "is not a number")
        return numbers

    def get_codes(self, column: str, codes: Mapping[str, int]) -> np.ndarray:
        """Returns the code of each row's keyword, ignoring case and surrounding whitespace."""
        keywords = self.get_text(column).dictionary_encode().combine_chunks()
        distinct_keywords = pc.utf8_lower(pc.utf8_trim_whitespace(keywords.dictionary))
        matches = pc.index_in(distinct_keywords, pa.array(list(codes))).fill_null(-1)
        row_matches = matches.take(keywords.indices).to_numpy()
        self.check_rows(column, row_matches < 0, f"is not one of {', '.join(filter(None, codes))}")
        return np.array(list(codes.values()), np.int8)[row_matches]

    def get_flags(self, column: str) -> np.ndarray:
        """Returns 1 for true, 0 for false, and `MISSING_FLAG` for a missing value or column."""
        return self.get_codes(column, _FLAG_VALUES)


def _is_text_type(value_type: pa.DataType) -> bool:
    return value_type in (pa.string(), pa.large_string())


def concatenate_tables(source: str, tables: Sequence[Table]) -> Table:
    """Returns the rows of all `tables`. A column that one of them lacks is missing in its rows."""
    try:
        columns = pa.concat_tables([table.columns for table in tables], promote_options="permissive")
    except pa.ArrowException as error:
        raise ListrecError(f"{source}: the files have incompatible column types: {error}") from error
    first_rows = list(itertools.accumulate(map(len, tables), initial=0))

    def locate_row(row: int) -> str:
        index = bisect.bisect_right(first_rows, row) - 1
        return tables[index].get_location(row - first_rows[index])

    header = list(dict.fromkeys(name for table in tables for name in table.header))
    return Table(source, columns, header, locate_row)


def _parse_number(text: str) -> float:
    """Accepts what Arrow's cast does not, such as `4,5`. Returns NaN if missing, and infinity if invalid."""
    text = text.strip().lower().replace("\N{MINUS SIGN}", "-")
    if text in _NUMBER_KEYWORDS:
        return _NUMBER_KEYWORDS[text]
    try:
        return float(_DECIMAL_COMMA.sub(".", text))
    except ValueError:
        return np.inf


def _cast_text(values: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
    return values.cast(pa.string()).fill_null("")


def _encode_values(values: pa.ChunkedArray) -> tuple[pa.Array, pa.Int32Array]:
    """Returns the distinct values, a null among them, and each row's index into them."""
    value_type = values.type
    if isinstance(value_type, pa.BaseExtensionType):
        distinct_values, indices = _encode_values(values.cast(value_type.storage_type))
        return value_type.wrap_array(distinct_values), indices
    if pa.types.is_null(value_type):
        values = values.cast(pa.string())
    encoded = values.dictionary_encode(null_encoding="encode").combine_chunks()
    return encoded.dictionary, encoded.indices
