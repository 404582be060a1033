"""The tasks whose targets are items, from the tables to the commands."""

import functools
import io
import pickle

import numpy as np
import pandas as pd
import pytest
import support
from fastapi.testclient import TestClient

import listrec_jax as listrec
from listrec_jax._internal import csr
from listrec_jax.data import splits, task_mapping, tasks
from listrec_jax.serving.http.access import AccessPolicy
from listrec_jax.serving.http.app import create_app
from listrec_jax.storage.finished_run import FinishedRun

ITEM_TASKS = ["recommend_items", "complete_lists"]


@functools.cache
def make_tables():
    """Returns the small tables with an owner for each list, a genre for each item, and ratings."""
    tables = dict(support.make_small_tables())
    tables["lists"] = tables["lists"].assign(owner_id=[f"u{index % 40:03}" for index in range(120)])
    tables["items"] = tables["items"].assign(shelf=np.arange(len(tables["items"])) % 3)
    rows = tables["user_items"][["user_id", "item_id"]]
    rating = 1 + rows.user_id.str[1:].astype(int) % 2 + rows.item_id.str[1:].astype(int) % 4
    return tables | {"user_items": rows.assign(rating=rating)}


def make_dataset(**changes):
    return listrec.from_frames(**make_tables() | changes, item_attributes=["shelf"])


def get_items(table, column, key):
    rows = make_tables()[table]
    return rows.item_id[rows[column] == key].tolist()


def train_task(name, task, data, workdir, **changes):
    return support.train_run(name, data, workdir, task=task, **changes)


@pytest.fixture(scope="module")
def get_run(tmp_path_factory):
    @functools.cache
    def train_once(name, task):
        workdir = train_task(name, task, make_dataset(), tmp_path_factory.mktemp(name)).workdir
        return listrec.load(workdir)

    return train_once


@pytest.mark.parametrize(
    ("name", "task"),
    [
        *((name, task) for name in ("lire_plus", "list_knn", "tfidf") for task in ITEM_TASKS),
        ("lire", "recommend_items"),
        ("lme", "complete_lists"),
    ],
)
def test_results_are_new_items_with_reasons(get_run, name, task):
    run = get_run(name, task)
    kind, key = ("user", "u003") if task == "recommend_items" else ("list", "l003")
    history = get_items(f"{kind}_items", f"{kind}_id", key)
    results = run.recommend(**{f"{kind}s": key}, k=30, explain=True)
    assert list(results)[:4] == [f"{kind}_id", "rank", "item_id", "score"]
    assert len(results) == 30 and not results.item_id.isin(history).any()
    assert set(results.item_id) <= set(run.items.item_id) and (results.source == "model").all()
    assert not results.reason.str.contains("follow|\0").any()
    named_ids = set(results.reason_ids.explode().dropna())
    assert named_ids <= {*run.items.item_id, *run.lists.list_id}

    terms = run.explain(**{f"{kind}s": key}, k=3)
    assert set(terms.side) == {kind, "item"}
    assert set(terms.part_id[terms.kind == "item"]) <= set(run.items.item_id)
    assert set(terms.part_id[terms.kind == "list"]) <= set(run.lists.list_id)

    unsaved = run.recommend(items=history[:5], where={"shelf": [1, 2]}, max_per={"shelf": 2}, block=history)
    shelves = run.items.set_index("item_id").shelf[unsaved.item_id]
    assert sorted(shelves) == ["1", "1", "2", "2"] and set(unsaved[f"{kind}_id"]) == {"(new)"}
    assert pickle.loads(pickle.dumps(run)).recommend(items=history).equals(run.recommend(items=history))


@pytest.mark.parametrize("task", ITEM_TASKS)
def test_lire_plus_beats_popularity(get_run, task):
    metrics = get_run("lire_plus", task).metrics
    assert metrics["test"]["auc"] > metrics["popularity"]["test"]["auc"] + 0.03


