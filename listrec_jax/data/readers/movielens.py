"""Reads the MovieLens data sets as GroupLens publishes them."""

from pathlib import Path

import pyarrow as pa

from listrec_jax.data.categories import VALUE_SEPARATOR
from listrec_jax.data.readers import delimited
from listrec_jax.data.readers.columns import ColumnSpec, normalize_name
from listrec_jax.data.table import Table
from listrec_jax.errors import ListrecError

_RATING_COLUMNS = ("user_id", "item_id", "rating", "timestamp")
_ITEM_COLUMNS = ("item_id", "title", "genres")
_CSV_NAMES = {"item_id": "movieId"}
_ITEM_FILENAMES = {"u.data": "u.item", "ratings.dat": "movies.dat", "ratings.csv": "movies.csv"}
# The last columns of u.item are one flag for each of these.
_GENRES_100K = (
    "unknown", "Action", "Adventure", "Animation", "Children's", "Comedy", "Crime", "Documentary", "Drama",
    "Fantasy", "Film-Noir", "Horror", "Musical", "Mystery", "Romance", "Sci-Fi", "Thriller", "War", "Western",
)  # fmt: skip


def find_ratings(path: Path) -> Path | None:
    """Returns the file of ratings that `path` is or holds, if it is MovieLens."""
    for file in [path / name for name in _ITEM_FILENAMES] if path.is_dir() else [path]:
        if file.name not in _ITEM_FILENAMES or not file.is_file():
            continue
        if file.suffix != ".csv":
            return file
        if "movieid" in map(normalize_name, delimited.read_header(file, ColumnSpec(["movieId"]))):
            return file
    return None


def read_tables(ratings: Path) -> dict[str, Table]:
    """Returns user_items and, if the file of movies is beside `ratings`, items with the column `genres`."""
    tables = {"user_items": _read_ratings(ratings)}
    if (movies := ratings.with_name(_ITEM_FILENAMES[ratings.name])).exists():
        table = _read_movies(movies)
        columns = table.columns.append_column("text", table.columns["genres"])
        tables["items"] = Table(table.source, columns, _ITEM_COLUMNS, table.locate_row)
    return tables


def _read_ratings(path: Path) -> Table:
    if path.suffix == ".csv":
        return delimited.read_table(path, ColumnSpec(_RATING_COLUMNS[:3], ["timestamp"], _CSV_NAMES))
    if path.suffix == ".data":
        return delimited.read_headerless(path, _RATING_COLUMNS)
    # The separator `::` is read as two colons with an empty column between them.
    return delimited.read_headerless(path, "::".join(_RATING_COLUMNS).split(":"), ":")


def _read_movies(path: Path) -> Table:
    if path.suffix == ".csv":
        return delimited.read_table(path, ColumnSpec(_ITEM_COLUMNS, (), _CSV_NAMES, escape="none"))
    # Of these sets, only 10M is in UTF-8, and only it has tags.
    encoding = "utf-8" if path.with_name("tags.dat").exists() else "latin-1"
    rows = []
    for line_number, line in enumerate(path.read_text(encoding, "replace").split("\n"), 1):
        fields = line.split("::" if path.suffix == ".dat" else "|")
        if path.suffix == ".item" and len(fields) > len(_GENRES_100K):
            flags = fields[-len(_GENRES_100K) :]
            genres = [genre for genre, flag in zip(_GENRES_100K, flags, strict=True) if flag == "1"]
            fields[2:] = [VALUE_SEPARATOR.join(genres)]
        if len(fields) == len(_ITEM_COLUMNS):
            rows.append(dict(zip(_ITEM_COLUMNS, fields, strict=True)))
        elif line.strip():
            raise ListrecError(f"{path}, line {line_number}: expected an id, a title and genres")
    schema = pa.schema(dict.fromkeys(_ITEM_COLUMNS, pa.string()))
    return Table(str(path), pa.Table.from_pylist(rows, schema))
