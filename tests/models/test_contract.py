"""The behavior that every built-in model must have."""

import pickle

import numpy as np
import pandas as pd
import pytest
import support
from support import PRIVATE

import listrec_jax as listrec
from listrec_jax.errors import UnsupportedError

pytestmark = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in (*support.CONFIGS, "blend")]
)

NON_PERSONALIZED = ("glb", "lme")
FOLLOWS_ONLY = ("bpr", "user_knn", "list_knn", "als", "lightgcn", "ease", "gf_cf")
WITHOUT_POPULARITY_TERM = ("lme", "tfidf", "ind_credit", "max_credit", "decay_credit")
USER_IDS = ["u001", "u017", "u123"]


@pytest.fixture
def run(get_trained_workdir, copy_run, name):
    return listrec.load(copy_run(get_trained_workdir(name)))


def get_history(user_id):
    tables = support.make_small_tables()
    return {
        "items": tables["user_items"].query("user_id == @user_id").item_id.tolist(),
        "lists": tables["user_lists"].query("user_id == @user_id").list_id.tolist(),
    }


def make_clique_dataset():
    """Ten cliques, each with its own lists and items. Each user follows all but one list of their clique."""
    list_items = [
        (f"{clique}-{index}", f"{clique}-{(index + offset) % 12}")
        for clique in range(10)
        for index in range(6)
        for offset in range(6)
    ]
    users = [(f"{clique}-{member}", clique, member) for clique in range(10) for member in range(12)]
    user_items = [(user_id, f"{clique}-{item}") for user_id, clique, _ in users for item in range(12)]
    user_lists = [
        (user_id, f"{clique}-{index}")
        for user_id, clique, member in users
        for index in range(6)
        if index != member % 6
    ]
    return listrec.from_frames(
        list_items=pd.DataFrame(list_items, columns=["list_id", "item_id"]),
        user_items=pd.DataFrame(user_items, columns=["user_id", "item_id"]),
        user_lists=pd.DataFrame(user_lists, columns=["user_id", "list_id"]),
    )


def test_results_are_masked_distinct_and_sorted(run):
    results = run.recommend(all_users=True, k=15)
    assert np.isfinite(results.score).all()
    assert not results.duplicated(["user_id", "list_id"]).any()
    assert results.merge(support.make_small_tables()["user_lists"]).empty
    assert (results.groupby("user_id").cumcount() + 1 == results["rank"]).all()
    assert (results.groupby("user_id").score.diff().dropna() <= 0).all()
    assert (results.groupby("user_id").size() == 15).all()
    for user_id in USER_IDS:
        single, batched = run.recommend(user_id, k=15), results.query("user_id == @user_id")
        assert single.list_id.tolist() == batched.list_id.tolist()
        np.testing.assert_allclose(single.score, batched.score, rtol=1e-4, atol=1e-5)


def test_model_recovers_synthetic_cliques(name, tmp_path):
    rounds = listrec.load_config("als" if name == "blend" else name).train.rounds
    run = support.train_run(
        name,
        make_clique_dataset(),
        tmp_path,
        train__rounds=rounds,
        train__patience=rounds,
        eval__protocol="thesis",
        eval__sets=False,
    )
    results = run.recommend(all_users=True, k=1)
    same_clique_fraction = (results.user_id.str[0] == results.list_id.str[0]).mean()
    assert same_clique_fraction < 0.3 if name in NON_PERSONALIZED else same_clique_fraction > 0.9


def test_bookclub_case(name, tmp_path):
    settings = {"model__dim": 64} if name == "bpr" else {}  # More dimensions than there are lists.
    run = support.train_run(name, support.CASES / "bookclub", tmp_path, **settings)
    assert "too little" in run.metrics["split"] and "test" not in run.metrics
    results = run.recommend(["u2", "u3"], k=50, explain=True, distinct=False)
    assert sorted(run.recommend("u3").list_id) == ["poems", "voyages"]
    assert set(results.user_id) == {"u3"} and np.isfinite(results.score).all()
    assert sorted(results.list_id) == ["poems", "spies-again", "voyages"]
    assert run.recommend("u3", allow=["spies", "poems"]).list_id.tolist() == ["poems"]
    assert run.recommend("u2", variety=0.5, explain=True).empty
    with pytest.raises(listrec.ListrecError, match="'zed'"):
        run.recommend(["u1", "zed"])
    assert (
        pickle.loads(pickle.dumps(run))
        .recommend(["u2", "u3"], k=50, explain=True, distinct=False)
        .equals(results)
    )


