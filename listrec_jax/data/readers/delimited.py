"""Reads CSV and TSV.

Arrow's parser is fast, but it accepts an unclosed quote and reports no line numbers. Python's parser reads
the files for which that could matter, and locates the rows that errors name.
"""

import contextlib
import csv
import dataclasses
import functools
import importlib.util
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from listrec_jax.data.readers.columns import ColumnSpec
from listrec_jax.data.readers.streams import is_compressed, iter_lines, open_binary
from listrec_jax.data.table import Table
from listrec_jax.errors import ListrecError

_SEPARATORS = ",;\t|"
_MAX_HEADER_LINE = 50
_BATCH_SIZE = 100_000
_HEADER_PADDING = ' "\ufeff'  # A concatenated export can start with its own byte order mark.
_QUOTED_FIELD = r'^"([^"]|"")*"$'
_NULL_FIELD = r"\N"  # As PostgreSQL, MySQL and Hive write a missing value.
_ESCAPE_HINT = (
    r"; if the file writes a quote as \", set data.escape=backslash, and otherwise data.escape=none"
)


def _load_csv_module() -> Any:
    """Returns a separate instance of Python's parser, since its limit on a field's size is global state."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2**31 - 1)
    return module


_csv = _load_csv_module()


@dataclasses.dataclass(frozen=True)
class _DelimitedFile:
    path: Path
    spec: ColumnSpec
    separator: str
    header: Sequence[str]
    header_line_number: int  # 0 if the file has no header
    uses_quotes: bool = True  # whether a quote can enclose separators and line breaks

    @functools.cached_property
    def header_spellings(self) -> frozenset[str]:
        """The lowercase fields that can occur in a repeated header."""
        names = (*self.header, *self.spec.columns) if self.header_line_number else ()
        lowercase_names = {name.strip(_HEADER_PADDING).lower() for name in names}
        return frozenset(
            re.sub("[ _]", gap, name) for name in lowercase_names for gap in ("", " ", "_")
        ).union(lowercase_names)


def read_header(path: Path, spec: ColumnSpec) -> Sequence[str]:
    return _find_header(path, spec).header


def read_table(path: Path, spec: ColumnSpec) -> Table:
    return _read_file(_find_header(path, spec))


def read_headerless(path: Path, columns: Sequence[str], separator: str = "\t") -> Table:
    """Reads the first columns of a file that has no header. A column named "" is skipped."""
    field_count = len(next(iter_lines(path), "").split(separator))
    header = [*columns, *[""] * (field_count - len(columns))]
    spec = ColumnSpec([column for column in columns if column], escape="none")
    return _read_file(_DelimitedFile(path, spec, separator, header, header_line_number=0))


def _find_header(path: Path, spec: ColumnSpec) -> _DelimitedFile:
    """Chooses the first line, and the separator, that name the most required columns.

    One column can also occur in a block of metadata above the header, so then the optional ones count too.
    """
    candidates = [
        _DelimitedFile(path, spec, separator, next(_parse_lines([line], separator)), line_number)
        for line_number, line in enumerate(itertools.islice(iter_lines(path), _MAX_HEADER_LINE), 1)
        for separator in _SEPARATORS
        if line.strip()
    ]
    if not candidates:
        raise ListrecError(f"{path} is empty")

    def score_candidate(file: _DelimitedFile) -> tuple[int, ...]:
        columns = spec.find_columns(file.header).keys()
        match_count = len(columns & set(spec.required))
        total_count = len(columns) if spec.skips_metadata else 0
        return match_count, total_count, -file.header_line_number, len(file.header)

    return max(candidates, key=score_candidate)


def _read_file(file: _DelimitedFile) -> Table:
    selected = file.spec.select_columns(file.header, f"{file.path}, line {file.header_line_number}")
    if file.separator == "\t" and file.spec.escape != "backslash":
        # Many TSV writers never quote. If every line is a complete row, no quote may join two of them.
        with contextlib.suppress(ListrecError):
            return _read_columns(dataclasses.replace(file, uses_quotes=False), selected)
    return _read_columns(file, selected)


def _read_columns(file: _DelimitedFile, selected: dict[str, int]) -> Table:
    all_columns = _parse_with_arrow(file) or _parse_with_python(file)
    columns = {column: pc.ascii_trim(all_columns[index], " ") for column, index in selected.items()}
    if not file.uses_quotes:
        columns = {column: _remove_quotes(values) for column, values in columns.items()}

    def locate_row(row: int) -> str:
        line_number, _ = next(itertools.islice(_iter_records(file), row, None))
        return f"{file.path}, line {line_number}"

    with_backslash = [column for column, values in columns.items() if _contains_any(values, b"\\")]
    for column in with_backslash:
        columns[column] = pc.if_else(pc.equal(columns[column], _NULL_FIELD), "", columns[column])
    table = Table(str(file.path), pa.table(columns), file.header, locate_row)
    for column in with_backslash if file.spec.escape is None else ():
        has_escape = np.asarray(pc.match_substring(columns[column], '\\"'))
        table.check_rows(column, has_escape, f"has a backslash before a quote{_ESCAPE_HINT}")
    return table


def _contains_any(values: pa.ChunkedArray, characters: bytes) -> bool:
    """Searches the raw buffers, which is much faster than a regular expression."""
    buffers = (bytes(chunk.buffers()[2]) for chunk in values.chunks)
    return any(character in buffer for buffer in buffers for character in characters)


def _remove_quotes(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Unquotes a column in which every field that has a quote is correctly quoted."""
    if not _contains_any(values, b'"'):
        return values
    is_quoted = pc.match_substring_regex(values, _QUOTED_FIELD)
    if not is_quoted.equals(pc.match_substring(values, '"')):
        return values
    unquoted = pc.replace_substring(pc.utf8_slice_codeunits(values, 1, -1), '""', '"')
    return pc.if_else(is_quoted, pc.ascii_trim(unquoted, " "), values)


