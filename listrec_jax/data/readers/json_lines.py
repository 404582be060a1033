"""Reads JSON Lines."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from listrec_jax.data.readers.cells import convert_objects, flatten_table
from listrec_jax.data.readers.columns import ColumnSpec
from listrec_jax.data.readers.streams import iter_lines
from listrec_jax.data.table import Table, concatenate_tables
from listrec_jax.errors import ListrecError

_BATCH_SIZE = 50_000
# Numbers stay as written, so that the ids 7 and 7.0 remain distinct and long ids keep their digits.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)


def read_header(path: Path) -> list[str]:
    """Returns the keys of the first object."""
    return [key for line in itertools.islice(_iter_lines(path), 1) for key in _parse_record(path, *line)]


def read_table(path: Path, spec: ColumnSpec) -> Table:
    batches = [_read_batch(path, lines, spec) for lines in itertools.batched(_iter_lines(path), _BATCH_SIZE)]
    if not batches:
        raise ListrecError(f"{path} is empty")
    table = concatenate_tables(str(path), batches)
    spec.select_columns(table.header, str(path))  # Two batches may spell one key differently.
    return table


def _iter_lines(path: Path) -> Iterator[tuple[int, str]]:
    return ((line_number, line) for line_number, line in enumerate(iter_lines(path), 1) if not line.isspace())


def _parse_record(path: Path, line_number: int, line: str) -> dict[str, object]:
    try:
        record = _DECODER.decode(line)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ListrecError(
            f"{path}, line {line_number}: not JSON ({getattr(error, 'msg', error)})"
        ) from error
    if not isinstance(record, dict):
        raise ListrecError(f"{path}, line {line_number}: each line must be one JSON object")
    return record


def _read_batch(path: Path, lines: tuple[tuple[int, str], ...], spec: ColumnSpec) -> Table:
    records = [_parse_record(path, line_number, line) for line_number, line in lines]
    line_numbers = np.array([line_number for line_number, _ in lines])

    def locate_row(row: int) -> str:
        return f"{path}, line {line_numbers[row]}"

    header = list(dict.fromkeys(itertools.chain.from_iterable(records)))
    columns = {}
    for column, index in spec.select_columns(header, locate_row(0)).items():
        key = header[index]
        cells = [record.get(key) for record in records]
        try:
            columns[column] = pa.array(cells, pa.string())
        except (pa.ArrowException, UnicodeError):  # a boolean, NaN, array, object or lone surrogate
            columns[column] = convert_objects(column, cells, locate_row)
    return flatten_table(Table(str(path), pa.table(columns), header, locate_row), spec)
