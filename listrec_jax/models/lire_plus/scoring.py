"""The score of Lire+, as pure functions of NumPy or JAX arrays with any leading dimensions.

    v_l     = c_l P + e_l, or c_l P′ for a list without followers
    w_u     = Σ_{m followed} v_m / √n + c_u Q + y_u A + z_u U
    x(u, l) = w_u·v_l + z_u B s_l + Σ_f (z_u·a_f)(1 + 0.3 s_l·b_f) φ_f(u, l)

c is a unit content vector, y the attributes, z the history statistics, s the list statistics and φ a sparse
signal. The first two terms of x are the dot product of a query [w_u, z_u] and a list vector [v_l, B s_l].
"""

from typing import NamedTuple

import numpy as np

from listrec_jax._internal import arrays
from listrec_jax._internal.arrays import multiply_matrices
from listrec_jax.models.lire_plus.state import LirePlusParams, ListInputs
from listrec_jax.nn import GatedSignals
from listrec_jax.types import Array

# The columns of s are a constant, a cold-start flag, the popularity, the content statistics, and a copy of
# the content statistics that is 0 unless the list is cold. The first column of z is a constant too.
CONSTANT_COLUMN, COLD_COLUMN, POPULARITY_COLUMN, FIRST_CONTENT_COLUMN = range(4)
CONTENT_COLUMN_COUNT = 5
LIST_STATISTIC_COUNT = FIRST_CONTENT_COLUMN + 2 * CONTENT_COLUMN_COUNT
HISTORY_STATISTIC_COUNT = 4


def compute_history_statistics(list_counts: Array, item_counts: Array) -> Array:
    """Returns z: a constant, the log number of lists, whether it is 0, and the log number of items."""
    xp = arrays.get_namespace(list_counts)
    columns = [
        xp.ones_like(list_counts),
        xp.log1p(list_counts) - 1.5,
        list_counts == 0,
        xp.log1p(item_counts) / 2 - 1,
    ]
    return xp.stack(columns, axis=-1).astype(xp.float32)


def to_cold_statistics(statistics: Array) -> Array:
    """Returns the statistics s that the same lists would have without followers."""
    xp = arrays.get_namespace(statistics)
    ones = statistics[..., CONSTANT_COLUMN, None]
    content = statistics[..., FIRST_CONTENT_COLUMN : FIRST_CONTENT_COLUMN + CONTENT_COLUMN_COUNT]
    return xp.concatenate([ones, ones, xp.zeros_like(ones), content, content], axis=-1)


def embed_lists(params: LirePlusParams, content: Array, embeddings: Array) -> Array:
    """Returns c P + e. It is linear, so pooled `content` and `embeddings` give the pooled result."""
    return multiply_matrices(content, params.content_projection) + embeddings


def embed_cold_lists(params: LirePlusParams, content: Array) -> Array:
    """Returns c P′."""
    return multiply_matrices(content, params.cold_content_projection)


def compute_list_vectors(params: LirePlusParams, embedded_lists: Array, statistics: Array) -> Array:
    """Returns [v_l, B s_l], given v_l as `embedded_lists`."""
    # A softmax is invariant to the constant column, so Adam would update its weight by rounding noise.
    columns = slice(CONSTANT_COLUMN + 1, None)
    priors = multiply_matrices(statistics[..., columns], params.prior_weights[:, columns].T)
    return arrays.get_namespace(priors).concatenate([embedded_lists, priors], axis=-1)


def compute_queries(
    params: LirePlusParams,
    pooled_vectors: Array,
    item_content: Array,
    history_statistics: Array,
    dropout_scale: Array | float = 1.0,
) -> Array:
    """Returns [w_u, z_u], given Σ v_m / √n + y_u A as `pooled_vectors` and c_u as `item_content`."""
    user_vectors = (
        pooled_vectors
        + multiply_matrices(item_content, params.item_projection)
        + multiply_matrices(history_statistics, params.history_projection)
    )
    xp = arrays.get_namespace(user_vectors)
    return xp.concatenate([user_vectors * dropout_scale, history_statistics], axis=-1)


def make_gates(params: LirePlusParams, signal_count: int) -> GatedSignals:
    """A stored run can have more rows of weights than it has signals."""
    return GatedSignals(params.user_gate_weights[:signal_count], params.list_gate_weights[:signal_count])


class ListTables(NamedTuple):
    """All that ranking needs about the lists."""

    pooling_vectors: Array  # [lists, dim], c P + e: what a followed list adds to w_u, even if it is cold
    vectors: Array  # [lists, dim + history statistics]
    gates: Array  # [signals, lists]
    popularity_vectors: Array  # [lists, history statistics], whose product with z_u is the popularity term

    def replace_lists(self, lists: np.ndarray, rows: "ListTables") -> "ListTables":
        """Returns these host tables with `rows` for `lists`."""

        def replace_rows(table: Array, new_rows: Array) -> np.ndarray:
            return arrays.replace_rows(np.asarray(table), lists, new_rows)

        return ListTables(
            replace_rows(self.pooling_vectors, rows.pooling_vectors),
            replace_rows(self.vectors, rows.vectors),
            np.ascontiguousarray(replace_rows(self.gates.T, rows.gates.T).T),
            replace_rows(self.popularity_vectors, rows.popularity_vectors),
        )


def compute_list_tables(params: LirePlusParams, gates: GatedSignals, lists: ListInputs) -> ListTables:
    """Returns the tables of all `lists`."""
    is_cold = lists.is_cold[:, None]
    pooling_vectors = embed_lists(params, lists.content, params.list_embeddings)
    embedded_lists = np.where(is_cold, embed_cold_lists(params, lists.content), pooling_vectors)
    statistics = np.where(is_cold, to_cold_statistics(lists.statistics), lists.statistics)
    vectors = compute_list_vectors(params, embedded_lists, statistics)

    is_constant = np.arange(vectors.shape[1]) == pooling_vectors.shape[1] + CONSTANT_COLUMN
    vectors = vectors + lists.offsets[:, None] * is_constant

    # Popularity is all that does not depend on which items and lists a user has: z B s, the offset and z U·v.
    history_terms = multiply_matrices(embedded_lists, params.history_projection.T)
    popularity_vectors = vectors[:, -HISTORY_STATISTIC_COUNT:] + history_terms
    return ListTables(pooling_vectors, vectors, gates.compute_list_gates(statistics), popularity_vectors)
