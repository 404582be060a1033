"""The meaning of the tables, and the checks across them."""

import numpy as np
import pandas as pd
import pytest
from support import CASES

import listrec_jax as listrec
from listrec_jax import ListrecError
from listrec_jax._internal import resources


def get_target_ids(pairs, vocabulary):
    return vocabulary.ids.take(pairs.targets).to_pylist()


def test_bookclub(get_item_ids, monkeypatch):
    monkeypatch.chdir(CASES)
    dataset = listrec.read("bookclub")
    assert [dataset.counts[name] for name in ("users", "lists", "items")] == [4, 5, 7]
    assert {"007", "7", "7.0", "NA", "null"} <= dataset.catalog.items.index.keys()
    assert "nan" in dataset.catalog.users.index
    assert get_item_ids(dataset, "voyages") == ["7.0", "odyssée", "null"]
    assert dataset.notes["repeated pairs in user_items, counted once"] == 1
    assert not dataset.is_research_layout and not dataset.is_synthetic


def test_fingerprint_equals_that_in_stored_runs(bookclub_fingerprint):
    assert bookclub_fingerprint == {
        "users": "3227b4dbb0803b5c",
        "lists": "9d99759c57f6569a",
        "items": "39be695e0be5f5b5",
        "list_items": "556d13e906836ff6",
        "user_items": "61eb5ac891ed8e45",
        "user_lists": "04c0274237fee627",
    }


def test_dropped_follows_are_counted(directory, caplog):
    with (directory / "user_lists.csv").open("a") as file:
        file.write("u1,gone\nu1,empty\nu3,empty\n")
    assert listrec.read(directory).counts["user_lists"] == 6
    assert "unknown lists, left out: 1" in caplog.text
    assert "no items, left out: 2" in caplog.text


def test_repeated_item_keeps_its_first_position(get_item_ids):
    dataset = listrec.from_frames(
        list_items={"list_id": ["a"] * 4, "item_id": ["z", "y", "z", "x"]},
        user_items={"user_id": [1], "item_id": ["x"]},
    )
    assert get_item_ids(dataset, "a") == ["z", "y", "x"]
    assert sorted(dataset.item_positions.data) == [1, 2, 3]


def test_table_beyond_the_index_range_is_an_error(monkeypatch):
    monkeypatch.setattr(resources, "MAX_INDEX", 5)
    with pytest.raises(ListrecError, match="8 rows of list_items do not fit"):
        listrec.read(CASES / "bookclub")


@pytest.mark.parametrize(("min_rating", "positives"), [(None, "cde"), (0, "bcde"), (3.1, "de"), (5, "e")])
def test_low_rating_is_not_a_positive(min_rating, positives):
    ids, ratings = list("abcde"), np.array([-1, 0, 1, 3.1, np.nan], np.float32)
    dataset = listrec.from_frames(
        list_items={"list_id": ids, "item_id": ids},
        user_items={"user_id": "ann", "item_id": ids, "rating": ratings},
        user_lists={"user_id": "ann", "list_id": ids, "rating": ratings},
        min_rating=min_rating,
    )
    assert get_target_ids(dataset.consumed, dataset.catalog.items) == list(positives)
    assert get_target_ids(dataset.follows, dataset.catalog.lists) == list(positives)
    assert get_target_ids(dataset.disliked_lists, dataset.catalog.lists) == sorted(set(ids) - set(positives))


@pytest.mark.parametrize(
    ("rating", "is_positive"),
    [("0,5", True), ("\u22121", False), ("NA", True), ("True", True), ("false", False)],
)
def test_rating_written_as_text(rating, is_positive):
    dataset = listrec.from_frames(
        list_items={"list_id": ["a", "b"], "item_id": "dune"},
        user_lists={"user_id": "ann", "list_id": ["a", "b"], "rating": ["1", rating]},
    )
    assert dataset.counts["user_lists"] == 1 + is_positive


