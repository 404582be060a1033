"""`where` and `max_per`, against a scan of the unfiltered ranking."""

import io
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import support

import listrec_jax as listrec

USER_IDS = ["u001", "u017", "u123", "zed"]


def make_lists_table():
    lists, rng = support.make_small_tables()["lists"], np.random.default_rng(0)
    return lists.assign(
        language=rng.choice(["en", "fr", "de", None], len(lists), p=[0.86, 0.06, 0.06, 0.02]),
        year=rng.choice([2020, 2021, 2022, 2023, np.nan], len(lists)),
        free=rng.random(len(lists)) < 0.5,
        price=rng.choice(["2.50", "007", "10"], len(lists)),
        owner_id=rng.choice(["", *(f"u{index}" for index in range(200, 208))], len(lists)),
    )


LISTS = make_lists_table().set_index("list_id")
ATTRIBUTES = ["language", "year", "free", "price"]


@pytest.fixture(scope="module")
def dataset():
    tables = support.make_small_tables() | {"lists": make_lists_table()}
    return listrec.from_frames(**tables, list_attributes=ATTRIBUTES)


@pytest.fixture(scope="module")
def workdir(dataset, tmp_path_factory):
    return support.train_run("pif", dataset, tmp_path_factory.mktemp("filters")).workdir


@pytest.fixture
def run(workdir):
    return listrec.load(workdir)


def scan_with_caps(list_ids, max_per):
    kept, counts = [], Counter()
    for list_id in list_ids:
        keys = [(column, LISTS.at[list_id, column]) for column in max_per]
        keys = [(column, value) for column, value in keys if pd.notna(value) and value != ""]
        if all(counts[key] < max_per[key[0]] for key in keys):
            kept.append(list_id)
            counts.update(keys)
    return kept


@pytest.mark.parametrize(
    ("where", "is_match"),
    [
        ({"language": "fr"}, LISTS.language == "fr"),
        ({"language": ["fr", "de"], "free": True}, LISTS.language.isin(["fr", "de"]) & LISTS.free),
        *[({"year": year}, LISTS.year == 2021) for year in (2021, 2021.0, "2021", "2021.0", np.int16(2021))],
        *[({"free": flag}, ~LISTS.free) for flag in (False, "false", "False", np.False_)],
        *[({"price": price}, LISTS.price == "2.50") for price in (2.5, "2.50")],
        ({"price": 7}, LISTS.price == "007"),
        ({"language": [None, "de"]}, LISTS.language.isna() | (LISTS.language == "de")),
        ({"owner_id": "u201"}, LISTS.owner_id == "u201"),
        *[({"language": values}, LISTS.language == "xx") for values in ([], "xx", "EN")],
    ],
)
def test_where_equals_allow(run, where, is_match):
    allow = LISTS.index[is_match]
    item_id = support.make_small_tables()["list_items"].item_id.mode()[0]
    for query in (
        lambda **filters: run.recommend(USER_IDS, fallback=True, **filters),
        lambda **filters: run.similar_lists(["l001", "l002"], **filters),
        lambda **filters: run.lists_for_item(item_id, **filters),
    ):
        pd.testing.assert_frame_equal(query(where=where), query(allow=allow))


def test_unknown_where_value_is_counted(run):
    assert run.recommend("u001", where={"language": ["en", "xx"]}).attrs["skipped"] == {"where": 1}


@pytest.mark.parametrize("max_per", [{"owner_id": 1}, {"language": 2}, {"language": 3, "year": 1}])
@pytest.mark.parametrize("k", [3, 8, 200])
def test_max_per_matches_a_scan_of_the_full_ranking(run, max_per, k):
    for key, query in {
        "user_id": lambda **options: run.recommend(USER_IDS, fallback=True, **options),
        "query_list_id": lambda **options: run.similar_lists(["l001", "l002", "l003"], **options),
    }.items():
        actual = query(k=k, max_per=max_per).set_index([key, "list_id"]).score
        for query_id, ranking in query(k=200).set_index("list_id").groupby(key):
            expected = ranking.score[scan_with_caps(ranking.index, max_per)[:k]]
            pd.testing.assert_series_equal(actual[query_id], expected)