@pytest.mark.parametrize(
    ("task", "table"),
    [("recommend_items", "user_items"), ("complete_lists", "list_items"), ("predict_ratings", "user_items")],
)
def test_task_needs_only_its_own_table(cli, tmp_path, task, table):
    (directory := tmp_path / "data").mkdir()
    make_tables()[table].to_csv(directory / f"{table}.csv", index=False)
    flags = "--config=list_knn", f"--config.data.path={directory}"
    status, _, stderr = cli("train", *flags, f"--workdir={tmp_path}/lists")
    assert status == 1 and task in stderr
    assert "Tasks" in cli("inspect", *flags[1:])[1]
    assert cli("train", *flags, f"--config.task={task}", f"--workdir={tmp_path}/run")[0] == 0
    assert task in (tmp_path / "run" / "report.html").read_text("utf-8")
    query_flag = "--lists=l003" if task == "complete_lists" else "--users=u003"
    _, stdout, _ = cli("recommend", f"--workdir={tmp_path}/run", query_flag, "--k=2")
    assert stdout.startswith(f"{query_flag[2:6]}_id,rank,item_id,score") and len(stdout.splitlines()) == 3
    # The saved config names the same run.
    assert cli("train", f"--config={tmp_path}/run/config.json", f"--workdir={tmp_path}/run")[0] == 0


@pytest.mark.parametrize(
    ("name", "task", "expected"),
    [
        ("lire_plus", "predict_ratings", "user_knn, list_knn, als, fm, topic_mf"),
        ("max_credit", "complete_lists", "lire_plus"),
    ],
)
def test_unsupported_model_names_the_supported_ones(name, task, expected):
    with pytest.raises(
        listrec.ListrecError, match=f"cannot do the task {task}; these models can: .*{expected}"
    ):
        listrec.train(name, settings={"task": task})


def test_config_keeps_changed_settings_when_the_task_replaces_the_model():
    config = listrec.load_config("als", {"model.dim": 5})
    config.task = "predict_ratings"
    config = listrec.load_config(config)
    assert (config.model.name, config.model.dim, config.eval.select) == ("als_ratings", 5, "rmse")


def test_completion_holds_out_the_last_items_and_hides_them_from_the_owner():
    contents = {"first": "abcd", "second": "efg", "short": "hi", "secret": "jkl", "other": "mno"}
    rows = [(key, item) for key, items in contents.items() for item in items]
    lists = {"list_id": list(contents), "owner_id": ["ann"] * 4 + ["bob"], "recommendable": [1, 1, 1, 0, 1]}
    source = listrec.from_frames(
        list_items=pd.DataFrame(rows, columns=["list_id", "item_id"]),
        lists=lists,
        user_items={"user_id": ["ann"] * 4, "item_id": list("abcd")},
    )
    dataset = task_mapping.map_dataset(source, tasks.COMPLETE_LISTS)
    split, catalog = splits.split_dataset(dataset, seed=0), dataset.catalog

    def get_rows(matrix):
        texts = ["".join(catalog.lists.ids.take(csr.get_row(matrix, row)[0]).to_pylist()) for row in range(5)]
        return {key: text for key, text in zip(catalog.users.index, texts, strict=True) if text}

    assert get_rows(split.held_out["test"]) == {"first": "d", "second": "g", "other": "o"}
    assert get_rows(split.held_out["validation"]) == {"first": "c", "second": "f", "other": "n"}
    assert get_rows(split.train.follows)["secret"] == "jkl"
    assert get_rows(split.train.consumed) == {
        "first": "ehi",
        "second": "abhi",
        "short": "abe",
        "secret": "abehi",
    }


def test_owner_items_are_limited(monkeypatch):
    monkeypatch.setattr(task_mapping, "MAX_OWNER_ITEM_COUNT", 4)
    dataset = task_mapping.map_dataset(make_dataset(), tasks.COMPLETE_LISTS)
    assert np.bincount(dataset.consumed.users).max() == 4


def test_lme_scores_the_transition_from_the_last_item(get_run):
    run = get_run("lme", "complete_lists")
    embeddings, items = run.params.item_embeddings, run.items
    history = get_items("list_items", "list_id", "l003")
    for request, last_item in (({"lists": "l003"}, history[-1]), ({"items": history[::-1]}, history[0])):
        index = items.item_id.tolist().index(last_item)
        weights = np.exp(-np.sqrt(((embeddings - embeddings[index]) ** 2).sum(axis=1) + 1e-4))
        weights *= (items.popularity > 0) & (items.index != index)
        results = run.recommend(**request)
        expected = pd.Series(np.asarray(weights / weights.sum()), items.item_id)[results.item_id]
        np.testing.assert_allclose(results.score, expected, rtol=1e-3)


