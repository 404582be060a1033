import jax
import numpy as np
import pytest
import support
from scipy.sparse import csr_array

import listrec_jax as listrec
from listrec_jax.data import splits
from listrec_jax.models import registry


@pytest.mark.parametrize("has_user_items", [True, False])
def test_bags_are_unbiased_samples_of_the_mean_item_features(has_user_items):
    dataset = listrec.from_frames(
        list_items={"list_id": ["a", "b", "b"], "item_id": ["x", "y", "z"]},
        user_lists={"user_id": ["ann", "ann", "bob"], "list_id": ["a", "b", "a"]},
        user_items={"user_id": ["ann"] * 3, "item_id": ["x", "y", "z"]} if has_user_items else None,
    )
    model = registry.build_model(support.make_config("fm").model, splits.build_feedback(dataset))
    features = np.float32([[1, 0, 0, 0], [0, 0.25, 0, 0.75], [0, 0, 0.5, 0.5]])
    rng = np.random.default_rng(0)
    samples = [model.sample_bags(rng, csr_array(features)) for _ in range(500)]
    users, lists = jax.tree.map(lambda *bags: np.eye(5)[np.hstack(bags)].mean(axis=1), *samples)
    x, y, z = np.pad(features, ((0, 0), (0, 1)))
    no_items = np.eye(5)[4]
    np.testing.assert_allclose(users, [(x + y + z) / 3, no_items if has_user_items else x], atol=0.04)
    np.testing.assert_allclose(lists, [x, (y + z) / 2], atol=0.04)