def test_latest_rating_of_a_pair_decides_and_a_dislike_wins_ties():
    rows = [("a", 1, -1), ("a", 2, 1), ("b", 1, 1), ("b", 2, -1), ("c", 1, 1), ("c", 1, -1), ("d", 1, 1)]
    follows = pd.DataFrame(rows, columns=["list_id", "timestamp", "rating"]).assign(user_id="ann")
    list_items = {"list_id": list("abcd"), "item_id": "dune"}
    timed = listrec.from_frames(list_items=list_items, user_lists=follows)
    assert (get_target_ids(timed.follows, timed.catalog.lists), timed.follows.times.tolist()) == (
        ["a", "d"],
        [2, 1],
    )
    assert get_target_ids(timed.disliked_lists, timed.catalog.lists) == ["b", "c"]
    untimed = listrec.from_frames(list_items=list_items, user_lists=follows.drop(columns="timestamp"))
    assert get_target_ids(untimed.disliked_lists, untimed.catalog.lists) == ["a", "b", "c"]


def test_min_rating_that_cannot_apply_is_an_error(bookclub_frames):
    with pytest.raises(ListrecError, match=r"neither .* has a rating column"):
        listrec.from_frames(**bookclub_frames, min_rating=4)
    bookclub_frames["user_lists"]["rating"] = 3
    with pytest.raises(ListrecError, match="must be a finite number"):
        listrec.from_frames(**bookclub_frames, min_rating=float("nan"))
    with pytest.raises(ListrecError, match="no positive pair"):
        listrec.from_frames(**bookclub_frames | {"user_items": None}, min_rating=4)


def test_stripped_zeros_are_an_error():
    with pytest.raises(ListrecError, match=r"lists\.csv, line 2: list_id '7' does not match '007'"):
        listrec.read(CASES / "stripped-zeros")


def test_empty_text_formula_is_an_error():
    with pytest.raises(ListrecError, match=r"line 3: item_id .* is an empty id"):
        listrec.read(CASES / "empty-isbn", {"item_id": "ISBN13", "list_id": "Bookshelves"})


def test_float_owner_saved_as_csv_is_an_error(tmp_path):
    for path in (CASES / "float-owner").iterdir():
        pd.read_csv(path).to_csv(tmp_path / path.name, index=False)
    with pytest.raises(ListrecError, match=r"owner_id '20000000001\.0' does not match '20000000001'"):
        listrec.read(tmp_path)


@pytest.mark.parametrize(
    ("original_id", "changed_id"),
    [
        ("12", "12.0"),
        ("12", "'12"),
        ("1.10", "1.1"),
        ("+4412", "4412"),
        ("1200", "1,200"),
        ("true", "TRUE"),
        ("1-2", "2-Jan"),
        ("9780141439518", "9.78014E+12"),
        ("1234567890123456789", "1234567890123450000"),
        ("-sea", "#NAME?"),
    ],
)
def test_private_list_id_that_a_spreadsheet_changed_is_an_error(original_id, changed_id):
    with pytest.raises(ListrecError, match="lists, row 1: list_id") as error:
        listrec.from_frames(
            list_items={"list_id": [original_id, "sea"], "item_id": "tide"},
            lists={"list_id": [changed_id, "sea"], "recommendable": [False, True]},
            user_items={"user_id": ["ann"], "item_id": "tide"},
        )
    assert repr(changed_id) in str(error.value)


def test_private_list_without_items_is_harmless():
    dataset = listrec.from_frames(
        list_items={"list_id": ["1234567890123456789", "7", "007"], "item_id": "tide"},
        lists={"list_id": ["1234567890123456788", "7"], "recommendable": False},
        user_items={"user_id": ["ann"], "item_id": "tide"},
    )
    assert dataset.catalog.lists.ids.filter(dataset.catalog.recommendable).to_pylist() == [
        "007",
        "1234567890123456789",
    ]


@pytest.mark.parametrize("item_id", ["['tide', 'reef']", '["tide"]', "[1, 2]"])
def test_list_written_as_text_is_an_error(item_id):
    with pytest.raises(ListrecError, match="is a list written as text"):
        listrec.from_frames(
            list_items={"list_id": "sea", "item_id": [item_id, "tide"]},
            user_items={"user_id": ["ann"], "item_id": "tide"},
        )