def test_private_list_is_neither_completed_nor_named(get_run):
    run = get_run("lire_plus", "complete_lists")
    with pytest.raises(listrec.ListrecError, match="`lists` contains unknown or private ids"):
        run.recommend(lists=support.PRIVATE, include_seen=True)
    assert support.PRIVATE not in set(run.recommend(all_lists=True, k=1).list_id)
    fallbacks = [run.recommend(lists=key, fallback=True).item_id for key in (support.PRIVATE, "unknown")]
    assert fallbacks[0].equals(fallbacks[1])

    for name in ("lire_plus", "tfidf", "lire"):
        run = get_run(name, "recommend_items")
        request = {"lists": [support.PRIVATE, "l008"], "k": 40}
        assert support.PRIVATE not in set(run.explain(**request).part_id)
        assert not run.recommend(**request, explain=True).reason.str.contains("secret").any()
    assert "l008" in set(run.explain(**request).part_id)


def test_own_and_disliked_items_are_not_recommended(tmp_path):
    ratings = make_tables()["user_items"]
    dataset = make_dataset(
        user_items=ratings.assign(rating=ratings.rating.where(ratings.user_id != "u003", 0))
    )
    run = train_task("glb", "recommend_items", dataset, tmp_path)
    hidden = get_items("list_items", "list_id", "l003") + get_items("user_items", "user_id", "u003")
    assert set(run.recommend("u003", k=1000, include_seen=True).item_id).isdisjoint(hidden)


def test_methods_of_other_tasks_raise(get_run):
    items_run, completion_run = (get_run("list_knn", task) for task in ITEM_TASKS)
    calls = {
        "needs a run of the task recommend_lists": lambda: items_run.similar_lists("l003"),
        "`add_lists`": lambda: completion_run.add_lists({"new": ["i001"]}),
        "`predict` needs": lambda: items_run.predict({"user_id": ["u001"], "item_id": ["i001"]}),
        "`withdraw` takes items as `items`": lambda: items_run.withdraw("i001"),
        "takes no `items`": lambda: get_run("list_knn", "predict_ratings").recommend(items="i001"),
        "answers for lists": lambda: completion_run.recommend("u001"),
        "applies to the task complete_lists": lambda: items_run.recommend(all_lists=True),
        "return popular items": lambda: items_run.recommend("nobody"),
    }
    for message, call in calls.items():
        with pytest.raises(listrec.ListrecError, match=message):
            call()


@pytest.mark.parametrize("task", [*ITEM_TASKS, "predict_ratings"])
def test_update_evaluate_publish_and_serve(tmp_path, get_run, task):
    table = "list_items" if task == "complete_lists" else "user_items"
    older = make_dataset(**{table: make_tables()[table].sample(frac=0.92, random_state=0)})
    first, live = train_task("als", task, older, tmp_path / "first"), tmp_path / "live"
    listrec.publish(first.workdir, to=live, force=True)
    evaluation = listrec.evaluate(live, make_dataset())
    assert tasks.TASKS[task].pairs in evaluation.metrics["split"]
    assert evaluation.per_user.columns[0] == tasks.TASKS[task].query_column
    second = train_task("als", task, make_dataset(), tmp_path / "second", train__init_from=str(live))
    assert second.metrics["init_from"]["warm_start"]
    assert "recommendable items" in listrec.publish(second.workdir, to=live, force=True).checks.details[0]
    other_run = get_run("list_knn", ITEM_TASKS[task == "recommend_items"])
    with pytest.raises(listrec.ListrecError, match="publish it to another directory"):
        listrec.publish(other_run.workdir, to=live, force=True)
    assert len(listrec.embeddings(live).items) == len(second.items)

    body = {"lists": "l003"} if task == "complete_lists" else {"users": "u003"}
    app = create_app(listrec.load(live), AccessPolicy.from_address("127.0.0.1", "token"))
    client = TestClient(app, "http://localhost", headers={"Authorization": "Bearer token"})
    best_id = client.post("/v1/recommend", json=body).json()["results"][0]["item_id"]
    assert client.delete(f"/v1/lists/{best_id}").status_code == 422
    assert client.delete(f"/v1/items/{best_id}").status_code == 204
    assert best_id not in set(listrec.load(live).recommend(**body).item_id)
    assert client.delete(f"/v1/withdrawals/{best_id}").status_code == 204
    assert client.post("/v1/recommend", json=body).json()["results"][0]["item_id"] == best_id
    response = client.post("/v1/predict", json={"pairs": [{"user_id": "u003", "item_id": 7}]})
    assert response.status_code == (200 if task == "predict_ratings" else 422)


