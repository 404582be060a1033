"""Reads the JSON slices of Spotify's Million Playlist Dataset."""

import json
from pathlib import Path

import pyarrow as pa

from listrec_jax._internal.resources import check_memory
from listrec_jax.data.table import Table, concatenate_tables
from listrec_jax.errors import ListrecError

_SLICE_PATTERN = "mpd.slice.*.json"
_TRACK_TYPE = pa.struct(
    {"pos": pa.int32(), "track_uri": pa.string(), "track_name": pa.string(), "artist_name": pa.string()}
)
_PLAYLIST_TYPE = pa.struct(
    {"pid": pa.int64(), "name": pa.string(), "description": pa.string(), "tracks": pa.list_(_TRACK_TYPE)}
)


def find_slices(path: Path) -> list[Path]:
    """Returns the slices in the directory `path` or in its `data/`, or the one JSON file that it is."""
    if path.is_dir():
        return sorted([*path.glob(_SLICE_PATTERN), *path.glob(f"data/{_SLICE_PATTERN}")])
    return [path] if path.suffix == ".json" else []


def read_tables(paths: list[Path]) -> dict[str, Table]:
    source = str(paths[0].parent)
    check_memory(sum(path.stat().st_size for path in paths) // 2, f"reading {source}")
    slices = [_read_slice(path) for path in paths]
    tables = {name: concatenate_tables(source, [tables[name] for tables in slices]) for name in slices[0]}
    return tables | {"items": Table(source, _keep_first_rows(tables["items"].columns))}


def _read_slice(path: Path) -> dict[str, Table]:
    try:
        playlists = pa.array(json.loads(path.read_bytes())["playlists"], _PLAYLIST_TYPE)
    except (ValueError, LookupError, TypeError, pa.ArrowException) as error:
        raise ListrecError(f"{path} is not a slice of the Million Playlist Dataset: {error!r}") from error
    list_ids, track_lists = playlists.field("pid"), playlists.field("tracks")
    tracks = track_lists.flatten()
    item_ids = tracks.field("track_uri")
    items = {"item_id": item_ids, "title": tracks.field("track_name"), "text": tracks.field("artist_name")}
    columns = {
        "list_items": pa.table(
            {
                "list_id": list_ids.take(track_lists.value_parent_indices()),
                "item_id": item_ids,
                "position": tracks.field("pos"),
            }
        ),
        "lists": pa.table(
            {
                "list_id": list_ids,
                "title": playlists.field("name"),
                "description": playlists.field("description"),
            }
        ),
        "items": _keep_first_rows(pa.table(items)),
    }
    return {name: Table(str(path), table) for name, table in columns.items()}


def _keep_first_rows(items: pa.Table) -> pa.Table:
    grouped = items.group_by("item_id", use_threads=False).aggregate([("title", "first"), ("text", "first")])
    return grouped.rename_columns({"title_first": "title", "text_first": "text"})
