"""Ids of every type, and restrictions, in requests and edits."""

import decimal
import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import support

import listrec_jax as listrec

pytestmark = pytest.mark.xdist_group("requests")

COMPOSED_ID = "café"
DECOMPOSED_ID = unicodedata.normalize("NFD", COMPOSED_ID)
CONTENTS = {"10": "123", "11": "34", "12": "45", "007": "35", "private": "36", COMPOSED_ID: "13"}
PUBLIC_IDS = set(CONTENTS) - {"private"}


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    """User 1 follows nothing, user 2 follows list 12, and user 3 dislikes list 11."""
    list_items = [(list_id, item_id) for list_id, item_ids in CONTENTS.items() for item_id in item_ids]
    dataset = listrec.from_frames(
        list_items=pd.DataFrame(list_items, columns=["list_id", "item_id"]),
        user_items=pd.DataFrame({"user_id": [1, 1, 2, 3], "item_id": [1, 3, 4, 3]}),
        user_lists=pd.DataFrame({"user_id": [2, 3], "list_id": ["12", "11"], "rating": [1, -1]}),
        lists=pd.DataFrame({"list_id": ["private"], "recommendable": [False]}),
        items=pd.DataFrame({"item_id": range(1, 7), "text": ["sea ship", "spy ship"] * 3}),
    )
    return support.train_run("max_credit", dataset, tmp_path_factory.mktemp("run"), model__topics=2).workdir


@pytest.fixture
def run(workdir, copy_run):
    return listrec.load(copy_run(workdir))


def get_list_ids(run, *users, **arguments):
    return set(run.recommend(*users, k=50, **arguments).list_id)


@pytest.mark.parametrize("convert", [int, float, np.float32, np.int8, decimal.Decimal, str.encode])
def test_every_argument_normalizes_ids(run, convert):
    def run_requests(convert):
        user_id, item_id, list_id = map(convert, ("1", "3", "10"))
        return [
            run.recommend(user_id, items=[convert("5")], lists=list_id),
            run.recommend(items={user_id: [item_id]}, block={user_id: list_id}),
            run.recommend(user_id, allow={user_id: [list_id]}),
            run.recommend(user_id, novelty={user_id: 5.0}, diversity=pd.Series({user_id: 2.0})),
            run.similar_lists(list_id),
            run.lists_for_item(item_id, block=[list_id]),
        ]

    for actual, expected in zip(run_requests(convert), run_requests(str), strict=True):
        pd.testing.assert_frame_equal(actual, expected)
    assert not run_requests(convert)[3].equals(run.recommend("1"))

    run.add_lists(
        {convert("20"): [convert("3")]}, titles={convert("20"): "New"}, owners={convert("20"): convert("1")}
    )
    run.withdraw(convert("10"))
    assert get_list_ids(run, "1") == PUBLIC_IDS - {"10"}
    assert run.recommend("2", allow="20").title.tolist() == ["New"]


@pytest.mark.parametrize(
    "make_column", [tuple, set, iter, np.array, pd.Series, pd.Index, pl.Series, pa.array]
)
def test_block_accepts_any_collection(run, make_column):
    assert get_list_ids(run, 1, block=make_column([10.0, 11.0])) == PUBLIC_IDS - {"10", "11"}


def test_series_of_lists_is_per_user(run):
    blocks = (
        pd.DataFrame({"user_id": [1, 1, 2], "list_id": [10, 11, 11]}).groupby("user_id").list_id.agg(list)
    )
    expected = run.recommend([1, 2, 3], block={"1": ["10", "11"], "2": ["11"]})
    assert run.recommend([1, 2, 3], block=blocks).equals(expected)
    assert run.recommend([1, 2, 3], block=blocks.reindex([1, 2, 3])).equals(expected)
    assert run.recommend(lists=blocks).equals(run.recommend(lists=blocks.to_dict()))


def test_decomposed_id_matches_composed_id(run):
    assert get_list_ids(run, 1, block=DECOMPOSED_ID) == PUBLIC_IDS - {COMPOSED_ID}
    run.withdraw(DECOMPOSED_ID)
    assert get_list_ids(run, 1) == PUBLIC_IDS - {COMPOSED_ID}


