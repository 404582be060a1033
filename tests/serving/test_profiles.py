"""Friends and user attributes, from training to erasure."""

import functools

import numpy as np
import pandas as pd
import pytest
import support
from tiny_runs import publish_run

import listrec_jax as listrec
from listrec_jax import ListrecError
from listrec_jax.storage.finished_run import FinishedRun

pytestmark = pytest.mark.xdist_group("profiles")

ATTRIBUTES = ["age", "club"]
COLD_USERS = [f"u{index:03}" for index in range(240, 300)]
TASKS = ["recommend_lists", "recommend_items", "complete_lists"]


@functools.cache
def generate_tables():
    return listrec.generate(**support.SMALL, friends_per_user=25, user_attributes=True).tables


@functools.cache
def make_tables():
    """`COLD_USERS` have only friends and attributes. A list's owner is in the club of its genre."""
    tables = dict(generate_tables())
    for name in ("user_items", "user_lists"):
        tables[name] = tables[name][~tables[name].user_id.isin(COLD_USERS)]
    genres = tables["lists"].title.str.split().str[0]
    members = tables["users"][:240].groupby("club").user_id.agg(list)
    owners = [
        members[genre][rank // 2]
        for genre, rank in zip(genres, genres.groupby(genres).cumcount(), strict=True)
    ]
    tables["lists"] = tables["lists"].assign(
        owner_id=owners, recommendable=lambda frame: frame.list_id != support.PRIVATE
    )
    return tables


def make_dataset(**changes):
    return listrec.from_frames(**make_tables() | changes, user_attributes=ATTRIBUTES)


@pytest.fixture(scope="module")
def load_run(tmp_path_factory):
    @functools.cache
    def train_once(name, task):
        return support.train_run(name, make_dataset(), tmp_path_factory.mktemp("run"), task=task).workdir

    return lambda name="lire_plus", task="recommend_lists": listrec.load(train_once(name, task))


def get_friends(user_id):
    friends = make_tables()["friends"]
    return friends.friend_id[friends.user_id == user_id].tolist()


def count_hits(results):
    return len(results.merge(generate_tables()["user_lists"]))


@pytest.mark.parametrize("name", ["lire_plus", "fm"])
def test_users_without_history_get_better_results_than_popularity(load_run, name):
    results, popular = (load_run(model).recommend(COLD_USERS) for model in (name, "glb"))
    assert set(results.source) == {"model"} and count_hits(results) > 1.15 * count_hits(popular)


@pytest.mark.parametrize("name", ["lire_plus", "fm"])
def test_request_gives_an_unknown_user_what_the_tables_give_a_known_one(load_run, name):
    run, row = load_run(name), make_tables()["users"].set_index("user_id").loc["u250"]
    expected = run.recommend("u250")
    for user in (None, "zed"):
        results = run.recommend(user, friends=get_friends("u250"), attributes=row.to_dict())
        pd.testing.assert_frame_equal(
            results.drop(columns="user_id"), expected.drop(columns="user_id"), rtol=1e-5
        )
    changed = run.recommend("u250", attributes={"club": "Horror", "age": None})
    same = run.recommend(friends=get_friends("u250"), attributes={"club": "Horror", "age": row.age})
    assert changed.list_id.tolist() == same.list_id.tolist() != expected.list_id.tolist()
    assert len(run.recommend(attributes={"club": "unseen", "age": "?"})) == 10


@pytest.mark.parametrize("task", TASKS)
def test_explanations_sum_to_the_score_and_name_no_friend_or_attribute(load_run, task):
    run, request = (
        load_run(task=task),
        {"friends": get_friends("u001"), "attributes": {"club": "Horror", "age": 41}},
    )
    results, terms = run.recommend(**request, explain=True), run.explain(**request)
    for _, side in terms.groupby("side"):
        np.testing.assert_allclose(side.groupby("rank").value.sum(), results.score, atol=1e-4)
    assert {"friends", "profile"} <= set(terms.part) and set(results.source) == {"model"}
    assert (
        not pd.concat([results.reason, terms.part_id, terms.part[terms.kind == "term"]])
        .str.contains(r"u\d\d\d|Horror|\b41")
        .any()
    )


def list_friend_reasons(run, friends):
    results = run.recommend(friends=friends, explain=True, k=100)
    results = results[results.reason_type == "friends"]
    assert not results.reason_ids.map(len).any()
    return dict(zip(results.iloc[:, 2], results.reason.str.extract(r"(\d+)")[0].astype(int), strict=True))


@pytest.mark.parametrize("task", TASKS)
def test_reasons_count_friends_from_two_up(load_run, task):
    tables, friends = make_tables(), sorted({*get_friends("u001"), *make_tables()["lists"].owner_id[:40]})
    public_lists = tables["lists"][tables["lists"].recommendable].rename(columns={"owner_id": "user_id"})
    follows = tables["user_lists"].merge(public_lists, how="left_anti", on=["user_id", "list_id"])
    pairs, column = {
        "recommend_lists": (follows, "list_id"),
        "recommend_items": (tables["user_items"], "item_id"),
        "complete_lists": (tables["list_items"].merge(public_lists), "item_id"),
    }[task]
    expected = pairs[pairs.user_id.isin(friends)].groupby(column).user_id.nunique()
    counts = list_friend_reasons(load_run(task=task), friends)
    assert counts and min(counts.values()) >= 2 and counts == expected[list(counts)].to_dict()
    assert not list_friend_reasons(load_run(task=task), friends[:1])


def test_reasons_follow_events_and_erasure(load_run, copy_run):
    run, friends = listrec.load(copy_run(load_run().workdir)), [f"u{index:03}" for index in range(40)]
    list_id, count = max(list_friend_reasons(run, friends).items(), key=lambda entry: entry[1])
    follows = make_tables()["user_lists"]
    owner = run.lists.set_index("list_id").owner_id[list_id]
    first, second, *_ = sorted(set(follows.user_id[follows.list_id == list_id]) & set(friends) - {owner})
    run.record_events([{"user_id": first, "kind": "unfollow", "list_id": list_id}])
    run.erase_users(second)
    assert list_friend_reasons(run, friends)[list_id] == count - 2


@pytest.mark.parametrize("task", ["recommend_lists", "complete_lists"])
def test_erased_user_has_no_profile_and_is_no_friend(load_run, tmp_path, task):
    live, erased_id = tmp_path / "live", make_tables()["lists"].owner_id[0]
    index, workdir = int(erased_id[1:]), load_run(task=task).workdir
    publish_run(workdir, live)
    (run := listrec.load(live)).erase_users(erased_id)
    results = run.recommend(friends=[erased_id])
    assert results.attrs["skipped"] == {"friends": 1} and set(results.source) == {"popular"}
    publish_run(workdir, live)
    update = support.train_run(
        "lire_plus", make_dataset(), tmp_path / "next", task=task, train__init_from=str(live)
    )
    assert update.metrics["init_from"]["warm_start"]
    assert erased_id not in FinishedRun.load(update.workdir).artifact.catalog.people.index
    for path in live.glob("**/run.json"):
        catalog = FinishedRun.load(path.parent).artifact.catalog
        assert erased_id not in catalog.people.index and index not in catalog.profiles.friends.indices
        assert (
            catalog.profiles.count_values("friends")[index]
            == catalog.profiles.count_values("attributes")[index]
            == 0
        )


def test_update_and_evaluation_match_friends_by_id(load_run, tmp_path):
    run, tables = load_run(), generate_tables()
    added = pd.DataFrame({"user_id": ["a new user"], "item_id": ["i001"]})
    changes = {
        "user_lists": tables["user_lists"],
        "user_items": pd.concat([make_tables()["user_items"], added]),
    }
    recall = listrec.evaluate(run.workdir, make_dataset(**changes)).metrics["unseen"]["precision@10"]
    assert recall == pytest.approx(count_hits(run.recommend(COLD_USERS, distinct=False)) / 600)
    update = support.train_run(
        "lire_plus", make_dataset(**changes), tmp_path, train__init_from=str(run.workdir)
    )
    before, after = (each.params.params.attribute_embeddings.ravel() for each in (run, update))
    assert update.metrics["init_from"]["warm_start"] and np.corrcoef(before, after)[0, 1] > 0.8


def test_gate_rejects_a_lost_table(load_run, tmp_path):
    listrec.publish(load_run("glb").workdir, to=tmp_path / "live")
    workdir = support.train_run("glb", make_dataset(friends=None), tmp_path / "run").workdir
    with pytest.raises(ListrecError, match="friends rows"):
        listrec.publish(workdir, to=tmp_path / "live")


def test_blend_keeps_a_member_for_users_without_history(tmp_path):
    config = listrec.blend(
        {"ease": "ease", "fm": support.make_config("fm", train__rounds=1, model__step_size=1e-6)}
    )
    run = support.train_run(config, make_dataset(), tmp_path, model__select_members=True, train__rounds=1)
    assert set(run.recommend(COLD_USERS).source) == {"model"}


def test_invalid_arguments_raise(load_run, make_tiny_run):
    with pytest.raises(ListrecError, match="unknown column 'sex'; this run has age, club"):
        load_run().recommend(attributes={"sex": "f"})
    with pytest.raises(ListrecError, match="must be a dict"):
        load_run().recommend(attributes="age=30")
    with pytest.raises(ListrecError, match="the table friends"):
        listrec.load(make_tiny_run()).recommend(friends=["ann"])


def test_command_line_and_http_match_python(load_run, cli):
    run, request = load_run(), {"friends": ["u001", "u002"], "attributes": {"age": 30, "club": "Space"}}
    expected = run.recommend(**request).list_id.tolist()
    _, output, _ = cli(
        "recommend",
        "--workdir",
        run.workdir,
        "--friends=u001,u002",
        "--attributes=age=30",
        "--attributes=club=Space",
    )
    assert [line.split(",")[2] for line in output.splitlines()[1:]] == expected
    assert [row["list_id"] for row in support.post_json(run, "recommend", request)["results"]] == expected
