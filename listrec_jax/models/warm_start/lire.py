"""The warm start of Lire."""

import dataclasses

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.models.embedding import sum_vector_terms
from listrec_jax.models.lire.model import Lire
from listrec_jax.models.lire.training import LireParams, fill_median_depth
from listrec_jax.models.warm_start.transfer import (
    PreviousState,
    adapt_model,
    get_step_scale,
    transfer_arrays,
    transfer_state,
)
from listrec_jax.types import Key

STEP_MULTIPLIER = 2.5  # Plain SGD needs a larger step than Adam to learn the new pairs.
FULL_ROUND_FRACTION = 0.04  # With fewer new pairs, a round has proportionally fewer list epochs.
DERIVED_STEP_MULTIPLIER, DERIVED_EPOCH_DIVISOR = 4.0, 4  # For data without user_items.
MIN_FOLD_IN_FRACTION = 0.2  # A user with this fraction of new follows or new items is folded in.


@adapt_model.register
def _adapt_lire(model: Lire, new_fraction: float, previous: PreviousState) -> Lire:
    config, step_scale = model.config, get_step_scale(new_fraction)
    if model.data.consumed.nnz:
        step_multiplier = STEP_MULTIPLIER
        epochs = max(round(config.epochs * min(new_fraction / FULL_ROUND_FRACTION, 1)), 1)
        config = dataclasses.replace(config, epochs=epochs)
    else:  # Derived items only repeat the follows, so the list phase gets most of the update.
        step_multiplier = DERIVED_STEP_MULTIPLIER
        config = dataclasses.replace(config, item_epochs=max(config.item_epochs // DERIVED_EPOCH_DIVISOR, 1))
    adapted = dataclasses.replace(config, step_size=config.step_size * min(step_multiplier * step_scale, 1))
    return Lire(model.data, adapted)


@transfer_state.register
def _transfer_lire(model: Lire, key: Key, previous: PreviousState) -> LireParams:
    params = transfer_arrays(model.init(key), previous)
    median_depths = np.full_like(params.depths, previous.state.median_depth)
    kept_depths = previous.mapping.users.map_table(previous.state.depths, median_depths)
    depths, median_depth = fill_median_depth(
        np.minimum(kept_depths, model.max_depths, dtype=kept_depths.dtype), model.max_depths
    )
    return _fold_in_changed_users(model, params.replace(depths=depths, median_depth=median_depth), previous)


def _fold_in_changed_users(model: Lire, params: LireParams, previous: PreviousState) -> LireParams:
    """Moves each much changed user toward the embedding of their history. Small steps would not reach it."""
    data, mapping = model.data, previous.mapping
    new_fractions = np.maximum(
        _compute_new_fractions(data.follows, mapping.map_follows(previous.data.follows)),
        _compute_new_fractions(data.consumed, mapping.map_consumed(previous.data.consumed)),
    )
    tables, embeddings = model.prepare_state(params), np.array(params.user_embeddings)
    for user in np.flatnonzero(new_fractions >= MIN_FOLD_IN_FRACTION):
        folded = sum_vector_terms(model.fold_in_user(tables, data.get_histories(np.array([user]))))
        embeddings[user] += new_fractions[user] * (folded - embeddings[user])
    return params.replace(user_embeddings=embeddings)


def _compute_new_fractions(pairs: csr_array, previous_pairs: csr_array) -> np.ndarray:
    return csr.count_per_row(csr.remove_entries(pairs, previous_pairs)) / np.maximum(
        csr.count_per_row(pairs), 1
    )