def test_blocking_an_unknown_list_or_another_user_is_harmless(run):
    assert get_list_ids(run, 1, block=["unknown", 99]) == PUBLIC_IDS
    assert get_list_ids(run, 1, block={2: [10]}) == PUBLIC_IDS
    results = run.recommend(1, block={1: [10, "unknown"], "zed": [11]})
    assert set(results.list_id) == PUBLIC_IDS - {"10"}
    assert results.attrs["skipped"] == {"block": 1, "block keys": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"users": 1, "block": [7]}, "'7', which resembles '007'"),
        ({"users": 1, "block": ["10.0"]}, "resembles '10'"),
        ({"users": 1, "block": {1: "10,11"}}, "resembles '10'"),
        ({"users": 1, "block": {"1.0": [10], 2: [10]}}, "resembles '1'"),
        ({"users": 1, "block": {"zed": [10]}}, "no key of `block`"),
        ({"users": 1, "allow": {"zed": [10]}}, "no key of `allow`"),
        ({"items": [1], "block": {1: [10]}}, "names no user"),
        ({"users": 1, "block": {1: [10], "1": [11]}}, "more than one key"),
        ({"users": 1, "block": [[10, 11]]}, "`block`"),
        ({"users": 1, "block": pd.DataFrame({"list_id": [10]})}, "`block`.*data frame"),
        ({"users": [1, None]}, "`users`.*missing"),
        ({"users": 1, "all_users": True}, "exclude each other"),
        ({"users": 1, "novelty": {1: -1.0}}, "`novelty` must be finite and >= 0, got -1.0 for user '1'"),
        ({"users": 1, "diversity": "high"}, "`diversity` must be"),
        ({"users": 1, "variety": float("nan")}, "`variety` must be"),
        ({"users": 1, "k": 2.5}, "`k` must be"),
    ],
)
def test_invalid_request_raises(run, arguments, message):
    with pytest.raises(listrec.ListrecError, match=message):
        run.recommend(**arguments)


def test_disliked_list_is_hidden_from_its_user(run):
    assert get_list_ids(run, 3) == get_list_ids(run, 3, include_seen=True) == PUBLIC_IDS - {"11"}
    assert get_list_ids(run, 2) == PUBLIC_IDS - {"12"}
    run.add_lists({"new": [3]}, owners={"new": "zed"})
    assert get_list_ids(run, 3) == PUBLIC_IDS - {"11"} | {"new"}


def test_unknown_owner_is_never_recommended_their_list(run):
    run.add_lists({"new": [3]}, owners={"new": "zed"})
    run.add_lists({"new": [3, 4]}, owners={"new": None})
    for arguments in (
        {},
        {"fallback": True},
        {"items": {"zed": [3]}},
        {"include_seen": True, "explain": True},
    ):
        assert get_list_ids(run, "zed", distinct=False, **arguments) == PUBLIC_IDS
    results = run.recommend(all_users=True, allow="new", distinct=False)
    assert results.user_id.tolist() == ["1", "2", "3"]


def test_edit_keeps_a_list_private_unless_recommendable_is_given(run):
    run.add_lists({"private": [1], "draft": [1], "new": [1]}, recommendable={"draft": False})
    run.add_lists({"draft": [2]})
    run.add_lists({10: [2]}, recommendable=False)
    assert get_list_ids(run, 1) == PUBLIC_IDS - {"10"} | {"new"}
    run.add_lists({"draft": [2]}, recommendable=True)
    assert "draft" in get_list_ids(run, 1)


def test_withdrawal_outlasts_additions_and_edits(run):
    run.withdraw([10, "later"])
    run.add_lists({10: [1], "later": [1]})
    run.add_lists({"later": [1]}, recommendable=True)
    assert get_list_ids(run, 1) == PUBLIC_IDS - {"10"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"owners": {"other": 1}}, "`owners` has keys that `contents` lacks: 'other'"),
        ({"owners": {"new": "1.0"}}, "resembles '1'"),
        ({"owners": "ann"}, "`owners` must be a dict"),
        ({"recommendable": {"other": False}}, "`recommendable` has keys"),
        ({"titles": {"new": "x" * 1001}}, "title of list 'new' may have 1,000 characters"),
        ({"contents": {"x" * 5000: [1]}}, "a list id may have 4,096 characters"),
        ({"contents": None, "titles": {"new": "New"}}, "give its items"),
        ({"recommendable": "false"}, "True or False"),
        ({"recommendable": ["new"]}, "True or False"),
        ({"contents": {}, "recommendable": {"010": False}}, "resembles '10'"),
        ({"contents": {"new": ["unknown"]}}, "no item"),
    ],
)
def test_invalid_edit_raises_and_changes_nothing(run, arguments, message):
    with pytest.raises(listrec.ListrecError, match=message):
        run.add_lists(**{"contents": {"new": [1]}} | arguments)
    assert get_list_ids(run, 1) == PUBLIC_IDS


@pytest.mark.parametrize("lists", [{"1": ["10"]}, 7, "10,11"])
def test_withdrawal_that_would_not_apply_raises(run, lists):
    with pytest.raises(listrec.ListrecError, match="`withdraw`"):
        run.withdraw(lists)
