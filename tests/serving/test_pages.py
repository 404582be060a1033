"""Near-duplicates, paging, and the requests of an item's page."""

import itertools

import numpy as np
import pandas as pd
import pytest
import support

import listrec_jax as listrec
from listrec_jax import ListrecError
from listrec_jax._internal import csr
from listrec_jax.data import duplicates


def make_contents(rng, list_count=150):
    """Returns sets of items, many of which are edited copies of earlier ones."""
    contents = []
    for _ in range(list_count):
        if contents and rng.random() < 0.6:
            items = [item for item in contents[rng.integers(len(contents))] if rng.random() < 0.95]
            contents.append({*items, *rng.integers(300, size=rng.integers(2) if items else 1).tolist()})
        else:
            contents.append(set(rng.integers(300, size=rng.integers(1, 25)).tolist()))
    return contents


def are_similar(first, second):
    return 5 * len(first & second) >= 4 * len(first | second)


@pytest.mark.parametrize("seed", range(3))
def test_index_has_the_pairs_of_a_direct_comparison(seed):
    contents = make_contents(np.random.default_rng(seed))
    list_items = csr.from_rows([*contents, []], 300)
    index = duplicates.DuplicateIndex.from_signatures(
        list_items, duplicates.compute_signatures(list_items), np.arange(151)
    )
    found = index.find_duplicates(csr.from_rows([[row] for row in range(151)], 151)).toarray() > 0
    expected = np.pad([[are_similar(first, second) for first in contents] for second in contents], (0, 1))
    np.testing.assert_array_equal(found & ~np.eye(151, dtype=bool), expected & ~np.eye(151, dtype=bool))


@pytest.fixture(scope="module")
def tables():
    rng = np.random.default_rng(0)
    contents = make_contents(rng)
    return {
        "list_items": pd.DataFrame(
            [(key, item) for key, items in enumerate(contents) for item in items],
            columns=["list_id", "item_id"],
        ),
        "user_lists": pd.DataFrame(
            {"user_id": rng.integers(60, size=400), "list_id": rng.integers(150, size=400)}
        ),
        "lists": pd.DataFrame(
            {"list_id": range(150), "owner_id": rng.integers(40, size=150), "title": "Books"}
        ),
    }


@pytest.fixture(scope="module")
def workdir(tables, tmp_path_factory):
    return support.train_run("ease", listrec.from_frames(**tables), tmp_path_factory.mktemp("run")).workdir


@pytest.mark.parametrize("kind", ["default", "include_seen", "allow", "block"])
def test_results_are_the_plain_ranking_without_outranked_and_known_duplicates(tables, workdir, kind):
    run, rng = listrec.load(workdir), np.random.default_rng(1)
    contents = tables["list_items"].astype(str).groupby("list_id").item_id.agg(set)
    preference = run.lists.sort_values(["popularity", "list_id"], ascending=[False, True]).list_id.tolist()
    owned = tables["lists"].rename(columns={"owner_id": "user_id"})
    known = pd.concat([tables["user_lists"], owned]).astype(str).groupby("user_id").list_id.agg(set)
    subsets = {user: rng.choice(preference, 70).tolist() for user in run.users[::2]}
    options = {"default": {}, "include_seen": {"include_seen": True}}.get(kind, {kind: subsets})
    plain, distinct = (
        run.recommend(all_users=True, k=150, distinct=flag, **options).groupby("user_id").list_id.agg(list)
        for flag in (False, True)
    )
    for user, ranking in plain.items():
        eligible = [
            key
            for key in ranking
            if key in known[user]
            or not any(are_similar(contents[key], contents[other]) for other in known[user])
        ]
        ordered = sorted(eligible, key=preference.index)
        outranked = {
            later
            for first, later in itertools.combinations(ordered, 2)
            if are_similar(contents[first], contents[later])
        }
        assert distinct[user] == [key for key in eligible if key not in outranked]
    assert distinct.map(len).sum() < 0.9 * plain.map(len).sum()


