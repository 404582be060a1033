import jax
import numpy as np
import pandas as pd
import pytest
import support
from scipy import special

import listrec_jax as listrec
from listrec_jax._internal import parallel
from listrec_jax.data import splits
from listrec_jax.models import registry

KEY = jax.random.key(0)


def train_one_round(dataset, **changes):
    model = registry.build_model(support.make_config("lme", **changes).model, splits.build_feedback(dataset))
    params = parallel.copy_to_host(model.advance(KEY, model.init(KEY))[0])
    return model, params, support.compute_all_scores(model, params, model.data.get_histories(np.arange(1)))[0]


def test_scores_are_mean_log_likelihoods():
    model, params, scores = train_one_round(support.make_small_dataset())
    embeddings, listed = params.item_embeddings.astype(float), np.unique(model.data.item_positions.indices)

    def compute_log_probability(item, successor):
        distances = np.sqrt(((embeddings - embeddings[item]) ** 2).sum(axis=1) + 1e-4)
        return -distances[successor] - special.logsumexp(-distances[listed[listed != item]])

    for list_index in range(20):
        items = support.get_ordered_items(model.data, list_index)
        assert scores[list_index] == pytest.approx(
            np.mean(list(map(compute_log_probability, items, items[1:]))), abs=1e-3
        )


def test_newly_listed_items_update_every_normalizer():
    model, params, _ = train_one_round(support.make_small_dataset())
    new_items = model.data.item_positions[[0]].indices
    earlier_items = np.setdiff1d(model.listed_items, new_items)
    points = params.item_embeddings[earlier_items]
    weights = np.exp(-np.sqrt(((points[:, None] - points) ** 2).sum(axis=2) + 1e-4))
    earlier_normalizers = np.zeros_like(params.log_normalizers)
    earlier_normalizers[earlier_items] = np.log(weights.sum(axis=1) - weights.diagonal())
    edited = model.edited(params.replace(log_normalizers=earlier_normalizers), np.arange(1), before=120)
    np.testing.assert_allclose(edited.log_normalizers, params.log_normalizers, atol=1e-3)


def test_successors_are_recovered_and_a_single_item_ranks_last():
    walks = [(f"walk{start}", f"{(start + step) % 40:02}") for start in range(40) for step in range(8)]
    dataset = listrec.from_frames(
        list_items=pd.DataFrame([*walks, ("alone", "00")], columns=["list_id", "item_id"]),
        user_items={"user_id": ["u"], "item_id": ["00"]},
    )
    _, params, scores = train_one_round(dataset, model__epochs=200)
    distances = np.linalg.norm(
        params.item_embeddings[:, None] - params.item_embeddings, axis=2
    ) + 99 * np.eye(40)
    # Distance is symmetric, so the predecessor is as near as the successor.
    assert np.mean([(item + 1) % 40 in np.argsort(distances[item])[:2] for item in range(40)]) > 0.9
    assert np.isfinite(scores).all() and scores[0] < scores[1:].min()
