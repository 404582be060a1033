"""A sparse matrix that multiplies dense arrays inside `jit`."""

from typing import Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax._internal.arrays import gather_rows
from listrec_jax.types import Array

MIN_BLOCK_SIZE = 2**11
MAX_BLOCK_COUNT = 64


class DeviceCsr(flax.struct.PyTreeNode):
    """The entries of a CSR array in equal blocks, which bound a product's memory. Padding is 0.

    A segment is a few entries of one row. They are summed before the scatter, which is the slowest step.
    """

    rows: Array  # [blocks, segments]
    columns: Array  # [blocks, segment size, segments]
    values: Array  # [blocks, segment size, segments]
    row_count: int = flax.struct.field(pytree_node=False)

    @classmethod
    def from_csr(cls, matrix: csr_array, segment_size: int = 1) -> Self:
        rows, is_entry = csr.split_into_segments(matrix, segment_size)
        block_size = max(MIN_BLOCK_SIZE, -(-len(rows) // MAX_BLOCK_COUNT))
        block_count = -(-len(rows) // block_size)

        def split_blocks(entries: np.ndarray, dtype: type[np.generic]) -> np.ndarray:
            padded = np.zeros((block_count * block_size, segment_size), dtype)
            padded[: len(rows)][is_entry] = entries
            return padded.reshape(block_count, block_size, segment_size).swapaxes(1, 2)

        return cls(
            rows=np.pad(rows, (0, -len(rows) % block_size)).reshape(block_count, block_size),
            columns=split_blocks(matrix.indices, np.int32),
            values=split_blocks(matrix.data, np.float32),
            row_count=matrix.shape[0],
        )

    def __matmul__(self, dense: Array) -> jax.Array:
        """Returns the [rows, width] product with a [columns, width] array."""

        def add_block(product: jax.Array, block: tuple[Array, ...]) -> tuple[jax.Array, None]:
            rows, columns, values = block
            terms = sum(
                gather_rows(jnp.asarray(dense), indices) * weights[:, None]
                for indices, weights in zip(columns, values, strict=True)
            )
            return product.at[rows].add(terms, mode="promise_in_bounds", wrap_negative_indices=False), None

        zeros = jnp.zeros((self.row_count, dense.shape[1]), dense.dtype)
        return lax.scan(add_block, zeros, (self.rows, self.columns, self.values))[0]