def test_max_per_with_variety_fills_k(run):
    results = run.recommend(USER_IDS[:3], k=6, variety=0.5, max_per={"language": 2}, explain=True)
    for _, list_ids in results.groupby("user_id").list_id:
        assert len(scan_with_caps(list_ids, {"language": 2})) == 6


def test_max_per_selects_the_best_feasible_list_at_each_coverage_step(dataset, tmp_path):
    run, max_per = support.train_run("max_credit", dataset, tmp_path), {"language": 2, "owner_id": 1}
    for user_id, actual in run.recommend(USER_IDS[:3], k=6, max_per=max_per, distinct=False).groupby(
        "user_id"
    ):
        selected = []
        for _ in range(6):
            feasible = [key for key in LISTS.index if scan_with_caps([*selected, key], max_per)[-1] == key]
            expected = run.recommend(user_id, k=len(selected) + 1, allow=selected + feasible, distinct=False)
            selected = expected.list_id.tolist()
        assert actual.list_id.tolist() == selected
        np.testing.assert_allclose(actual.score, expected.score, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"where": {"lang": "en"}}, "unknown column 'lang'.*language"),
        ({"max_per": {3: 1}}, "unknown column 3"),
        ({"where": "language=en"}, "must be a dict"),
        ({"where": {"language": {"not": "en"}}}, "a value or a list"),
        *[({"where": {"language": [value]}}, "must be one text") for value in (["en"], 10**5000)],
        *[({"max_per": {"year": limit}}, "at least 1") for limit in (0, 1.5, "2", True, None)],
    ],
)
def test_invalid_filter_is_an_error(run, arguments, message):
    with pytest.raises(listrec.ListrecError, match=message):
        run.recommend("u001", **arguments)


def test_lists_and_items_frames(run):
    list_items = support.make_small_tables()["list_items"]
    lists = run.lists.set_index("list_id")
    assert run.list_attributes == ATTRIBUTES
    for column in ("title", "owner_id", "recommendable", "language", "price"):
        assert lists[column].tolist() == LISTS[column].fillna("").tolist()
    assert set(lists.year) == {"2020", "2021", "2022", "2023", ""}
    assert lists.item_count.to_dict() == list_items.groupby("list_id").size().to_dict()
    list_counts = list_items.query("list_id != @support.PRIVATE").groupby("item_id").size()
    assert (
        run.items.query("list_count > 0").set_index("item_id").list_count.to_dict() == list_counts.to_dict()
    )

    frame = run.lists
    frame.loc[:, "recommendable"] = False
    assert len(run.recommend("u001")) == 10


def test_filter_flags(run, cli):
    flags = "--users=u001 --where=language=en,fr --where=language= --where=free=true"
    flags += " --max_per=owner_id=3 --max_per=owner_id=1"
    output = cli("recommend", f"--workdir={run.workdir}", *flags.split())[1]
    where = {"language": ["en", "fr", None], "free": True}
    expected = run.recommend("u001", where=where, max_per={"owner_id": 1})
    assert pd.read_csv(io.StringIO(output)).list_id.tolist() == expected.list_id.tolist()


def test_added_lists_have_attributes(run, cli, tmp_path):
    run.add_lists({"new": ["i001"], "plain": ["i002"]}, attributes={"new": {"language": "nl"}}, persist=False)
    assert run.recommend("u001", where={"language": "nl"}).list_id.tolist() == ["new"]
    assert run.recommend("u001", where={"language": None}, allow=["new", "plain"]).list_id.tolist() == [
        "plain"
    ]

    (tmp_path / "new.csv").write_text("list_id,item_id,language\nother,i001,sv\n")
    flags = f"--workdir={run.workdir}", f"--add_lists={tmp_path / 'new.csv'}", "--where=language=sv"
    assert pd.read_csv(io.StringIO(cli("recommend", *flags)[1])).list_id.tolist() == ["other"]
