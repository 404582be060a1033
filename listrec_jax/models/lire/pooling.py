"""The pooled item embedding Σ_i a_i h_{t_i} / Σ_i a_i of every list at every depth (equations 2.4 to 2.6)."""

from typing import Self

import flax.struct
import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax._internal.arrays import compute_segment_prefix_sums, gather_rows
from listrec_jax._internal.device_csr import DeviceCsr
from listrec_jax.losses import compute_lire_list_vector
from listrec_jax.types import Array


def compute_depth_starts(list_lengths: np.ndarray, block_size: int) -> np.ndarray:
    """Returns `PoolingLayout.depth_starts`. An empty list has one row."""
    block_counts = np.maximum(-(-list_lengths // block_size), 1)
    return np.cumulative_sum(block_counts, dtype=np.int32, include_initial=True)


class PoolingLayout(flax.struct.PyTreeNode):
    """A table with one row for each list and depth η. That row pools the list's first η blocks of items."""

    depth_starts: Array  # [lists + 1] the first row of each list
    row_lists: Array  # [rows] the list of each row
    block_weights: csr_array | DeviceCsr  # [rows, items] the position weights a of each block's items
    total_weights: Array  # [rows, 1] Σ a over the row's block and the blocks before it

    @classmethod
    def from_positions(cls, item_positions: csr_array, position_weights: np.ndarray, block_size: int) -> Self:
        """Returns the layout for `item_positions` [lists, items], with one weight for each of its entries."""
        depth_starts = compute_depth_starts(csr.count_per_row(item_positions), block_size)
        block_counts = np.diff(depth_starts)
        rows = (
            csr.repeat_per_entry(item_positions, depth_starts[:-1]) + (item_positions.data - 1) // block_size
        )
        shape = depth_starts[-1], item_positions.shape[1]
        block_weights = csr_array((position_weights, (rows, item_positions.indices)), shape)
        total_weights = compute_segment_prefix_sums(block_weights.sum(axis=1)[:, None], depth_starts)
        row_lists = np.repeat(np.arange(len(block_counts), dtype=np.int32), block_counts)
        return cls(depth_starts, row_lists, block_weights, np.maximum(total_weights, 1))

    def to_device_layout(self) -> Self:
        """Returns the layout as a pytree of dense arrays, which a jitted function can take."""
        return self.replace(block_weights=DeviceCsr.from_csr(self.block_weights))

    def pool_items(self, item_embeddings: Array) -> Array:
        """Returns the pooled embeddings, [rows, dim]."""
        pooled = compute_segment_prefix_sums(self.block_weights @ item_embeddings, self.depth_starts)
        pooled /= self.total_weights
        return pooled

    def compute_list_vectors(self, list_embeddings: Array, pooled_embeddings: Array) -> Array:
        """Returns [rows, dim] vectors, whose dot product with a user's embedding is the score."""
        return compute_lire_list_vector(gather_rows(list_embeddings, self.row_lists), pooled_embeddings)
