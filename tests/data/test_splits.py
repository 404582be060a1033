import numpy as np
import pandas as pd
import pytest
import support

import listrec_jax as listrec
from listrec_jax.data import splits


def make_dataset(**tables):
    """Returns the small data set with `tables` replaced."""
    return listrec.from_frames(**support.make_small_tables() | tables)


def make_timed_table(name, seed, time_count=50):
    table = support.make_small_tables()[name]
    return table.assign(timestamp=np.random.default_rng(seed).integers(time_count, size=len(table)))


def test_random_split_partitions_the_follows_and_keeps_one_for_each_user():
    follows = support.make_small_tables()["user_lists"]
    dataset = make_dataset(user_lists=pd.concat([follows, follows]))
    split = splits.split_dataset(dataset, seed=0)
    all_follows = splits.build_feedback(dataset).follows.toarray()
    matrices = [matrix.toarray() for matrix in (split.train.follows, *split.ground_truth.values())]
    np.testing.assert_array_equal(sum(matrices), all_follows)
    np.testing.assert_array_equal(matrices[0].any(axis=1), all_follows.any(axis=1))
    assert [matrix.sum() / all_follows.sum() for matrix in matrices] == pytest.approx(
        [0.8, 0.1, 0.1], abs=0.02
    )
    assert (splits.split_dataset(dataset, seed=1).ground_truth["test"] != split.ground_truth["test"]).nnz


def test_owned_and_private_lists_are_never_held_out():
    test_pairs = [(support.OWNER, support.OWNED), ("new", support.PRIVATE), ("new", "l001")]
    test_follows = pd.DataFrame(test_pairs, columns=["user_id", "list_id"]).assign(split="test")
    follows = pd.concat([support.make_small_tables()["user_lists"].assign(split="train"), test_follows])
    split = splits.split_dataset(make_dataset(user_lists=follows), seed=0)
    assert split.ground_truth["test"].indices.tolist() == [1]
    assert split.is_predefined
    assert split.ground_truth["validation"].nnz == pytest.approx(0.1 * len(follows), rel=0.15)


def test_owner_is_not_counted_as_a_follower():
    dataset = listrec.read(support.CASES / "private-items")
    feedback = splits.build_feedback(dataset)
    popularity = dict(zip(dataset.catalog.lists.ids.to_pylist(), feedback.popularity, strict=True))
    assert popularity == {"c": 0, "priv": 1, "pub": 1}
    assert feedback.follows[dataset.catalog.users.index["o"], dataset.catalog.lists.index["c"]] == 1


def test_follows_by_owners_alone_give_the_split_of_no_follows():
    own_follow = {"user_id": [support.OWNER], "list_id": [support.OWNED]}
    split, expected = (
        splits.split_dataset(make_dataset(user_lists=table), seed=0) for table in (own_follow, None)
    )
    assert not (split.ground_truth["test"] != expected.ground_truth["test"]).nnz
    np.testing.assert_array_equal(split.train.popularity, expected.train.popularity)


def test_disliked_lists_are_never_ground_truth():
    follows = support.make_small_tables()["user_lists"]
    for ratings in (-1, np.resize([1, 1, -1], len(follows))):
        dataset = make_dataset(user_lists=follows.assign(rating=ratings), lists=None)
        disliked = dataset.disliked_lists.users, dataset.disliked_lists.targets
        for split in (splits.split_dataset(dataset, seed=0), splits.make_thesis_split(dataset)):
            assert split.ground_truth
            for matrix in (split.train.follows, *split.ground_truth.values()):
                assert matrix.data.all() and not matrix[disliked].any()


def test_time_split_cuts_items_at_the_same_time_in_any_row_order():
    follows, items = make_timed_table("user_lists", 0), make_timed_table("user_items", 1)
    dataset = make_dataset(user_lists=follows, user_items=items, lists=None)
    split = splits.split_dataset(dataset, seed=0)
    times = dataset.follows.to_csr(split.train.follows.shape, dataset.follows.times)
    train, validation, test = (
        times[matrix.nonzero()] for matrix in (split.train.follows, *split.ground_truth.values())
    )
    assert train.max() < validation.min() <= validation.max() < test.min()
    assert split.train.consumed.nnz == (items.timestamp <= train.max()).sum()
    reversed_dataset = make_dataset(user_lists=follows[::-1], user_items=items[::-1], lists=None)
    reversed_split = splits.split_dataset(reversed_dataset, seed=5)
    assert not (reversed_split.ground_truth["test"] != split.ground_truth["test"]).nnz


def test_constant_timestamp_gives_a_random_split():
    dataset = make_dataset(user_lists=make_timed_table("user_lists", 0, time_count=1))
    assert "random" in splits.split_dataset(dataset, seed=0).description


def test_latest_items_give_the_ground_truth_without_follows():
    dataset = make_dataset(user_lists=None, lists=None, user_items=make_timed_table("user_items", 0, 10**6))
    split = splits.split_dataset(dataset, seed=0)
    times = dataset.consumed.to_csr(split.train.consumed.shape, dataset.consumed.times + 1).toarray()
    train_items, list_items = split.train.consumed.toarray(), split.train.list_items.toarray()
    held_out = (times > 0) - train_items
    assert (np.where(held_out, times, np.inf).min(axis=1) >= (times * train_items).max(axis=1)).all()
    np.testing.assert_array_equal(sum(split.ground_truth.values()).toarray(), held_out @ list_items.T)
    np.testing.assert_array_equal(split.train.popularity, (train_items @ list_items.T > 0).sum(axis=0))


def test_derived_items_come_from_training_follows_only():
    train = splits.split_dataset(make_dataset(user_items=None), seed=0).train
    expected = train.follows.toarray() @ train.list_items.toarray() > 0
    np.testing.assert_array_equal(train.user_items.toarray(), expected)


def test_cold_split_holds_out_whole_lists():
    split = splits.split_dataset(support.make_small_dataset(), seed=0, cold=True)
    assert not split.train.popularity[sum(split.ground_truth.values()).indices].any()
