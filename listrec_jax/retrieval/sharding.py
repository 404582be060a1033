"""Runs kernels on blocks of rows that are divided among this host's devices."""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec
from scipy.sparse import csr_array

from listrec_jax._internal import arrays, csr, parallel
from listrec_jax.types import Array, PyTree

ENTRIES_PER_ROW = 64  # The smallest capacity of padded entries. Nearly all blocks fit, so share one shape.


class Entries(NamedTuple):
    """The coordinates of a sparse matrix's entries, grouped into tiles of consecutive rows."""

    rows: Array  # [tiles, capacity] row within the tile
    columns: Array  # [tiles, capacity]

    @classmethod
    def from_csr(cls, matrix: csr_array) -> "Entries":
        """Returns the entries as one tile without padding."""
        return cls(csr.get_entry_rows(matrix)[None], matrix.indices[None])

    @classmethod
    def from_csr_padded(cls, matrix: csr_array, tile_count: int, tile_size: int) -> "Entries":
        """Returns the entries of each `tile_size` rows. Padding is out of range, so a scatter drops it."""
        tile_starts = np.minimum(np.arange(tile_count + 1) * tile_size, matrix.shape[0])
        entry_counts = np.diff(matrix.indptr[tile_starts])
        capacity = arrays.round_up_to_bucket(entry_counts.max(), ENTRIES_PER_ROW * tile_size, growth=8)
        is_entry = np.arange(capacity) < entry_counts[:, None]
        rows = np.full(is_entry.shape, tile_size, np.int32)
        rows[is_entry] = csr.get_entry_rows(matrix) % tile_size
        columns = np.zeros(is_entry.shape, np.int32)
        columns[is_entry] = matrix.indices
        return cls(rows, columns)


@functools.cache
def make_sharded_kernel[T](kernel: Callable[..., T], **options: Hashable) -> Callable[..., T]:
    """Returns a jitted `kernel(replicated, sharded, **options)`. Each device gets its rows of `sharded`."""
    sharding = parallel.get_row_sharding()
    mapped_kernel = jax.shard_map(
        functools.partial(kernel, **options),
        mesh=sharding.mesh,
        in_specs=(PartitionSpec(), sharding.spec),
        out_specs=sharding.spec,
        check_vma=False,
    )
    jitted_kernel = jax.jit(mapped_kernel)

    def call_kernel(*arguments: PyTree) -> T:
        with jax.transfer_guard_host_to_device("allow"):  # Much faster than `jax.device_put`.
            return jitted_kernel(*arguments)

    return call_kernel
