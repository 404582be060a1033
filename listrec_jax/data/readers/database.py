"""Reads the tables or views of a database, all in one snapshot."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from listrec_jax._internal import database_urls
from listrec_jax._internal.extras import import_extra
from listrec_jax._internal.logs import logger
from listrec_jax.data.readers import formats, frames
from listrec_jax.data.readers.cells import flatten_table
from listrec_jax.data.readers.columns import IGNORE_COLUMN, OPTIONAL_TABLES, ColumnSpec, normalize_name
from listrec_jax.data.table import Table
from listrec_jax.data.validation import needs_list_items
from listrec_jax.errors import ListrecError

BATCH_ROW_COUNT = 100_000
_SNAPSHOT_LEVELS = ("SNAPSHOT", "REPEATABLE READ", "SERIALIZABLE")  # The first that a database has is used.
# PostgreSQL sends a column of any other type, such as uuid, numeric, an enum or JSON, as text.
_BINARY_TYPES = (sa.Integer, sa.Float, sa.Boolean, sa.DateTime, sa.Date)

type _Fetch = Callable[[sa.Select], pa.Table]


def read_tables(url: sa.URL, names: Mapping[str, str], specs: Mapping[str, ColumnSpec]) -> dict[str, Table]:
    """Returns each table of `specs` that the database has."""
    label, tables = database_urls.format_url(url), {}
    if url.get_backend_name() == "sqlite" and not Path(url.database or "").is_file():
        raise ListrecError(f"there is no database at {url.database}")  # Connecting would create it.
    try:
        engine = sa.create_engine(database_urls.select_driver(url), poolclass=sa.NullPool)
        with engine.connect() as connection, _open_snapshot(connection) as fetch_rows:
            sources = _find_sources(connection, names, specs)
            if needs_list_items(sources):
                raise ListrecError(
                    f"{label} has no table or view list_items; data.names.list_items maps another name"
                )
            for name, source in sources.items():
                tables[name] = _read_table(source, specs[name], fetch_rows)
    except (sa.exc.SQLAlchemyError, ImportError, pa.ArrowException, OSError) as error:
        raise ListrecError(f"cannot read {label}: {database_urls.describe_error(error, url)}") from None
    logger.info("read %s from %s", ", ".join(source.fullname for source in sources.values()), label)
    if "list_items" in tables and not tables["list_items"].has_column("position"):
        logger.warning(
            "list_items has no position, so lists are in the database's order of rows, which can change"
        )
    return tables


def _find_sources(
    connection: sa.Connection, names: Mapping[str, str], specs: Mapping[str, ColumnSpec]
) -> dict[str, sa.Table]:
    sources, inspector = {}, sa.inspect(connection)
    for table, spec in specs.items():
        if (name := names.get(table, table)) == IGNORE_COLUMN and table in OPTIONAL_TABLES:
            continue
        schema, _, name = name.rpartition(".")
        if (source := _reflect_table(inspector, schema or None, name)) is None:
            if table in names:
                raise ListrecError(
                    f"data.names.{table} is {names[table]!r}, but the database has no such table or view"
                )
            continue
        has_columns = spec.find_columns(source.columns.keys()).keys() >= set(spec.required)
        if has_columns or table not in OPTIONAL_TABLES or table in names or spec.attributes:
            sources[table] = source
    return sources


def _reflect_table(inspector: sa.Inspector, schema: str | None, name: str) -> sa.Table | None:
    candidates = [*inspector.get_table_names(schema), *inspector.get_view_names(schema)]
    with contextlib.suppress(NotImplementedError):
        candidates += inspector.get_materialized_view_names(schema)
    matches = (
        [name]
        if name in candidates
        else [other for other in candidates if normalize_name(other) == normalize_name(name)]
    )
    if len(matches) > 1:
        raise ListrecError(f"the database has both {matches[0]} and {matches[1]}; choose one with data.names")
    if not matches:
        return None
    columns = [
        sa.Column(column["name"], column["type"]) for column in inspector.get_columns(matches[0], schema)
    ]
    return sa.Table(matches[0], sa.MetaData(), *columns, schema=schema)


def _read_table(source: sa.Table, spec: ColumnSpec, fetch_rows: _Fetch) -> Table:
    header = source.columns.keys()
    indices = spec.select_columns(header, source.fullname)
    rows = fetch_rows(sa.select(*(source.columns[index].label(name) for name, index in indices.items())))
    table = flatten_table(Table(source.fullname, rows, header), spec)
    formats.log_unused_columns(table, spec)
    return table


@contextlib.contextmanager
def _open_snapshot(connection: sa.Connection) -> Iterator[_Fetch]:
    if connection.dialect.name == database_urls.POSTGRESQL:
        with _open_postgresql_snapshot(connection) as fetch_rows:
            yield fetch_rows
        return
    driver_connection: Any = connection.connection.dbapi_connection
    levels = connection.dialect.get_isolation_level_values(driver_connection)
    connection.execution_options(isolation_level=next(level for level in _SNAPSHOT_LEVELS if level in levels))
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN")  # Its driver begins a transaction only to write.
    yield lambda statement: _fetch_batches(connection, statement)


def _fetch_batches(connection: sa.Connection, statement: sa.Select) -> pa.Table:
    """The values stay as the driver returns them, since a column of SQLite can hold any type."""
    columns = [
        sa.type_coerce(column, sa.types.NullType()).label(column.name)
        for column in statement.selected_columns
    ]
    result = connection.execution_options(stream_results=True).execute(sa.select(*columns))
    chunks: dict[str, list[pa.Array]] = {column.name: [] for column in columns}
    for rows in result.partitions(BATCH_ROW_COUNT):
        for name, values in zip(chunks, zip(*rows, strict=True), strict=True):
            chunks[name].append(frames.convert_column(values, name, str(statement.get_final_froms()[0])))
    return pa.table({name: _join_chunks(arrays) for name, arrays in chunks.items()})


def _join_chunks(chunks: Sequence[pa.Array]) -> pa.ChunkedArray:
    types = {chunk.type for chunk in chunks} - {pa.null()}
    common_type = types.pop() if len(types) == 1 else pa.string()
    return pa.chunked_array([chunk.cast(common_type) for chunk in chunks], common_type)


@contextlib.contextmanager
def _open_postgresql_snapshot(connection: sa.Connection) -> Iterator[_Fetch]:
    """ADBC decodes PostgreSQL's binary rows into Arrow, several times as fast as Python objects would be."""
    from sqlalchemy.dialects.postgresql.base import PGDialect

    adbc = import_extra("adbc_driver_postgresql.dbapi", database_urls.POSTGRESQL)
    options = connection.dialect.create_connect_args(connection.engine.url)[1]
    options = {name: value for name, value in options.items() if name != "context"}
    conninfo = import_extra("psycopg.conninfo", database_urls.POSTGRESQL).make_conninfo(**options)

    def fetch_rows(statement: sa.Select) -> pa.Table:
        columns = [_cast_column(column).label(column.name) for column in statement.selected_columns]
        cursor.execute(str(sa.select(*columns).compile(dialect=PGDialect(paramstyle="named"))))
        return cursor.fetch_arrow_table()

    try:
        with adbc.connect(conninfo, autocommit=True) as reader, reader.cursor() as cursor:
            cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            for setting in ("synchronize_seqscans = off", "max_parallel_workers_per_gather = 0"):
                cursor.execute(f"SET {setting}")  # Either would change the order of the rows.
            yield fetch_rows
    except adbc.Error as error:
        raise OSError(error) from None


def _cast_column(column: sa.ColumnElement) -> sa.ColumnElement:
    if isinstance(column.type, sa.ARRAY):
        return sa.cast(column, sa.ARRAY(sa.Text))
    if isinstance(column.type, sa.Numeric) and not isinstance(column.type, sa.Float):
        return sa.cast(sa.func.trim_scale(column), sa.Text)  # The id 7.00 is 7.
    return column if isinstance(column.type, _BINARY_TYPES) else sa.cast(column, sa.Text)
