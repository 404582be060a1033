"""Reads Parquet, Feather, Arrow IPC and ORC files."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset

from listrec_jax._internal.resources import check_memory
from listrec_jax.data.readers.cells import flatten_table
from listrec_jax.data.readers.columns import ColumnSpec
from listrec_jax.data.readers.streams import get_format_suffix, is_compressed, open_binary
from listrec_jax.data.table import Table

FORMAT_CLASS_NAMES = {
    **dict.fromkeys((".parquet", ".pq"), "ParquetFileFormat"),
    **dict.fromkeys((".feather", ".arrow", ".arrows", ".ipc"), "IpcFileFormat"),
    ".orc": "OrcFileFormat",  # Not every build of Arrow has this class.
}
_BYTES_PER_ROW = 60
_IPC_STREAM_MARKER = b"\xff" * 4  # Arrow's two IPC formats share their suffixes.


def read_header(path: Path) -> list[str]:
    return _open_fragment(path).physical_schema.names


def read_table(path: Path, spec: ColumnSpec) -> Table:
    fragment = _open_fragment(path)
    row_count = fragment.count_rows()
    check_memory(_BYTES_PER_ROW * row_count, f"reading the {row_count:,} rows of {path}")
    stored_names = fragment.physical_schema.names
    range_indices = _read_range_indices(fragment.physical_schema)
    header = [*stored_names, *range_indices]
    selected = {column: header[index] for column, index in spec.select_columns(header, str(path)).items()}
    stored = fragment.to_table(columns=[name for name in stored_names if name in selected.values()])
    columns = {
        column: range_indices[name] if name in range_indices else stored[name]
        for column, name in selected.items()
    }
    return flatten_table(Table(str(path), pa.table(columns), header), spec)


def _open_fragment(path: Path) -> pyarrow.dataset.Fragment:
    file_format = getattr(pyarrow.dataset, FORMAT_CLASS_NAMES[get_format_suffix(path)])()
    with open_binary(path) as stream:
        is_ipc_stream = stream.read(len(_IPC_STREAM_MARKER)) == _IPC_STREAM_MARKER
    if is_ipc_stream:
        with open_binary(path) as stream:
            table = pa.ipc.open_stream(stream).read_all()
        batch = pa.RecordBatch.from_arrays([column.combine_chunks() for column in table], schema=table.schema)
        return next(pyarrow.dataset.dataset(batch).get_fragments())
    if not is_compressed(path):
        return file_format.make_fragment(pa.OSFile(str(path)))
    with open_binary(path) as stream:
        return file_format.make_fragment(pa.py_buffer(stream.read()))


def _read_range_indices(schema: pa.Schema) -> dict[str, np.ndarray]:
    """Returns a named pandas index of consecutive integers, which pandas stores only as metadata."""
    indices = (schema.pandas_metadata or {}).get("index_columns", [])
    return {
        str(index["name"]): np.arange(index["start"], index["stop"], index["step"])
        for index in indices
        if isinstance(index, dict) and index["name"] not in (None, *schema.names)
    }