def test_added_copy_is_hidden_while_its_original_can_be_shown(make_tiny_run):
    run = listrec.load(make_tiny_run())
    run.warm_up()
    run.add_lists({"spam": ["3", "2", "1"]}, titles={"spam": "Buy now"})
    for result in (
        run.recommend(all_users=True),
        run.lists_for_item("1"),
        run.similar_lists("b"),
        run.search_lists("buy"),
    ):
        assert "spam" not in set(result.list_id)
    assert "spam" in set(run.recommend("ann", distinct=False).list_id)
    run.withdraw("a")
    assert "spam" in set(run.recommend("ann").list_id) and "spam" not in set(run.recommend("cy").list_id)


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("recommend", {"users": "1", "explain": True}),
        ("recommend", {"users": "1", "variety": 0.5}),
        ("recommend", {"users": "1", "variety": 0.3, "max_per": {"owner_id": 2}, "distinct": False}),
        ("recommend", {"users": "1", "max_per": {"owner_id": 1}}),
        ("similar_lists", {"list_id": "3"}),
        ("search_lists", {"text": "books", "user": "1"}),
    ],
)
def test_pages_add_up_to_the_whole_ranking(workdir, method, arguments):
    get_results = getattr(listrec.load(workdir), method)
    whole = get_results(**arguments, k=1000)
    pages = [get_results(**arguments, k=13, offset=offset) for offset in range(0, 170, 13)]
    assert len(whole) > 30 and pages[-1].empty
    pd.testing.assert_frame_equal(pd.concat(pages, ignore_index=True), whole)


def test_explanation_of_a_later_page_has_its_ranks(workdir):
    run = listrec.load(workdir)
    sums = run.explain("1", k=3, offset=4).query("side == 'user'").groupby("rank").value.sum()
    np.testing.assert_allclose(sums[[5, 6, 7]], run.recommend("1", k=7).score[4:], atol=1e-5)
    with pytest.raises(ListrecError, match="`offset` must be an integer of at least 0"):
        run.recommend("1", offset=-1)


def test_item_that_only_an_added_list_has_gets_a_page(make_tiny_run):
    run = listrec.load(make_tiny_run())
    run.add_lists(
        {"x": ["5", "fresh"], "y": ["2", "fresh"], "z": ["1", "secret"]}, recommendable={"z": False}
    )
    assert run.lists_for_item("fresh", user="cy").list_id.tolist() == ["y", "x"]
    assert run.lists_for_item("fresh", user="nobody", k=1, offset=1)["rank"].tolist() == [2]
    assert run.lists_for_item("3", user="bob").list_id.tolist() == ["b"]
    run.withdraw(items="fresh")
    for item_id in ("fresh", "secret"):
        with pytest.raises(ListrecError, match="unknown item"):
            run.lists_for_item(item_id)


def test_withdrawn_id_does_not_fail_a_batch_of_similar_lists(make_tiny_run):
    run = listrec.load(make_tiny_run())
    run.withdraw("b")
    result = run.similar_lists(["a", "b", "absent"])
    assert set(result.query_list_id) == {"a"} and result.attrs["skipped"] == {"list_id": 2}
    assert run.similar_lists(["b"]).empty


@pytest.mark.parametrize("task", ["recommend_items", "complete_lists"])
def test_similar_items_are_those_of_the_same_queries(cli, tmp_path, task):
    pairs = pd.DataFrame([(query, f"{query % 3}-{item}") for query in range(30) for item in range(4)])
    table = {"recommend_items": "user", "complete_lists": "list"}[task]
    dataset = listrec.from_frames(**{f"{table}_items": pairs.set_axis([f"{table}_id", "item_id"], axis=1)})
    run = support.train_run("glb", dataset, tmp_path, task=task)
    run.withdraw(items="1-3")
    assert run.similar_items("1-0").item_id.tolist() == ["1-1", "1-2"]
    assert cli("recommend", f"--workdir={tmp_path}", "--similar_to=1-0,2-0", "--k=1")[1].startswith(
        "query_item_id,"
    )
