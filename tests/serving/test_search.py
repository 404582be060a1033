"""`search_lists`, and `text` in complete_lists."""

import numpy as np
import pandas as pd
import pytest
import support

import listrec_jax as listrec
from listrec_jax import ListrecError

LISTS = {
    "cozy": ("Cozy mysteries", "abc"),
    "untitled": ("", "abd"),
    "french": ("Été à Paris", "ef"),
    "space": ("Space operas", "gh"),
    "more-space": ("Space westerns", "ij"),
    "secret": ("Divorce planning", "gk"),
}


def make_dataset():
    list_items = [(key, item) for key, (_, items) in LISTS.items() for item in items]
    titles = [title for title, _ in LISTS.values()]
    return listrec.from_frames(
        list_items=pd.DataFrame(list_items, columns=["list_id", "item_id"]),
        lists={"list_id": list(LISTS), "title": titles, "recommendable": [key != "secret" for key in LISTS]},
        items={"item_id": ["h", "f"], "title": ["Dune Messiah", "Zazie"]},
        user_items={"user_id": ["ann", "bob"], "item_id": ["g", "i"]},
    )


@pytest.fixture
def run(tmp_path):
    return support.train_run("pif", make_dataset(), tmp_path / "run")


def search_ids(run, text, **options):
    return run.search_lists(text, **options).list_id.tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cozy mysteries", ["cozy", "untitled"]),
        ("COZY!", ["cozy", "untitled"]),
        *((typo, ["cozy", "untitled"]) for typo in ("mystreies", "msteries", "mysteriess", "misteries")),
        ("ete a paris", ["french"]),
        ("Spáce opéras", ["space", "more-space"]),
        ("dune", ["space"]),
        *((text, []) for text in ("divorce", "divorse", "qwzx", "", " ?! ")),
    ],
)
def test_lists_are_found_by_words_items_and_related_items(run, text, expected):
    assert search_ids(run, text) == expected


def test_user_filters_and_edits_apply(run):
    assert (
        search_ids(run, "space", user="ann")[0] == "space"
        and search_ids(run, "space", user="bob")[0] == "more-space"
    )
    assert search_ids(run, "space", user="nobody", block="space") == ["more-space"]
    run.add_lists({"new": ["e", "k"]}, titles={"new": "Gardening"})
    run.add_lists(titles={"cozy": "Whodunits"})
    assert search_ids(run, "gardenin")[0] == "new" and search_ids(run, "whodunits") == ["cozy", "untitled"]
    assert not search_ids(run, "cozy")
    run.withdraw("cozy", items="h")
    assert not search_ids(run, "whodunits") and not search_ids(run, "dune")
    with pytest.raises(ListrecError, match="at most 1,000 characters"):
        run.search_lists("a" * 1001)


def test_command(cli, run):
    status, output, _ = cli(
        "search", f"--workdir={run.workdir}", "--text=space", "--user=bob", "--offset=1", "--distinct=false"
    )
    assert status == 0 and output.splitlines()[1].startswith("2,space,")


def test_list_is_completed_from_its_title(tmp_path, run):
    completer = support.train_run("list_knn", make_dataset(), tmp_path / "completion", task="complete_lists")
    result = completer.recommend(text="a cozy evening", k=3, explain=True)
    assert set(result.item_id) == set("abc") and set(result.reason_type) == {"title"}
    assert completer.recommend(text="space", items=["g"], k=1).item_id.tolist() == ["h"]
    terms = completer.explain(text="space", items=["g"], k=3).groupby(["side", "rank"]).value.sum()
    np.testing.assert_allclose(
        terms["item"], completer.recommend(text="space", items=["g"], k=3).score, atol=1e-5
    )
    assert set(completer.recommend(text="divorce").source) == {"popular"}
    with pytest.raises(ListrecError, match="search_lists"):
        run.recommend(text="cozy")
