import numpy as np
import pytest
import support

import listrec_jax as listrec
from listrec_jax.data import splits
from listrec_jax.models.added_lists import estimate_added_rows
from listrec_jax.models.popularity_axis import PopularityAxis


def test_rows_come_from_similar_lists_or_the_prior():
    data = splits.build_feedback(support.make_small_dataset())
    table = np.random.default_rng(0).normal(size=(data.list_count, 4)).astype(np.float32)
    unlisted_item = int(np.flatnonzero(data.list_items.sum(axis=0) == 0)[0])
    rows = {120: support.get_ordered_items(data, 3), 121: [unlisted_item]}
    estimates = estimate_added_rows(data.with_list_items(rows, np.arange(122), None), table)
    least_followed = data.popularity <= np.quantile(data.popularity, 0.1)
    np.testing.assert_array_equal(estimates[:120], table)
    np.testing.assert_allclose(estimates[120], table[3], atol=0.1)
    np.testing.assert_allclose(estimates[121], table[least_followed].mean(axis=0), atol=1e-6)


@pytest.mark.parametrize("name", ["ppop", "pif", "topic_mf"])
def test_added_copy_ranks_next_to_its_original(get_trained_workdir, name):
    run = listrec.load(get_trained_workdir(name))
    list_id = run.lists.query("recommendable").nlargest(3, "popularity").list_id.iloc[-1]
    items = support.make_small_tables()["list_items"].query("list_id == @list_id").item_id.tolist()
    run.add_lists({"copy": items}, persist=False)
    ranks = run.recommend(run.users[:20], k=200, include_seen=True, distinct=False).pivot_table(
        "rank", "user_id", "list_id"
    )
    assert (ranks["copy"] - ranks[list_id]).abs().mean() <= 3


def test_scores_without_popularity_are_uncorrelated_with_the_mean_users():
    rng = np.random.default_rng(0)
    users, lists = rng.normal(1, 1, (50, 6)), rng.normal(1, 1, (200, 6))
    mean_user = users.mean(axis=0)
    slopes = np.polyfit(lists @ mean_user, lists @ users.T, deg=1)[0]
    axis = PopularityAxis.from_vectors(mean_user, lists)
    np.testing.assert_allclose(
        axis.compute_popularity_vectors(users), np.outer(slopes.clip(0), mean_user), atol=1e-5
    )