def test_cold_start_users(run, name):
    history = get_history("u017")
    for request in ({"items": history["items"]}, {"lists": history["lists"]}, history):
        results = run.recommend(**request)
        is_usable = "lists" in request or name not in FOLLOWS_ONLY
        assert results.source.tolist() == ["model" if is_usable else "popular"] * 10
        assert not set(results.list_id) & set(request.get("lists", ()))
    assert len(set(results.list_id) & set(run.recommend("u017", k=30).list_id)) >= 5
    assert run.recommend().source.tolist() == ["popular"] * 10


def test_added_history_changes_scores(run, name):
    before = run.recommend("u001", include_seen=True)
    after = run.recommend("u001", include_seen=True, **get_history("u123"))
    assert (before.score.tolist() == after.score.tolist()) == (name in NON_PERSONALIZED)
    pd.testing.assert_frame_equal(run.recommend("u001", include_seen=True, **get_history("u001")), before)


@pytest.mark.parametrize("variety", [0, 0.5])
def test_contributions_sum_to_score(run, variety):
    for request in ({"users": USER_IDS}, get_history("u017"), {"lists": [PRIVATE, "l001"]}, {}):
        results = run.recommend(**request, k=4, variety=variety).set_index(["user_id", "rank"])
        terms = run.explain(**request, k=4, variety=variety)
        sums = terms.pivot_table("value", ["user_id", "rank"], "side", "sum", fill_value=0)
        expected = results["model_score" if variety else "score"]
        for side in ("list", "user"):
            np.testing.assert_allclose(sums[side], expected, rtol=1e-3, atol=1e-3)


def test_popularity_weight_scales_the_popularity_term(run, name):
    if name in WITHOUT_POPULARITY_TERM:
        with pytest.raises(UnsupportedError, match="popularity_weight"):
            run.recommend("u001", popularity_weight=0.5)
        return
    for request in ({"users": "u001"}, get_history("u017"), {}):
        default = run.recommend(**request, k=5).set_index("list_id").score
        terms = run.explain(**request, k=5).query("side == 'user' and part == 'popularity'")
        expected = default - 0.75 * terms.groupby("list_id").value.sum()[default.index]
        request |= {"allow": default.index, "popularity_weight": 0.25}
        actual = run.recommend(**request).set_index("list_id").score[default.index]
        sums = run.explain(**request).pivot_table("value", "list_id", "side", "sum").loc[default.index]
        np.testing.assert_allclose([actual, sums["list"], sums["user"]], [expected] * 3, rtol=1e-3, atol=1e-3)

    popularity = run.lists.set_index("list_id").popularity
    low, high = (run.recommend(run.users[:40], popularity_weight=weight).list_id for weight in (0, 2))
    if name not in ("glb", "ppop"):  # Exact ties go by popularity too.
        assert popularity[low].mean() < popularity[high].mean()


def test_removing_the_named_history_lowers_the_score_most(run, name):
    rng, named_losses, control_losses = np.random.default_rng(0), [], []
    weight = 1 if name in WITHOUT_POPULARITY_TERM else 0  # So that the history is the largest cause.
    for user_id in run.users[:40:4]:
        history = get_history(user_id)
        results = run.recommend(**history, explain=True, k=40, popularity_weight=weight)
        for row in results[results.reason_ids.map(len) > 0].head(2).itertuples():
            argument = "items" if row.reason_type.endswith("liked_items") else "lists"
            other_ids = [key for key in history[argument] if key not in row.reason_ids]
            if len(other_ids) < len(row.reason_ids):
                continue
            control_ids = rng.choice(other_ids, len(row.reason_ids), replace=False)
            score = run.recommend(**history, allow=row.list_id).score[0]
            for losses, removed_ids in ((named_losses, row.reason_ids), (control_losses, control_ids)):
                remaining = history | {argument: [key for key in history[argument] if key not in removed_ids]}
                losses.append(score - run.recommend(**remaining, allow=row.list_id).score[0])
    if name in NON_PERSONALIZED:
        assert not named_losses
    else:
        assert np.mean(named_losses) > max(0, np.mean(control_losses))
        assert np.mean(np.greater_equal(named_losses, control_losses)) >= 0.8


