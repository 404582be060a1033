"""Builds the record of a run, from which `evaluate`, `publish` and later runs tell what it has seen."""

import numpy as np

from listrec_jax._internal import csr
from listrec_jax.data.dataset import Dataset
from listrec_jax.data.interactions import Feedback
from listrec_jax.data.splits import Split
from listrec_jax.evaluation.evaluator import EvaluationResult, Evaluator
from listrec_jax.experiments.unseen_pairs import MatchedRun
from listrec_jax.storage.finished_run import Holdout, RankingHoldout, RatingHoldout
from listrec_jax.storage.lineage import NO_HASHES, Lineage, hash_pairs


def build_lineage(dataset: Dataset, split: Split, final_data: Feedback, parent: MatchedRun | None) -> Lineage:
    """Returns the lineage of a run whose saved model is trained on `final_data`."""
    catalog = dataset.catalog
    past_follows = past_consumed = NO_HASHES
    if parent is not None:
        past_follows, past_consumed = parent.hash_past_pairs(final_data.follows, final_data.consumed)
    if (validation := split.held_out.get("validation")) is not None:
        if split.holds_out_items:
            untrained = csr.remove_entries(validation, final_data.consumed)
            past_consumed = np.union1d(past_consumed, hash_pairs(catalog.users, catalog.items, untrained))
        else:
            untrained = csr.remove_entries(validation, final_data.follows)
            past_follows = np.union1d(past_follows, hash_pairs(catalog.users, catalog.lists, untrained))
    return Lineage(past_follows, past_consumed)


def build_holdout(
    evaluator: Evaluator, result: EvaluationResult, baseline_result: EvaluationResult
) -> Holdout:
    """Takes the results of the model and of popularity, or of the biases, on the test split."""
    if result.ratings is not None and baseline_result.ratings is not None:
        (pairs, model_ratings), (_, baseline_ratings) = result.ratings, baseline_result.ratings
        assert pairs.values is not None
        return RatingHoldout(
            pairs.users,
            pairs.targets,
            pairs.times,
            pairs.values,
            model_ratings,
            baseline_ratings,
            pairs.context,
        )
    assert result.ranked is not None and baseline_result.ranked is not None
    split, histories = evaluator.split, evaluator.select_users("test").histories
    return RankingHoldout(
        users=result.users,
        history_items=histories.items,
        history_lists=histories.lists,
        candidate_mask=evaluator.candidate_mask,
        held_out=split.held_out["test"],
        holds_out_items=split.holds_out_items,
        model_ranking=result.ranked,
        popularity_ranking=baseline_result.ranked,
    )
