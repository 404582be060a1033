"""Seeded properties: neither the format of a table nor the type of an id changes the result."""

import datetime
import tempfile
import unicodedata
from pathlib import Path

import hypothesis
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import support
from hypothesis import strategies as st

import listrec_jax as listrec

SETTINGS = hypothesis.settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
# Delimited text drops the spaces around a field, so the generated text has none.
TEXT = st.text("ab7é书,;|\"'\\ \n\u0301", min_size=1, max_size=6).filter(lambda text: text == text.strip())
TEXT_IDS = TEXT.map("x{}".format) | st.sampled_from(["NA", "nan", "null", "None", "007", "1e5", "true", '"x'])
FIRST_DAY, LAST_DAY = datetime.date(1980, 1, 1), datetime.date(2100, 1, 1)

FILE_WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "csv.zip": lambda frame, path: frame.to_csv(path, index=False, sep=";", lineterminator="\r\n"),
    "tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, date_format="iso"),
    "ndjson": lambda frame, path: pl.from_pandas(frame).write_ndjson(path),
    "parquet": pd.DataFrame.to_parquet,
    "arrow": lambda frame, path: pl.from_pandas(frame).write_ipc(path),
    "orc": pd.DataFrame.to_orc,
}
FRAME_CONVERTERS = [
    pl.from_pandas,
    pa.table,
    lambda frame: frame.to_dict("list"),
    pd.DataFrame.convert_dtypes,
]
ID_STRATEGIES = [
    TEXT_IDS,
    TEXT_IDS.map(str.encode),
    st.integers(-(2**63), 2**63 - 1),
    st.integers(1 - 2**53, 2**53 - 1).map(float),
    st.floats(-1e6, 1e6, width=32).map(np.float32),
    st.decimals(-(10**9), 10**9, places=2),
    st.uuids(),
    st.dates(FIRST_DAY, LAST_DAY),
    st.datetimes(datetime.datetime(1980, 1, 1), datetime.datetime(2100, 1, 1)),
]
COLUMN_TYPES = [list, np.array, pd.Series, pl.Series, pa.array]


def get_identity(value):
    text = value.decode() if isinstance(value, bytes) else value
    return unicodedata.normalize("NFC", text) if isinstance(text, str) else value


def make_id_lists(ids, min_size, max_size):
    return st.lists(ids, min_size=min_size, max_size=max_size, unique_by=get_identity)


@st.composite
def draw_frames(draw):
    users, lists, items = (
        draw(make_id_lists(draw(st.sampled_from([TEXT_IDS, st.integers(0, 2**62)])), 1, 4)) for _ in range(3)
    )
    times = st.integers(10**9, 2 * 10**9).map(lambda seconds: pd.Timestamp(seconds, unit="s"))

    def draw_columns(row_count, **strategies):
        return {
            name: draw(st.lists(values, min_size=row_count, max_size=row_count))
            for name, values in strategies.items()
        }

    tables = {
        "list_items": {
            "list_id": lists * len(items),
            "item_id": [item for item in items for _ in lists],
            **draw_columns(len(lists) * len(items), position=st.integers(0, 9)),
        },
        "user_items": {"user_id": users, **draw_columns(len(users), item_id=st.sampled_from(items))},
        "user_lists": {
            "user_id": users,
            **draw_columns(
                len(users), list_id=st.sampled_from(lists), timestamp=times, rating=st.integers(-1, 2)
            ),
        },
        "items": {"item_id": items, **draw_columns(len(items), title=TEXT, text=TEXT)},
        "lists": {
            "list_id": lists,
            **draw_columns(len(lists), owner_id=st.sampled_from(users), recommendable=st.booleans()),
        },
    }
    return {name: pd.DataFrame(columns) for name, columns in tables.items()}


@hypothesis.settings(SETTINGS, max_examples=25)
@hypothesis.given(draw_frames())
def test_every_format_and_frame_type_gives_the_same_dataset(frames):
    expected = listrec.from_frames(**frames)
    assert expected.item_positions.nnz == len(frames["list_items"])
    for convert_frame in FRAME_CONVERTERS:
        converted = {name: convert_frame(frame) for name, frame in frames.items()}
        assert listrec.from_frames(**converted).fingerprint == expected.fingerprint
    for suffix, write_frame in FILE_WRITERS.items():
        with tempfile.TemporaryDirectory() as directory:
            for name, frame in frames.items():
                write_frame(frame, Path(directory, f"{name}.{suffix}"))
            try:
                assert listrec.read(directory).fingerprint == expected.fingerprint, suffix
            except listrec.ListrecError as error:
                # A multiline record in which every line is also a complete row is ambiguous.
                assert "a quote joins" in str(error), suffix


@hypothesis.settings(SETTINGS, max_examples=4)
@pytest.mark.parametrize("id_strategy", ID_STRATEGIES, ids=range(len(ID_STRATEGIES)))
@hypothesis.given(data=st.data())
def test_any_id_that_trains_can_be_requested_in_the_same_type(id_strategy, data):
    """The user, list and item at each index share one id, and the user consumed that item."""
    ids = data.draw(make_id_lists(id_strategy, 3, 3))
    make_column = data.draw(st.sampled_from(COLUMN_TYPES))
    column = make_column(ids)
    dataset = listrec.from_frames(
        list_items={"list_id": column, "item_id": column},
        user_items={"user_id": column, "item_id": column},
        lists={"list_id": column, "title": ["first", "second", "third"]},
    )
    with tempfile.TemporaryDirectory() as workdir:
        run = support.train_run("pif", dataset, Path(workdir))
    for make_request in (lambda index: ids[index], lambda index: make_column(ids[index : index + 1])):
        assert run.recommend(make_request(1), k=1).title.tolist() == ["second"]
        assert run.recommend(items=make_request(2), k=1).title.tolist() == ["third"]
        assert set(run.recommend(ids[0], k=3, block=make_request(0)).title) == {"second", "third"}
        assert run.recommend(ids[0], k=3, allow={ids[0]: make_request(2)}).title.tolist() == ["third"]
