"""The weights of a blend, and its offsets for lists with few followers."""

import jax
import numpy as np
import pytest
import support
from scipy.sparse import csr_array

import listrec_jax as listrec
from listrec_jax._internal import csr
from listrec_jax.models import blend_weights, calibration
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import Scores
from listrec_jax.storage import run_directory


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
    return blend_weights.collect_candidates([lazy_scores], mask, ground_truth, groups)


@pytest.mark.parametrize("shifts", [[0, 0, 0, 0], [4, -1, 0.5, 0], [16, 0, 0, 0]])
def test_ndcg_equals_that_of_a_full_sort(shifts):
    scores, mask, groups, ground_truth = problem = make_problem([3, 0, 0, 0], user_count=100)
    shifts = np.array(shifts, np.float32)
    ranked = np.argsort(-np.where(mask.to_dense(), scores + shifts[groups], -np.inf))[:, :20]
    discounts = 1 / np.log2(np.arange(2, 22))
    expected = np.take_along_axis(ground_truth.toarray(), ranked, axis=1) @ discounts / discounts[:3].sum()
    pool = collect_scores(*problem)
    np.testing.assert_allclose(pool.compute_ndcg(pool.sum_terms(np.r_[1, shifts[:3]])), expected, atol=1e-6)


@pytest.mark.parametrize("true_offsets", [[3, 0, 0, 0], [5, 2, 0, 0], [0, 0, 0, 0]])
def test_offsets_recover_those_that_generated_the_follows(true_offsets):
    held_out = collect_scores(*make_problem(true_offsets))
    weights = blend_weights.choose_weights(
        held_out, np.array([1, 0, 0, 0]), range(3), needs_significance=True
    )
    np.testing.assert_allclose(weights, [1, *true_offsets[:3]], atol=0.6)


def test_weights_recover_those_that_generated_the_follows_and_ignore_noise():
    rng = np.random.default_rng(0)
    first, second, noise = 2 * rng.normal(size=(3, 1500, 200)).astype("f")
    chosen = np.argsort(-(first + 0.5 * second + rng.gumbel(size=first.shape)))[:, :3]
    all_scores = [
        Scores.from_blocks(1500, 200, scores.__getitem__) for scores in (first, 100 * second, noise)
    ]
    mask = Mask(np.ones(200, bool), csr.make_empty(1500, 200))
    pool = blend_weights.collect_candidates(
        all_scores, mask, csr.from_rows(chosen.tolist(), 200), np.full(200, 3)
    )
    weights = blend_weights.choose_weights(pool, np.eye(6)[0], (), needs_significance=True)
    np.testing.assert_allclose(weights, [1, 0.005, 0, 0, 0, 0], rtol=0.25)


def test_constant_scores_have_no_hits():
    scores, mask, groups, ground_truth = make_problem([0, 0, 0, 0], user_count=50)
    pool = collect_scores(0 * scores, mask, groups, ground_truth)
    assert not pool.compute_ndcg(pool.sum_terms(np.eye(4)[0])).any()


def test_groups_with_few_held_out_follows_are_not_adjusted():
    _, mask, groups, ground_truth = make_problem([-2, 0, 0, 0])
    assert calibration.find_adjustable_groups(groups, mask, ground_truth).tolist() == [1, 2]
    assert not len(calibration.find_adjustable_groups(groups, mask, ground_truth[:5]))


@pytest.mark.parametrize("config", ["lire_plus", listrec.blend(["lire_uniform"])], ids=["lire_plus", "blend"])
def test_lists_without_followers_are_recommended_if_validation_follows_them(tmp_path, config):
    tables = dict(support.make_small_tables())
    follows = tables["user_lists"]
    remainders = follows.list_id.str[1:].astype(int) % 8
    tables["user_lists"] = follows.assign(split=remainders.map({0: "validation", 1: "test"}).fillna("train"))
    dataset = listrec.from_frames(**tables)
    run = support.train_run(config, dataset, tmp_path / "run", refit=False)
    cold_run = support.train_run(config, dataset, tmp_path / "cold", eval__candidates="cold")
    assert run.metrics["blend"]["offsets"][0] > 0
    assert run.metrics["test"]["recall@10"] > 0.85 * cold_run.metrics["test"]["recall@10"]
    assert jax.tree.structure(run.params) == jax.tree.structure(cold_run.params)
    sums = run.explain("u001", popularity_weight=0.5).pivot_table("value", "rank", "side", "sum")
    np.testing.assert_allclose(sums.T, [run.recommend("u001", popularity_weight=0.5).score] * 2, atol=1e-3)

    support.train_run(config, dataset, tmp_path / "refitted", refit=True)
    refitted = run_directory.load_finished_artifact(tmp_path / "refitted")
    assert refitted.settings["offsets"] == run.metrics["blend"]["offsets"]


def test_candidates_of_a_large_catalog_are_the_top_lists():
    scores = np.random.default_rng(0).normal(size=(30, 3001)).astype("f")
    scores[0, -1] = 9
    mask, groups = Mask(np.ones(3001, bool), csr.make_empty(30, 3001)), np.full(3001, 3)
    pool = collect_scores(scores, mask, groups, csr.from_rows([[0]] * 30, 3001))
    np.testing.assert_array_equal(np.sort(pool.terms[0]), np.sort(scores)[:, -20:])
