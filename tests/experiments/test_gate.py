"""Nights that `publish` must reject, and nights that it must pass."""

import re

import numpy as np
import pandas as pd
import pytest
import support
from scipy import stats

import listrec_jax as listrec
from listrec_jax.evaluation.significance import compute_signed_rank_test

TABLES = listrec.generate(users=200, lists=80, items=400).tables


def make_ratings():
    users, items = np.nonzero(np.random.default_rng(1).random((120, 60)) < 0.4)
    ratings = np.clip(np.round(3 + 1.5 * np.sin(users) * np.cos(items) + np.cos(3 * items)), 1, 5)
    return pd.DataFrame({"user_id": users, "item_id": items, "rating": ratings}).sample(
        frac=1, random_state=0
    )


RATINGS = make_ratings()


def take_first(table, fraction):
    return table.sample(frac=1, random_state=0)[: int(fraction * len(table))]


@pytest.fixture(scope="module")
def first_runs(tmp_path_factory):
    lists = listrec.from_frames(**TABLES | {"user_lists": take_first(TABLES["user_lists"], 0.9)})
    ratings = listrec.from_frames(user_items=RATINGS[:2500])
    return {
        "recommend_lists": support.train_run("ease", lists, tmp_path_factory.mktemp("lists")).workdir,
        "predict_ratings": support.train_run(
            "als", ratings, tmp_path_factory.mktemp("ratings"), task="predict_ratings"
        ).workdir,
    }


@pytest.fixture
def publish_night(first_runs, tmp_path):
    def train_and_publish(name, tables, task="recommend_lists", is_update=True):
        listrec.publish(first_runs[task], to=tmp_path / "live")
        changes = {"train__init_from": tmp_path / "live"} if is_update else {}
        run = support.train_run(name, listrec.from_frames(**tables), tmp_path / "run", task=task, **changes)
        return listrec.publish(run.workdir, to=tmp_path / "live").checks.set_index("name")

    return train_and_publish


def shuffle_column(column):
    return np.random.default_rng(0).permutation(column.to_numpy())


def permute_ids(column):
    ids = column.drop_duplicates()
    return column.map(dict(zip(ids, shuffle_column(ids), strict=True)))


@pytest.mark.parametrize(
    ("table", "column", "corrupt_column"),
    [
        ("user_lists", "user_id", shuffle_column),
        ("user_lists", "list_id", permute_ids),
        ("user_items", "item_id", shuffle_column),
        ("list_items", "list_id", permute_ids),
    ],
)
def test_corrupt_ids_are_rejected(publish_night, table, column, corrupt_column):
    corrupt = TABLES[table].assign(**{column: corrupt_column(TABLES[table][column])})
    with pytest.raises(listrec.ListrecError, match=rf"live data: failed: .*[5-9]\d\.\d% of {table}"):
        publish_night("ease", TABLES | {table: corrupt})


@pytest.mark.parametrize("row_count", [2502, len(RATINGS)], ids=["few new", "many new"])
@pytest.mark.parametrize(
    ("corrupt_ratings", "check"),
    [
        (lambda ratings: 0 * ratings, "live data"),
        (lambda ratings: 20 * ratings, "rating range"),
        (lambda ratings: 6 - ratings, "live data"),
        (shuffle_column, "live data"),
        (lambda ratings: [9999, *ratings[1:]], "rating range"),
        (lambda ratings: [*ratings[:-1], 1.7e9], "rating range"),
    ],
)
def test_corrupt_ratings_are_rejected(publish_night, row_count, corrupt_ratings, check):
    ratings = RATINGS[:row_count].assign(rating=corrupt_ratings(RATINGS.rating[:row_count]))
    with pytest.raises(listrec.ListrecError, match=f"{check}: failed"):
        publish_night("als", {"user_items": ratings}, "predict_ratings")


@pytest.mark.parametrize("is_update", [True, False])
def test_ordinary_night_of_ratings_is_compared_and_passes(publish_night, is_update):
    checks = publish_night("als", {"user_items": RATINGS[20:]}, "predict_ratings", is_update)
    assert set(checks.result) == {"passed"}


def test_run_from_scratch_is_compared_on_equal_terms(publish_night):
    checks = publish_night("ease", TABLES, is_update=False)
    assert set(checks.result) == {"passed"}
    candidate_ndcg, live_ndcg = re.findall(r"0\.\d{4}", checks.details["live model"])[:2]
    assert candidate_ndcg == live_ndcg and "without the new pairs" in checks.details["live model"]


def test_worse_run_from_scratch_is_rejected(publish_night):
    with pytest.raises(listrec.ListrecError, match="live model: failed"):
        publish_night("glb", TABLES, is_update=False)


@pytest.mark.parametrize("seed", range(5))
def test_signed_rank_test_equals_scipy_and_ignores_the_size_of_an_outlier(seed):
    differences = np.random.default_rng(seed).integers(-3, 6, 60).astype(float)
    differences[0] = -1e9
    statistic, p_value = compute_signed_rank_test(differences)
    assert statistic > 0 and p_value == pytest.approx(stats.wilcoxon(differences, method="asymptotic").pvalue)
