"""A timestamp is read exactly, or is an error."""

import datetime

import pandas as pd
import pyarrow as pa
import pytest

import listrec_jax as listrec
from listrec_jax import ListrecError

MARCH_4, MARCH_25 = 1709510400, 1711324800  # midnight UTC, 2024


def read_csv_times(directory, times):
    rows = [f'u2,{list_id},"{time}"' for list_id, time in zip(["poems", "spies"], times, strict=True)]
    (directory / "user_lists.csv").write_text("\n".join(["user_id,list_id,timestamp", *rows]), "utf-8")
    return listrec.read(directory).follows.times.tolist()


def read_frame_times(times):
    list_ids = [f"l{index:03}" for index in range(len(times))]
    dataset = listrec.from_frames(
        list_items={"list_id": list_ids, "item_id": "dune"},
        user_lists={"user_id": "ann", "list_id": list_ids, "timestamp": times},
    )
    return dataset.follows.times.tolist()


@pytest.mark.parametrize(
    "times",
    [
        ("2024-03-04", "2024-03-25"),
        ("2024-03-04T01:00:00+01:00", "2024-03-25 00:00:00Z"),
        ("2024-03-04T01:00:00+01:00", "2024-03-25 00:00:00"),
        ("2024/03/04", "2024/03/25"),
        ("04/03/2024", "25/03/2024"),
        ("3/4/2024 12:00 AM", "3/25/2024 12:00 AM"),
        ("3/4/24", "3/25/24 0:00"),
        ("04.03.2024 00:00", "25.03.2024"),
        ("2024-03-04", "25.03.2024"),
        ("2024-03-04", "20240325"),
        ("4 Mar 2024", "March 25, 2024"),
        ("4-Mar-24", "25MAR2024"),
        ("2024年3月4日", "2024. 3. 25."),
        ("20240304", "20240325"),
        ("202403040000", "202403250000"),
        ("20240304000000", "20240325000000"),
        ("1709510400", "1711324800"),
        ("1709510400000", "1711324800000"),
        ("1.7095104e+18", "1711324800000000000"),
    ],
)
def test_date_format(directory, times):
    assert read_csv_times(directory, times) == [MARCH_4, MARCH_25]


@pytest.mark.parametrize(
    "text",
    [
        "Jan 5, 2024, 9:15 PM GMT+02:00",
        "Jan 5, 2024 at 7:15\u202fp.m.",
        "2024-01-05 21:15 UTC+2",
        "2024-01-05 19:15:00 +0000 UTC",
        "2024-01-05 22:15:00 +0300 +03",
        "2024-01-05 19:15:00.000000 UTC",
        "2024-01-05 14:15:00-05",
        "2024-01-06T00:45:00+05:30",
        "2024-01-05t19:15:00,0z",
        "2024-01-05T20:15:00+01:00[Europe/Paris]",
        "20240105T211500+0200",
        "Fri, 05 Jan 2024 19:15:00 GMT",
        "Fri Jan 05 19:15:00 +0000 2024",
        "Fri Jan  5 19:15:00 UTC 2024",
        "Fri Jan 05 2024 20:15:00 GMT+0100 (Central European Standard Time)",
        "Friday, January 5th, 2024 7:15pm",
        "05/Jan/2024:19:15:00 +0000",
        "19:15 5 January 2024",
    ],
)
def test_time_of_day_and_offset(text):
    assert read_frame_times([text]) == [
        datetime.datetime(2024, 1, 5, 19, 15, tzinfo=datetime.UTC).timestamp()
    ]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (("03/04/2024", "05/06/2024"), "line 2.*day and month"),
        (("25/04/2024", "04/26/2024"), "line 3.*month first"),
        (("25.04.2024", "03/04/2024"), "line 3.*day and month"),
        (("25/04/2024", "24/01/31"), "line 3.*day and year"),
        (("2024-03-04", "02:33.4"), "line 3.*not a date"),
        (("2024-03-04", "10:00"), "line 3.*not a date"),
        (("2024-03-04", "March 25"), "line 3.*not a date"),
        (("2024-03-04", "now"), "line 3.*'now'"),
        (("2024-03-04", "2024-02-30"), "line 3.*not a date"),
        (("2024-03-04", "2024-03-25 10:00 CST"), "line 3.*not a date"),
        (("2024-03-04", "2024-03-25+02:00"), "line 3.*not a date"),
        (("2024-03-04", "2024-03-25 13:00 AM"), "line 3.*invalid time of day"),
        (("2024-03-04", "9999-12-31"), "line 3.*outside the years"),
        (("0001-01-01T00:00:00Z", "2024-03-04"), "line 2.*outside the years"),
        (("2024-03-04", ""), "line 3.*empty"),
        (("2024-03-04", "1711324800"), "line 3.*not a date"),
        (("1709510400", "later"), "line 3.*not a number"),
        (("1700000000", "1600000000000"), "line 2.*not in milliseconds"),
        (("20240304", "1711324800"), "line 3.*not a date"),
        (("20240304", "20240231"), "line 3.*not a date"),
    ],
)
def test_ambiguous_or_invalid_time_is_an_error(directory, times, message):
    with pytest.raises(ListrecError, match=f"user_lists.csv, {message}"):
        read_csv_times(directory, times)


@pytest.mark.parametrize(
    "times",
    [
        [datetime.date(2024, 3, 4)],
        pa.array([datetime.date(2024, 3, 4)]),
        pa.array([MARCH_4], pa.timestamp("s", "Asia/Tokyo")),
        [pd.Timestamp("2024-03-04 09:00", tz="Asia/Tokyo")],
        pd.Categorical(["2024-03-04"]),
        [MARCH_4 * 1e3],
    ],
)
def test_typed_column(times):
    assert read_frame_times(times) == [MARCH_4]


def test_small_numbers_are_a_counter():
    assert read_frame_times([0, 7, 20240304, 30_000_000]) == [0, 7, 20240304, 30_000_000]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (pa.array([datetime.time(10)]), "holds time64"),
        (pd.to_timedelta([1], "h"), "holds duration"),
        ([datetime.time(10)], "not a date"),
        (pa.array([datetime.date(9999, 12, 31)]), "outside the years"),
        ([datetime.datetime.max], "outside the years"),
        (pd.to_datetime(["2024-03-04", None]), "row 2: timestamp is empty"),
    ],
)
def test_invalid_typed_column_is_an_error(times, message):
    with pytest.raises(ListrecError, match=message):
        read_frame_times(times)


def test_counters_in_one_table_and_dates_in_the_other_are_an_error(bookclub_frames):
    bookclub_frames["user_items"]["timestamp"] = 45_000
    bookclub_frames["user_lists"]["timestamp"] = "2024-03-04"
    with pytest.raises(ListrecError, match="different scales"):
        listrec.from_frames(**bookclub_frames)