def _parse_with_arrow(file: _DelimitedFile) -> list[pa.ChunkedArray] | None:
    """Returns every column without the blank rows, or None if the file needs Python's parser."""
    names = [str(index) for index in range(len(file.header))]
    quote_character = '"' if file.uses_quotes else False
    try:
        with open_binary(file.path) if is_compressed(file.path) else pa.OSFile(str(file.path)) as stream:
            table = pyarrow.csv.read_csv(
                stream,
                pyarrow.csv.ReadOptions(
                    column_names=names, skip_rows=file.header_line_number, block_size=2**22
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=file.separator, quote_char=quote_character, newlines_in_values=file.uses_quotes
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
    except pa.ArrowInvalid:
        return None
    # A backslash needs unescaping or, in a value with a quote, may have been meant to escape one.
    backslash_pattern = r"\\[^N]|\\$" if file.spec.escape == "backslash" else r'\\.*"'
    pattern = rf'[\r\n]|^ +"|{backslash_pattern}'
    for values in table.columns if file.uses_quotes else ():
        if _contains_any(values, b'\r\n"\\') and pc.any(pc.match_substring_regex(values, pattern)).as_py():
            return None

    first_fields = pc.utf8_trim_whitespace(table[0])
    is_blank = pc.equal(first_fields, "")
    if pc.any(is_blank).as_py():
        for values in table.columns[1:]:
            is_blank = pc.and_(is_blank, pc.equal(pc.utf8_trim_whitespace(values), ""))
        table = table.filter(pc.invert(is_blank))
    return None if _can_repeat_header(file, table) else table.columns


def _can_repeat_header(file: _DelimitedFile, table: pa.Table) -> bool:
    """Returns whether a row starts with a column name, and has one for each required column."""
    if not file.header_spellings:
        return False
    spellings = pa.array(file.header_spellings)

    def is_column_name(fields: pa.Array | pa.ChunkedArray) -> np.ndarray:
        return np.asarray(pc.is_in(pc.utf8_lower(pc.utf8_trim(fields, _HEADER_PADDING)), spellings))

    first_fields = table[0].unique()
    first_names = first_fields.filter(is_column_name(first_fields))
    if not first_names:
        return False
    candidates = table.filter(pc.is_in(table[0], first_names))
    name_counts = np.sum([is_column_name(fields) for fields in candidates.columns], axis=0)
    return bool((name_counts >= len(file.spec.required)).any())


def _parse_with_python(file: _DelimitedFile) -> list[pa.ChunkedArray]:
    chunks: list[list[pa.Array]] = [[] for _ in file.header]
    for records in itertools.batched(_iter_records(file), _BATCH_SIZE):
        for index, column_chunks in enumerate(chunks):
            column_chunks.append(pa.array([fields[index] for _, fields in records], pa.string()))
    return [pa.chunked_array(column_chunks, pa.string()) for column_chunks in chunks]


def _parse_lines(lines: Iterable[str], separator: str, *, uses_quotes: bool = True, **options: object) -> Any:
    quoting = csv.QUOTE_MINIMAL if uses_quotes else csv.QUOTE_NONE
    return _csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, **options)


def _protect_backslashes(line: str, separator: str) -> str:
    """Doubles each backslash that escapes no special character, as in `\\N`. The parser would drop it."""
    return re.sub(r"\\.", lambda pair: pair[0] if pair[0][1] in f'"\\\r{separator}' else f"\\{pair[0]}", line)


def _describe_malformed_row(file: _DelimitedFile, line_numbers: range, cause: str) -> str:
    lines = itertools.islice(iter_lines(file.path), line_numbers.start - 1, line_numbers.stop - 1)
    can_be_escaped = file.spec.escape is None and any("\\" in line for line in lines)
    return f"{file.path}, line {line_numbers.start}: {cause}{_ESCAPE_HINT if can_be_escaped else ''}"


def _iter_records(file: _DelimitedFile) -> Iterator[tuple[int, list[str]]]:
    """Yields the first line number and the fields of each row that is neither blank nor a header."""
    lines: Iterable[str] = itertools.islice(iter_lines(file.path), file.header_line_number, None)
    escape_character = "\\" if file.spec.escape == "backslash" else None
    if escape_character:
        lines = (_protect_backslashes(line, file.separator) for line in lines)
    reader = _parse_lines(
        lines, file.separator, uses_quotes=file.uses_quotes, escapechar=escape_character, strict=True
    )
    field_count = len(file.header)
    next_line_number = file.header_line_number + 1
    try:
        for fields in reader:
            line_number = next_line_number
            next_line_number = file.header_line_number + reader.line_num + 1
            if not "".join(fields).strip():
                continue
            if len(fields) < field_count or "".join(fields[field_count:]).strip():
                cause = f"{len(fields)} fields, not {field_count}"
                raise ListrecError(_describe_malformed_row(file, range(line_number, next_line_number), cause))
            if next_line_number > line_number + 1:
                _check_multiline_record(file, fields, line_number)
            can_be_header = fields[0].strip(_HEADER_PADDING).lower() in file.header_spellings
            if not (can_be_header and _is_repeated_header(file, fields, line_number)):
                yield line_number, fields
    except _csv.Error as error:
        line_numbers = range(next_line_number, file.header_line_number + reader.line_num + 1)
        message = _describe_malformed_row(file, line_numbers, "a quote is unclosed or misplaced")
        raise ListrecError(message) from error


def _is_repeated_header(file: _DelimitedFile, fields: list[str], line_number: int) -> bool:
    matches = file.spec.find_columns(fields)
    if not matches or not matches.keys() >= set(file.spec.required):
        return False
    if matches != file.spec.find_columns(file.header):
        raise ListrecError(
            f"{file.path}, line {line_number}: the header {fields} differs from {list(file.header)}"
        )
    return True


def _check_multiline_record(file: _DelimitedFile, fields: list[str], line_number: int) -> None:
    """Raises if two stray quotes enclose what are otherwise complete rows. Prose has spaces after commas."""
    text = file.separator.join(fields)
    separator_counts = [line.count(file.separator) for line in text.splitlines()]
    has_complete_rows = set(separator_counts) == {len(file.header) - 1} and sum(separator_counts[1:]) > 1
    if has_complete_rows and f"{file.separator} " not in text:
        raise ListrecError(
            f"{file.path}, line {line_number}: a quote joins {len(separator_counts)} complete rows into one; "
            'write a literal quote as "" inside a quoted field, or save the table as Parquet or JSON Lines'
        )
