"""Writes text, JSON and table files atomically."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from listrec_jax._internal.buckets import Location
from listrec_jax.errors import make_unknown_name_error
from listrec_jax.storage.atomic import write_atomically

type JsonObject = dict[str, Any]

TABLE_SUFFIXES = (".csv", ".parquet", ".jsonl")
_FORMULA_PREFIX = r"^([\t\r]|\s*[=+\-@])"


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Location) -> JsonObject:
    return json.loads(path.read_bytes())


def get_table_suffix(path: Path) -> str:
    """Returns the lowercase suffix of `path`. Raises `ListrecError` if `write_table` does not support it."""
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise make_unknown_name_error("output format", path.suffix, TABLE_SUFFIXES)
    return path.suffix.lower()


def escape_csv_formulas(frame: pd.DataFrame) -> pd.DataFrame:
    """Prefixes an apostrophe to text that a spreadsheet would evaluate. Id columns are not changed."""
    escaped_columns = {
        name: frame[name].astype("string").str.replace(_FORMULA_PREFIX, r"'\1", regex=True)
        for name in frame.select_dtypes(exclude=["number", "bool"])
        if not name.endswith("_id")
    }
    return frame.assign(**escaped_columns)


def write_table(path: Path, frame: pd.DataFrame) -> None:
    """Writes CSV, Parquet or JSON Lines, depending on the suffix of `path`."""
    suffix = get_table_suffix(path)
    with write_atomically(path) as temporary:
        if suffix == ".csv":
            escape_csv_formulas(frame).to_csv(temporary, index=False)
        elif suffix == ".parquet":
            frame.to_parquet(temporary, index=False)
        else:
            frame.to_json(temporary, orient="records", lines=True, force_ascii=False)
