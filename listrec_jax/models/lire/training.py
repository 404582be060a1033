"""One round of Lire's training (Algorithm 2), as a pure function."""

from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp

from listrec_jax._internal.arrays import gather_rows, get_namespace
from listrec_jax._internal.parallel import AXIS_NAME
from listrec_jax._internal.randomness import sample_random_bits
from listrec_jax.losses import compute_lire_log_posterior
from listrec_jax.models.bpr import compute_bpr_loss
from listrec_jax.models.lire.pooling import PoolingLayout
from listrec_jax.models.pairwise import TrainingPhase
from listrec_jax.training.depths import get_depth_rows, search_depths
from listrec_jax.types import Array, Key, PyTree


class LireParams(flax.struct.PyTreeNode):
    user_embeddings: Array  # w, [users, dim]
    list_embeddings: Array  # g, [lists, dim]
    item_embeddings: Array  # h, [items, dim]
    depths: Array  # η, [users] int32; a user's threshold τ is β·η
    median_depth: Array  # [] the η of users who follow no list, and of unknown users


class LireData(flax.struct.PyTreeNode):
    """What a round reads and does not change."""

    item_phase: TrainingPhase
    list_phase: TrainingPhase
    layout: PoolingLayout
    max_depths: Array  # [users] the blocks of the longest followed list; 0 for a user who follows none
    searches_depths: bool = flax.struct.field(pytree_node=False)
    depth_positive_count: int | None = flax.struct.field(pytree_node=False)
    depth_negative_count: int | None = flax.struct.field(pytree_node=False)


class _ListFeatures(NamedTuple):
    pooled_embeddings: Array
    depth_starts: Array
    depths: Array


class _ListRows(NamedTuple):
    embedding: jax.Array
    pooled_embedding: jax.Array


def _select_list_rows(
    params: PyTree, features: _ListFeatures, users: jax.Array, lists: jax.Array
) -> tuple[PyTree, _ListRows]:
    pooled_rows = get_depth_rows(features.depth_starts, lists, gather_rows(features.depths, users)[:, None])
    pooled_embeddings = gather_rows(jnp.asarray(features.pooled_embeddings), pooled_rows)
    return params["user_embeddings"][users], _ListRows(params["list_embeddings"][lists], pooled_embeddings)


def _compute_list_loss(
    user: jax.Array, positive: _ListRows, negative: _ListRows, *, l2: jax.Array
) -> jax.Array:
    return -compute_lire_log_posterior(
        user,
        positive.embedding,
        negative.embedding,
        positive.pooled_embedding,
        negative.pooled_embedding,
        l2=l2,
    )


def fill_median_depth(depths: Array, max_depths: Array) -> tuple[Array, Array]:
    """Returns `depths` with the lower median for the users who follow no list, and that median."""
    xp = get_namespace(depths)
    follows_a_list = max_depths > 0
    ascending = xp.sort(xp.where(follows_a_list, depths, xp.maximum(depths.max(), 1)))
    median = ascending[(follows_a_list.sum() - 1) // 2]
    return xp.where(follows_a_list, depths, median), xp.asarray(median)


def train_list_phase(
    key: Key, params: LireParams, data: LireData, pooled_embeddings: Array
) -> tuple[LireParams, jax.Array]:
    """Updates W and G on list triples. H is fixed, so a step costs the same however long a list is."""
    tables = {"user_embeddings": params.user_embeddings, "list_embeddings": params.list_embeddings}
    features = _ListFeatures(pooled_embeddings, data.layout.depth_starts, params.depths)
    result = data.list_phase.train_params(key, tables, _compute_list_loss, _select_list_rows, features)
    return params.replace(**result.params), result.loss


def update_depths(key: Key, params: LireParams, data: LireData, pooled_embeddings: Array) -> LireParams:
    """Sets each user's η to its best value."""
    depths = search_depths(
        key,
        params.user_embeddings,
        data.layout.compute_list_vectors(params.list_embeddings, pooled_embeddings),
        data.layout.depth_starts,
        data.list_phase.sampler,
        params.depths,
        data.max_depths,
        positive_count=data.depth_positive_count,
        negative_count=data.depth_negative_count,
        axis_name=AXIS_NAME,
    )
    filled_depths, median_depth = fill_median_depth(depths, data.max_depths)
    return params.replace(depths=filled_depths, median_depth=median_depth)


def train_lire_round(key: Key, params: LireParams, data: LireData) -> tuple[LireParams, dict[str, jax.Array]]:
    """Trains on item triples, then on list triples, and then searches for each user's η."""
    item_key, list_key, depth_key = sample_random_bits(key, (3, 2))
    # The item term of equation 2.7 is BPR's log-posterior, with the items in the role of the lists.
    tables = {"user_embeddings": params.user_embeddings, "list_embeddings": params.item_embeddings}
    tables, item_loss, _ = data.item_phase.train_params(item_key, tables, compute_bpr_loss)
    params = params.replace(
        user_embeddings=tables["user_embeddings"], item_embeddings=tables["list_embeddings"]
    )
    pooled_embeddings = data.layout.pool_items(params.item_embeddings)
    params, list_loss = train_list_phase(list_key, params, data, pooled_embeddings)
    if data.searches_depths:
        params = update_depths(depth_key, params, data, pooled_embeddings)
    return params, {"item_log_posterior": -item_loss, "list_log_posterior": -list_loss}
