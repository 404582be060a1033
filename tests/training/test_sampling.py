import jax
import numpy as np
import pytest
from scipy import stats
from scipy.sparse import csr_array

from listrec_jax import ListrecError
from listrec_jax._internal import csr
from listrec_jax.training import TripleSampler, sample_triples

KEY = jax.random.key(0)


def count_pairs(users, targets):
    pairs, counts = np.unique(np.column_stack([users, targets]), axis=0, return_counts=True)
    return set(map(tuple, pairs.tolist())), counts


def test_pairs_are_uniform_and_negatives_exclude_positives():
    rows = [[0, 1, 2, 7], [], [9], [0, 1, 2, 3, 4, 6, 7, 8, 9], [3, 8]]
    candidates = np.array([0, 1, 2, 3, 4, 6, 7, 8, 9])
    sampler = TripleSampler.from_csr(csr.from_rows(rows, 10), candidates)
    users, positives, negatives = jax.device_get(sample_triples(KEY, sampler, 30_000))
    pairs, counts = count_pairs(users, positives)
    assert pairs == {(user, target) for user in (0, 2, 4) for target in rows[user]}  # User 3 has no negative.
    assert stats.chisquare(counts).pvalue > 0.001
    for user in (0, 2, 4):
        sampled, counts = np.unique(negatives[users == user], return_counts=True)
        assert set(sampled) == set(candidates) - set(rows[user])
        assert stats.chisquare(counts).pvalue > 0.001


def test_every_column_of_a_group_is_uniform_over_pairs():
    sampler = TripleSampler.from_csr(csr.from_rows([[0, 1, 2], list(range(11)), [4]], 20))
    users, positives, _ = sample_triples(KEY, sampler, 30_000, positives_per_group=8, stream=3)
    for column in (0, 7):
        pairs, counts = count_pairs(users, positives[:, column])
        assert len(pairs) == 15 and stats.chisquare(counts).pvalue > 0.001


def test_derived_items_come_from_one_followed_list():
    list_items = csr.from_rows([[0, 1], [2, 3, 4], [0, 1, 2, 3, 4, 5], [5]], 6)  # List 2 leaves no negative.
    follows = csr.from_rows([[0], [1, 2], [2]], 4)
    sampler = TripleSampler.from_followed_lists(follows, list_items, items_per_follow=2)
    users, positives, negatives = sample_triples(KEY, sampler, 2000)
    assert sampler.epoch_size == 4
    assert count_pairs(users, positives)[0] == {(0, 0), (0, 1), (1, 2), (1, 3), (1, 4)}
    assert count_pairs(users, negatives)[0] == {(0, 2), (0, 3), (0, 4), (0, 5), (1, 0), (1, 1), (1, 5)}


def test_is_excluded_equals_the_dense_matrix():
    dense = np.random.default_rng(0).random((20, 40)) < np.linspace(0, 1, 20)[:, None]
    sampler = jax.device_put(TripleSampler.from_csr(csr_array(dense)))
    np.testing.assert_array_equal(sampler.is_excluded(np.arange(20), np.tile(np.arange(40), (20, 1))), dense)


def test_sampling_maps_over_keys():
    sampler = TripleSampler.from_csr(csr_array(np.eye(50)))
    triples = jax.vmap(lambda key: sample_triples(key, sampler, 100))(jax.random.split(KEY, 2))
    np.testing.assert_array_equal(triples.users, triples.positives[..., 0])
    for index, key in enumerate(jax.random.split(KEY, 2)):
        for mapped, expected in zip(triples, sample_triples(key, sampler, 100), strict=True):
            np.testing.assert_array_equal(mapped[index], expected)


@pytest.mark.parametrize("candidates", [[], [-1], [2]])
def test_invalid_candidates_are_refused(candidates):
    with pytest.raises(ListrecError, match="`candidates`"):
        TripleSampler.from_csr(csr_array(np.eye(2)), np.array(candidates, int))
