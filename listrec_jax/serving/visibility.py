"""Derives from the restrictions on lists and items what else must be hidden, in the roles of each task."""

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.dataset import Catalog
from listrec_jax.storage.artifact import ModelArtifact


def find_candidates(artifact: ModelArtifact, is_scorable: np.ndarray) -> np.ndarray:
    """Returns [lists] what may be a result. An item that is known only through private lists may not."""
    catalog = artifact.catalog
    is_candidate = catalog.recommendable & is_scorable
    if catalog.task.target == "list" or not (is_private := catalog.get_restrictions("list")[1]).any():
        return is_candidate
    pairs = _get_all_pairs(artifact)
    if catalog.task.query == "list":
        private_counts, all_counts = is_private @ pairs, csr.count_per_column(pairs)
    else:  # The features of an item are itself and its lists.
        features = artifact.data.list_items
        private_counts = features @ is_private
        all_counts = csr.count_per_row(features) - 1 + csr.count_per_column(pairs)
    return is_candidate & ((private_counts == 0) | (private_counts < all_counts))


def find_private_items(trained: Catalog, artifact: ModelArtifact) -> np.ndarray:
    """Returns [items] what a reason must not name. `trained` is the catalog without edits."""
    catalog = artifact.catalog
    is_private = (
        np.zeros(len(catalog.items), bool)
        if catalog.is_private_item is None
        else catalog.is_private_item.copy()
    )
    if catalog.task.target == "item":  # The first features are the items themselves.
        is_private[: len(catalog.lists)] |= ~catalog.recommendable
    if catalog.task.query == "list":
        # The items of a list that was public in training are in the histories of its owner's other lists.
        has_become_private = catalog.get_restrictions("list")[1] & ~trained.get_restrictions("list")[1]
        is_private[artifact.data.follows[np.flatnonzero(has_become_private)].indices] = True
    return is_private


def _get_all_pairs(artifact: ModelArtifact) -> csr_array:
    follows = artifact.data.follows
    return follows + artifact.unseen_lists if artifact.unseen_lists.nnz else follows
