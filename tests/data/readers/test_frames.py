"""Typed input: frames of each library, and the Parquet files that they write."""

import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
from support import CASES

import listrec_jax as listrec
from listrec_jax import ListrecError

USER_ITEMS = {"user_id": ["ann"], "item_id": ["tide"]}


def convert_to_enums(frame):
    return pl.from_pandas(frame).cast({name: pl.Enum(sorted(set(values))) for name, values in frame.items()})


FRAME_CONVERTERS = {
    "pandas": lambda frame: frame,
    "pandas objects": lambda frame: frame.astype(object),
    "pandas categorical": lambda frame: frame.astype("category"),
    "pandas index": lambda frame: frame.set_index(list(frame.columns[:2])),
    "pandas index and column": lambda frame: frame.set_index(frame.columns[0], drop=False),
    "polars": pl.from_pandas,
    "polars lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "polars categorical": lambda frame: pl.from_pandas(frame).cast(pl.Categorical),
    "polars enum": convert_to_enums,
    "polars series": lambda frame: pl.from_pandas(frame).to_dict(),
    "arrow": pa.table,
    "arrow batch": pa.record_batch,
    "arrow views": lambda frame: pa.table(pl.from_pandas(frame)),
    "lists": lambda frame: frame.to_dict("list"),
    "numpy": lambda frame: {name: np.array(list(values)) for name, values in frame.items()},
}


@pytest.mark.parametrize("kind", FRAME_CONVERTERS)
def test_every_frame_type_gives_the_same_dataset(bookclub_frames, bookclub_fingerprint, kind):
    frames = {name: FRAME_CONVERTERS[kind](frame) for name, frame in bookclub_frames.items()}
    assert listrec.from_frames(**frames).fingerprint == bookclub_fingerprint


def test_owner_ids_that_pandas_converted_to_floats_still_match(tmp_path):
    frames = {path.stem: pd.read_csv(path) for path in (CASES / "float-owner").iterdir()}
    for name, frame in frames.items():
        columns = {column: values.to_numpy() for column, values in frame.items()}  # NaN stays NaN.
        pyarrow.parquet.write_table(pa.table(columns), tmp_path / f"{name}.parquet")
    for dataset in (listrec.from_frames(**frames), listrec.read(tmp_path)):
        assert dataset.catalog.users.ids.to_pylist() == ["20000000001", "20000000002"]
        assert dataset.catalog.owners.tolist() == [0, -1, -1]


def test_long_integer_ids_with_a_gap_stay_exact():
    dataset = listrec.from_frames(
        list_items={"list_id": [2**70, 2**70 + 1], "item_id": "tide"},
        lists={"list_id": [2**70, 2**70 + 1], "owner_id": [2**60 + 1, None]},
        user_items={"user_id": [2**60 + 1], "item_id": "tide"},
    )
    assert dataset.catalog.lists.ids.to_pylist() == [str(2**70), str(2**70 + 1)]
    assert (dataset.catalog.users.ids.to_pylist(), dataset.catalog.owners.tolist()) == (
        [str(2**60 + 1)],
        [0, -1],
    )


def test_uuid_and_index_ids_in_parquet(tmp_path):
    list_id = uuid.UUID(int=2**127 + 5)
    list_items = pa.table({"list_id": pa.array([list_id.bytes] * 2, pa.uuid()), "item_id": [1, 2]})
    pyarrow.parquet.write_table(list_items, tmp_path / "list_items.parquet")
    user_items = pd.DataFrame({"user_id": ["ann"], "item_id": [2]}).set_index("user_id")
    user_items.to_parquet(tmp_path / "user_items.parquet")
    pd.DataFrame({"title": ["One", "Two"]}, pd.RangeIndex(1, 3, name="item_id")).to_parquet(
        tmp_path / "items.parquet"
    )
    catalog = listrec.read(tmp_path).catalog
    assert (catalog.lists.ids.to_pylist(), catalog.users.ids.to_pylist()) == ([str(list_id)], ["ann"])
    assert (catalog.items.ids.to_pylist(), catalog.items.titles.to_pylist()) == (["1", "2"], ["One", "Two"])


@pytest.mark.parametrize("make_frame", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_list_cell_gives_one_row_for_each_element(make_frame, get_item_ids):
    dataset = listrec.from_frames(
        list_items=make_frame(
            {"list_id": ["sea", "none", "hills"], "item_id": [["tide", "reef"], [], ["crag"]]}
        ),
        user_items=make_frame({"user_id": ["ann"], "item_id": [["tide", "crag"]], "timestamp": [[5, 6]]}),
        items=make_frame({"item_id": ["crag"], "text": [["steep", "rock"]]}),
    )
    assert (get_item_ids(dataset, "sea"), get_item_ids(dataset, "hills")) == (["tide", "reef"], ["crag"])
    assert dataset.consumed.times.tolist() == [6, 5]
    assert dataset.corpus.texts[0].as_py() == "steep rock"


@pytest.mark.parametrize(
    ("list_items", "message"),
    [
        ({"list_id": ["sea", "sea"], "item_id": [1.0, np.nan]}, "row 2: item_id is empty"),
        ({"list_id": ["sea", "sea"], "item_id": [["tide"], None]}, "row 2: item_id is empty"),
        ({"list_id": "sea", "item_id": np.array([2.0**60])}, "column item_id.*too large"),
        ({"list_id": "sea", "item_id": ["\ud83d"]}, "row 1: item_id is invalid"),
        ({"list_id": "sea", "item_id": pd.to_timedelta([1], "h")}, "duration cannot be an id"),
        (pa.table({"list_id": ["sea"], "item_id": [{"id": 1}]}), "item_id holds struct"),
        ({"list_id": "sea", "item_id": [["tide", "reef"]], "position": [[1]]}, "row 1.*differs in length"),
        ({"list_id": ["sea"], "item_id": ["tide", "reef"]}, "must be a data frame"),
        ("list_items.csv", "must be a data frame"),
    ],
)
def test_invalid_frame_is_an_error(list_items, message):
    with pytest.raises(ListrecError, match=f"list_items.*{message}"):
        listrec.from_frames(list_items=list_items, user_items=USER_ITEMS)
