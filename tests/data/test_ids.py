"""Ids give the same text whatever their type or container."""

import datetime
import decimal
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from listrec_jax.data.dataset import Vocabulary
from listrec_jax.data.ids import normalize_id, normalize_id_array, normalize_ids
from listrec_jax.errors import ListrecError
from listrec_jax.storage.migrations.format_1 import find_id_aliases

UUID_TEXT = "123e4567-e89b-12d3-a456-426614174000"
PLUS_TWO_HOURS = datetime.timezone(datetime.timedelta(hours=2))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (3, "3"),
        (3.0, "3"),
        (-0.0, "0"),
        (np.float32(3), "3"),
        (np.float32(0.1), "0.1"),
        (np.uint64(2**64 - 1), "18446744073709551615"),
        (9780141439518.0, "9780141439518"),
        (b"3", "3"),
        (decimal.Decimal("30.00"), "30"),
        (decimal.Decimal("2.50"), "2.5"),
        (True, "true"),
        (uuid.UUID(UUID_TEXT), UUID_TEXT),
        (datetime.date(2024, 1, 5), "2024-01-05"),
        (datetime.datetime(2024, 1, 5), "2024-01-05"),
        (datetime.datetime(2024, 1, 5, 12, tzinfo=PLUS_TWO_HOURS), "2024-01-05 10:00:00"),
        ("cafe\u0301", "caf\u00e9"),
        ("cafe\u0301".encode(), "caf\u00e9"),
        ("7.0", "7.0"),
        ("nan", "nan"),
        (" 007", " 007"),
    ],
)
def test_every_container_gives_the_same_id(value, expected):
    array = pa.array([value])
    assert normalize_id(value) == normalize_id(array[0]) == expected
    assert normalize_id_array(array).to_pylist() == [expected]
    containers = [value, [value], {value}, iter([value]), np.array([value]), np.array(value), array]
    containers += [pa.chunked_array([array]), pd.Series([value]), pd.Index([value]), pl.Series([value])]
    containers += [pd.Series(array, dtype=pd.ArrowDtype(array.type)), pd.Series([value], dtype="category")]
    for container in containers:
        assert normalize_ids(container) == [expected], type(container)


@pytest.mark.parametrize("value", [None, np.nan, pd.NA, pd.NaT, np.datetime64("NaT", "s"), "", " \t", b""])
def test_missing_id_is_none_alone_and_an_error_in_a_request(value):
    assert normalize_id(value) is None
    with pytest.raises(ListrecError, match=r"missing or blank.*index 1"):
        normalize_ids(["dune", value])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (2.0**53, "too large for a float64"),
        (np.inf, "too large"),
        (pd.Series([2**24], dtype="float32"), "too large for a float32"),
        (pa.array([2.0**24], pa.float32()), "too large for a float32"),
        (b"\xff", "not valid UTF-8"),
        ("\ud83d", "not valid UTF-8"),
        ([["tide", "reef"]], "must be text"),
        (object(), "must be text"),
        (datetime.timedelta(days=1), "duration"),
        (pd.DataFrame({"list_id": ["a"]}), "data frame"),
        (pl.DataFrame({"list_id": ["a"]}), "data frame"),
        (pa.table({"list_id": ["a"]}), "data frame"),
    ],
)
def test_invalid_id_is_an_error(values, message):
    with pytest.raises(ListrecError, match=message):
        normalize_ids(values)


def test_find_index_matches_ids_that_were_stored_without_normalization():
    def make_vocabulary(ids):
        return Vocabulary(pa.array(ids), aliases=find_id_aliases(pa.array(ids)))

    vocabulary = make_vocabulary(["2.0000000001e+10", "7.0", "cafe\u0301", "dune"])
    requested = normalize_ids([20000000001.0, "7.0", "cafe\u0301", "dune", 7, "2.0000000001e+10"])
    assert [vocabulary.find_index(value) for value in requested] == [0, 1, 2, 3, None, 0]
    assert make_vocabulary(["10.0", "7.0"]).find_index(normalize_id(7.0)) == 1