def test_private_owned_and_withdrawn_lists_are_never_named(run, name):
    follows = support.make_small_tables()["user_lists"]
    follower = follows.query("list_id == @PRIVATE").user_id.iloc[0]
    withdrawn = follows.list_id.mode()[0]
    item_id = support.make_small_tables()["list_items"].query("list_id == @PRIVATE").item_id.iloc[0]
    run.withdraw(withdrawn)
    outputs = [
        run.recommend(all_users=True, k=200, include_seen=True),
        run.recommend([follower, "zed"], fallback=True, include_seen=True, explain=True, variety=0.3),
        run.recommend(lists=[PRIVATE, withdrawn], allow=[PRIVATE, withdrawn, "l001"], explain=True),
        run.explain(follower, lists=withdrawn),
        run.lists_for_item(item_id),
        run.similar_lists(all_lists=True, k=200),
    ]
    text = "".join(output.to_csv() for output in outputs)
    assert PRIVATE not in text and "secret shelf" not in text and withdrawn not in text
    assert outputs[0].query("list_id == @support.OWNED").user_id.nunique() == 299
    assert outputs[0].query("list_id == @support.OWNED and user_id == @support.OWNER").empty


def test_items_derived_from_private_and_withdrawn_lists_are_never_named(run):
    list_items = support.make_small_tables()["list_items"]
    run.withdraw("l001")
    private_items = set(list_items.item_id[list_items.list_id.isin([PRIVATE, "l001"])])
    terms = run.explain(lists=[PRIVATE, "l001"], k=20)
    assert len(terms) and not private_items & set(terms.part_id)


def test_unknown_owner_of_an_edited_list(run):
    run.add_lists({"l001": get_history("u017")["items"]}, owners={"l001": "zed"})
    results = run.recommend(["zed", "u001"], k=200, include_seen=True)
    assert results.query("list_id == 'l001'").user_id.tolist() == ["u001"]
    assert len(run.recommend("zed", explain=True)) == 10


def test_added_and_edited_lists(run, name):
    items = get_history("u017")["items"]
    if name in FOLLOWS_ONLY:
        with pytest.raises(UnsupportedError, match="only by its followers"):
            run.add_lists({"new": items})
        return
    other_items = get_history("u001")["items"]
    contents = {"twin-b": items, "twin-a": [*items, "unknown"], "other": other_items}
    run.add_lists(contents, titles={"other": "Other"})

    def rank_added_lists():
        return run.recommend("u017", allow=list(contents), explain=True, distinct=False).list_id.tolist()

    assert rank_added_lists().index("twin-a") < rank_added_lists().index("twin-b")
    if name not in NON_PERSONALIZED:
        assert rank_added_lists()[0] == "twin-a"
        run.add_lists({"twin-a": other_items, "twin-b": other_items, "other": items})
        assert rank_added_lists()[0] == "other"


def test_list_with_only_text(run, name):
    title = run.lists.set_index("list_id").title["l001"]
    if name == "lire_plus":
        run.add_lists({"new": []}, descriptions={"new": title})
        assert len(run.recommend("u017", allow="new", explain=True, variety=0.5)) == 1
        assert title in run.similar_lists("new").title.tolist()
    with pytest.raises(listrec.ListrecError, match="no known word" if name == "lire_plus" else "text alone"):
        run.add_lists({"other": []}, titles={"other": "Qwzx" if name == "lire_plus" else title})
