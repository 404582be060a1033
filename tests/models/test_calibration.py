"""Offsets for lists with few followers."""

import numpy as np
import pytest
import support
from scipy.sparse import csr_array

import listrec_jax as listrec
from listrec_jax._internal import csr
from listrec_jax.models import calibration
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import Scores


def make_problem(true_offsets, seed=0, user_count=1500, list_count=200):
    """Returns scores, a mask, groups, and follows that are drawn from the scores plus `true_offsets`."""
    rng = np.random.default_rng(seed)
    groups = rng.integers(calibration.GROUP_COUNT + 1, size=list_count)
    scores = (2 * rng.normal(size=(user_count, list_count)) - np.array([3, 0, 0, 0])[groups]).astype("f")
    is_excluded = rng.random(scores.shape) < 0.1
    utilities = np.where(is_excluded, -np.inf, scores + np.array(true_offsets)[groups])
    chosen = np.argsort(-(utilities + rng.gumbel(size=scores.shape)))[:, :3]
    mask = Mask(np.ones(list_count, bool), csr_array(is_excluded.astype("f")))
    return scores, mask, groups, csr.from_rows(chosen.tolist(), list_count)


def collect_scores(scores, mask, groups, ground_truth):
    lazy_scores = Scores.from_blocks(*scores.shape, lambda rows: scores[rows])
    return calibration.collect_scores(lazy_scores, mask, ground_truth, groups)


@pytest.mark.parametrize("shifts", [[0, 0, 0, 0], [4, -1, 0.5, 0], [16, 0, 0, 0]])
def test_ndcg_equals_that_of_a_full_sort(shifts):
    scores, mask, groups, ground_truth = problem = make_problem([3, 0, 0, 0], user_count=100)
    shifts = np.array(shifts, np.float32)
    ranked = np.argsort(-np.where(mask.to_dense(), scores + shifts[groups], -np.inf))[:, :20]
    discounts = 1 / np.log2(np.arange(2, 22))
    expected = np.take_along_axis(ground_truth.toarray(), ranked, axis=1) @ discounts / discounts[:3].sum()
    np.testing.assert_allclose(collect_scores(*problem).compute_ndcg(shifts), expected, atol=1e-6)


@pytest.mark.parametrize("true_offsets", [[3, 0, 0, 0], [5, 2, 0, 0], [0, 0, 0, 0]])
def test_offsets_recover_those_that_generated_the_follows(true_offsets):
    held_out = collect_scores(*make_problem(true_offsets))
    offsets = calibration.choose_offsets(held_out, np.zeros(3), np.arange(3))
    np.testing.assert_allclose(offsets, true_offsets[:3], atol=0.5)


def test_groups_with_few_held_out_follows_are_not_adjusted():
    _, mask, groups, ground_truth = make_problem([-2, 0, 0, 0])
    assert calibration.find_adjustable_groups(groups, mask, ground_truth).tolist() == [1, 2]
    assert not len(calibration.find_adjustable_groups(groups, mask, ground_truth[:5]))


def test_lists_without_followers_are_recommended_if_validation_follows_them(tmp_path):
    tables = dict(support.make_small_tables())
    follows = tables["user_lists"]
    remainders = follows.list_id.str[1:].astype(int) % 8
    tables["user_lists"] = follows.assign(split=remainders.map({0: "validation", 1: "test"}).fillna("train"))
    dataset = listrec.from_frames(**tables)
    run = support.train_run("lire_plus", dataset, tmp_path / "run", refit=False)
    cold_run = support.train_run("lire_plus", dataset, tmp_path / "cold", eval__candidates="cold")
    assert run.params.calibration[0] > 3
    assert run.metrics["test"]["recall@10"] > 0.85 * cold_run.metrics["test"]["recall@10"]
    refitted = support.train_run("lire_plus", dataset, tmp_path / "refitted", refit=True)
    np.testing.assert_array_equal(refitted.params.calibration, run.params.calibration)