def test_publish_compares_the_errors_of_ratings(tmp_path):
    rows = make_tables()["user_items"]
    # The product of a user's sign and an item's sign, which the biases cannot predict.
    signs = (-1) ** (rows.user_id.str[1:].astype(int) + rows.item_id.str[1:].astype(int))
    ratings, live = rows.assign(rating=3 + 2 * signs), tmp_path / "live"
    older = make_dataset(user_items=ratings.sample(frac=0.8, random_state=0))
    first = train_task("user_knn", "predict_ratings", older, tmp_path / "first")
    first_checks = listrec.publish(first.workdir, to=live).checks
    test_rmse, bias_rmse = first.metrics["test"]["rmse"], first.metrics["popularity"]["test"]["rmse"]
    assert first_checks.name.tolist() == ["biases"] and first_checks.result.tolist() == ["passed"]
    assert first_checks.details[0].startswith(f"rmse {test_rmse:.4f} against {bias_rmse:.4f}")

    dataset, changes = make_dataset(user_items=ratings), {"train__init_from": str(live)}
    worse = train_task(
        "list_knn", "predict_ratings", dataset, tmp_path / "worse", model__similarity="pearson", **changes
    )
    holdout, catalog = FinishedRun.load(worse.workdir).record.holdout, dataset.catalog
    pairs = {
        "user_id": catalog.users.ids.take(holdout.users),
        "item_id": catalog.items.ids.take(holdout.items),
    }
    live_rmse = np.sqrt(np.mean((first.predict(pairs).rating - holdout.ratings) ** 2))
    expected = f"live model: failed: rmse {worse.metrics['test']['rmse']:.4f} against {live_rmse:.4f}"
    with pytest.raises(listrec.ListrecError, match=expected):
        listrec.publish(worse.workdir, to=live)

    better = train_task("user_knn", "predict_ratings", dataset, tmp_path / "better", **changes)
    assert listrec.publish(better.workdir, to=live).checks.result.tolist() == ["passed"] * 5
    results = listrec.publish(worse.workdir, to=live, force=True).checks.set_index("name")
    assert results.details["live model"].startswith("too few unseen pairs: 0 ratings")


@pytest.mark.parametrize(("task", "metric"), [("complete_lists", "ndcg@20"), ("predict_ratings", "rmse")])
def test_compare_and_sweep(tmp_path, task, metric):
    settings = {"task": task, "report.enabled": False, "model.neighbours": 30}
    comparison = listrec.compare(
        ["list_knn", "user_knn", "pif"],
        make_dataset(),
        seeds=[0],
        workdir=tmp_path / "compare",
        settings=settings,
    )
    assert metric in comparison.table and list(comparison.skipped) == ["pif"]
    assert ("lists on" in comparison.caption) == (task == "complete_lists")
    grid = {"model.neighbours": [1, 50]}
    result = listrec.sweep(
        "list_knn", make_dataset(), grid=grid, workdir=tmp_path / "sweep", settings=settings
    )
    assert result.trials[f"validation {metric}"].is_monotonic_increasing == (metric == "rmse")


