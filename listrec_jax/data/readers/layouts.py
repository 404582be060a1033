"""The entry points for reading: `read` recognizes the layout of a path, and `from_frames` takes frames."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from listrec_jax._internal import database_urls
from listrec_jax._internal.buckets import Location, to_location
from listrec_jax.data.build import build_dataset
from listrec_jax.data.dataset import Dataset
from listrec_jax.data.export_times import ExportTimes
from listrec_jax.data.readers import (
    database,
    discovery,
    formats,
    million_playlists,
    movielens,
    research,
    stack_exchange,
)
from listrec_jax.data.readers.columns import (
    IGNORE_COLUMN,
    OPTIONAL_TABLES,
    TABLE_SPECS,
    ColumnSpec,
    make_table_specs,
    parse_attribute_names,
)
from listrec_jax.data.readers.frames import read_frame
from listrec_jax.data.readers.streams import convert_read_errors
from listrec_jax.data.readers.unused_columns import check_mapped_columns, check_restrictions
from listrec_jax.data.table import Table
from listrec_jax.errors import ListrecError, make_unknown_name_error


def read(
    path: str | os.PathLike[str],
    names: Mapping[str, str] | None = None,
    *,
    min_rating: float | None = None,
    list_attributes: Sequence[str] = (),
    item_attributes: Sequence[str] = (),
    user_attributes: Sequence[str] = (),
    context: Sequence[str] = (),
    attribute_separator: str | None = None,
    escape: str | None = None,
) -> Dataset:
    """Reads a directory of tables, a database, a research layout, or a Stack Exchange dump.

    Args:
        path: The directory, which may be in a bucket; a SQLAlchemy URL; or the dump's `Posts.xml` or `.7z`.
        names: Maps table and column names to those in the input, as in
            `{"user_lists": "follows", "list_id": "shelf"}`. A key such as `"lists:list_id"` maps a column
            of one table, and the value `"-"` ignores an optional column, `friends` or `impressions`.
        min_rating: The lowest `rating` of a positive pair. By default, any rating above 0 is positive.
        list_attributes: Further columns of `lists` to keep, for `where` and `max_per`.
        item_attributes: Likewise of `items`, for the tasks that recommend items.
        user_attributes: The columns of `users` that models read. Without any, that table is not read.
        context: The further columns of `impressions` that models read.
        attribute_separator: What separates several values of an attribute in one cell. By default, `|`.
        escape: `"backslash"` for CSV that writes a quote as `\\"`, or `"none"` if a backslash is always text.
    """
    attribute_names = parse_attribute_names(
        list_attributes=list_attributes,
        item_attributes=item_attributes,
        user_attributes=user_attributes,
        context=context,
    )
    names, export = names or {}, ExportTimes.from_current_time()
    specs = make_table_specs(names, attribute_names, escape)
    if not attribute_names["users"]:
        del specs["users"]
    if database_urls.is_database_url(path):
        tables = database.read_tables(database_urls.parse_url(os.fspath(path), "data.path"), names, specs)
        _check_columns(tables, names)
        dataset = build_dataset(tables, min_rating, attribute_names, attribute_separator)
        return dataclasses.replace(dataset, export=dataclasses.replace(export, is_exact=True))
    with _open_locally(to_location(path, "data.path"), names) as local_path:
        tables, times_ns = _read_files(local_path, names, specs)
        dataset = build_dataset(tables, min_rating, attribute_names, attribute_separator)
        export = export.with_earlier_times(times_ns) if times_ns else export
        return dataclasses.replace(
            dataset, is_research_layout=research.is_research_layout(local_path), export=export
        )


def _read_files(
    path: Path, names: Mapping[str, str], specs: Mapping[str, ColumnSpec]
) -> tuple[dict[str, Table], dict[str, int]]:
    """Returns the tables and, unless they are a public data set, when each was written."""
    with convert_read_errors(path):
        if not path.exists():
            raise ListrecError(f"there is no file or directory at {path}")
        if (tables := _read_published_layout(path, names)) is not None:
            return tables, {}
        if not path.is_dir():
            raise ListrecError(f"{path} is one file; give the directory of list_items and the user tables")
        paths = discovery.find_tables(path, names, specs)
        tables = {name: formats.read_table(file, specs[name]) for name, file in paths.items()}
        _check_columns(tables, names)
        return tables, {name: formats.get_modification_time(file) for name, file in paths.items()}


@contextlib.contextmanager
def _open_locally(location: Location, names: Mapping[str, str]) -> Iterator[Path]:
    """Yields `location` or, for a bucket, a copy of what can be a table. An error names `location`."""
    if isinstance(location, Path):
        yield location
        return
    with tempfile.TemporaryDirectory(prefix="listrec-") as temporary:
        with convert_read_errors(location):
            objects = {
                key: info
                for key, info in location.list_objects().items()
                if discovery.may_be_table(key, names)
            }
            if not objects:
                raise ListrecError(f"there are no tables at {location}")
            location.download_objects(objects, Path(temporary))
        try:
            yield Path(temporary)
        except ListrecError as error:
            raise ListrecError(str(error).replace(temporary, str(location))) from error


def from_frames(
    *,
    names: Mapping[str, str] | None = None,
    min_rating: float | None = None,
    list_attributes: Sequence[str] = (),
    item_attributes: Sequence[str] = (),
    user_attributes: Sequence[str] = (),
    context: Sequence[str] = (),
    attribute_separator: str | None = None,
    **frames: object,
) -> Dataset:
    """Builds a data set from pandas or Polars frames, Arrow tables, or dicts of columns.

    Args:
        names: Maps column names, as in `read`.
        min_rating: The lowest `rating` of a positive pair. By default, any rating above 0 is positive.
        list_attributes: Further columns of `lists` to keep, for `where` and `max_per`.
        item_attributes: Likewise of `items`, for the tasks that recommend items.
        user_attributes: The columns of `users` that models read. Without any, that table is not read.
        context: The further columns of `impressions` that models read.
        attribute_separator: What separates several values of an attribute in one cell. By default, `|`.
        **frames: The tables `list_items`, `user_items`, `user_lists`, `items`, `lists`, `friends`,
            `users` and `impressions`.

    >>> from_frames(list_items={"list_id": ["space"], "item_id": ["dune"]},
    ...             user_items={"user_id": ["ann"], "item_id": ["dune"]})
    1 users, 1 lists, 1 items, 1 list_items, 1 user_items, 0 user_lists
    """
    attribute_names = parse_attribute_names(
        list_attributes=list_attributes,
        item_attributes=item_attributes,
        user_attributes=user_attributes,
        context=context,
    )
    specs = make_table_specs(names or {}, attribute_names)
    tables = {}
    for name, frame in frames.items():
        if name not in TABLE_SPECS:
            raise make_unknown_name_error("table", name, TABLE_SPECS)
        if frame is not None:
            tables[name] = read_frame(frame, specs[name], name)
            formats.log_unused_columns(tables[name], specs[name])
    _check_columns(tables, names or {})
    return build_dataset(tables, min_rating, attribute_names, attribute_separator)


def _read_published_layout(path: Path, names: Mapping[str, str]) -> dict[str, Table] | None:
    """Returns the tables of a public data set, or None if `path` has none of their layouts."""
    names = {
        key: name for key, name in names.items() if not (key in OPTIONAL_TABLES and name == IGNORE_COLUMN)
    }
    is_research_layout = research.is_research_layout(path)
    if is_research_layout or stack_exchange.is_dump(path):
        layout = "a research layout" if is_research_layout else "a Stack Exchange dump"
        if names:
            raise ListrecError(f"{path} is read as {layout}, to which data.names does not apply: {names}")
        if path.is_dir():
            discovery.check_no_tables(path, layout)
        return (research if is_research_layout else stack_exchange).read_tables(path)
    # Users also keep these files beside tables that they derive from them, or map them by name.
    if names or (path.is_dir() and discovery.list_table_entries(path)):
        return None
    if ratings := movielens.find_ratings(path):
        return movielens.read_tables(ratings)
    slices = million_playlists.find_slices(path)
    return million_playlists.read_tables(slices) if slices else None


def _check_columns(tables: Mapping[str, Table], names: Mapping[str, str]) -> None:
    check_mapped_columns(tables, names)
    check_restrictions(tables, make_table_specs(names))  # Keeping `is_private` as an attribute hides no list.