def test_predict_command_keeps_the_rows_and_reports_the_test_error(cli, tmp_path):
    ratings = make_tables()["user_items"]
    ratings = ratings.assign(rating=ratings.rating - 2, split=np.where(ratings.index % 10, "train", "test"))
    run = train_task(
        "als", "predict_ratings", listrec.from_frames(user_items=ratings), tmp_path / "run", refit=False
    )
    pairs = pd.concat(
        [ratings[ratings.split == "test"], pd.DataFrame({"user_id": ["zed"], "item_id": "i001"})]
    )
    pairs.to_csv(tmp_path / "pairs.csv", index=False)
    status, stdout, stderr = cli("predict", f"--workdir={run.workdir}", f"--pairs_file={tmp_path}/pairs.csv")
    predictions = pd.read_csv(io.StringIO(stdout))
    assert (
        status == 0 and list(predictions) == ["user_id", "item_id", "rating"] and "unknown user_id" in stderr
    )
    assert predictions.user_id.tolist() == pairs.user_id.tolist() and predictions.rating.between(-1, 3).all()
    errors = (predictions.rating.to_numpy() - pairs.rating.to_numpy())[:-1]
    assert run.metrics["test"]["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), abs=1e-5)
    assert run.metrics["test"]["mae"] == pytest.approx(np.abs(errors).mean(), abs=1e-5)


@pytest.mark.parametrize("value", ["good", "inf"])
def test_invalid_rating_names_its_line(tmp_path, value):
    (tmp_path / "user_items.csv").write_text(f"user_id,item_id,rating\nann,dune,4\nbob,dune,{value}\n")
    with pytest.raises(listrec.ListrecError, match=r"user_items.csv, line 3: rating"):
        listrec.train("als", tmp_path, workdir=tmp_path / "_run", settings={"task": "predict_ratings"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"user_id": ["7.0"]}, "resembles '7'"), ({"timestamp": [45_000]}, "different scales")],
)
def test_pairs_that_a_spreadsheet_changed_are_refused(tmp_path, changes, message):
    ratings = {
        "user_id": [7, 8],
        "item_id": [1, 1],
        "rating": [2, 5],
        "timestamp": ["2024-01-01", "2024-06-01"],
    }
    run = train_task("als", "predict_ratings", listrec.from_frames(user_items=ratings), tmp_path)
    with pytest.raises(listrec.ListrecError, match=message):
        run.predict({"user_id": [7], "item_id": [1]} | changes)


def test_latest_rating_of_a_pair_counts():
    rows = {"user_id": ["ann"] * 3, "item_id": ["dune"] * 3, "rating": [2, 5, 3], "timestamp": [9, 1, 9]}
    dataset = task_mapping.map_dataset(listrec.from_frames(user_items=rows), tasks.PREDICT_RATINGS)
    assert dataset.follows.values.tolist() == [2.5]


def test_split_column_of_items_matters_only_to_their_tasks():
    dataset = make_dataset(user_items=make_tables()["user_items"].assign(split="group A"))
    assert dataset.fingerprint == make_dataset().fingerprint
    with pytest.raises(listrec.ListrecError, match="split 'group A' is not one of"):
        task_mapping.map_dataset(dataset, tasks.RECOMMEND_ITEMS)


@pytest.mark.parametrize("task", ["recommend_items", "complete_lists"])
@pytest.mark.parametrize("name", ["bpr", "als", "list_knn"])
def test_terms_of_a_score_have_the_words_of_the_task(tmp_path, task, name):
    run = support.train_run(
        name, support.make_small_dataset(), tmp_path, task=task, train__rounds=1, refit=False
    )
    terms = set(run.explain(items="i001").query("kind == 'term'").part)
    assert terms and not terms & {"the list itself", "the list's bias", "its followers"}


def test_ratings_with_timestamps_are_warm_started(tmp_path):
    users, items = np.divmod(np.arange(600), 20)
    ratings = {
        "user_id": users,
        "item_id": items,
        "rating": 1 + (users * items) % 5,
        "timestamp": np.arange(600),
    }
    changes = {"task": "predict_ratings", "train__rounds": 1}
    support.train_run(
        "als", listrec.from_frames(user_items=pd.DataFrame(ratings)[:500]), tmp_path / "old", **changes
    )
    dataset = listrec.from_frames(user_items=ratings)
    run = support.train_run("als", dataset, tmp_path / "new", train__init_from=tmp_path / "old", **changes)
    assert run.metrics["init_from"]["warm_start"] and run.params.side_terms is not None
