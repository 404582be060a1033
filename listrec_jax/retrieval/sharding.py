"""Runs kernels on blocks of rows that are divided among this host's devices."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec
from scipy.sparse import csr_array

from listrec_jax._internal import arrays, csr, parallel
from listrec_jax.types import Array, PyTree

ENTRIES_PER_ROW = 64  # The smallest capacity of padded entries. Nearly all blocks fit, so share one shape.
UPDATE_ROW_COUNT = 512  # Rows of a cached table that one dispatch replaces.
MIN_UPDATED_TABLE_SIZE = 8192  # A table with fewer rows is cheaper to gather again.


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


def _accept_host_arrays[T](jitted_function: Callable[..., T]) -> Callable[..., T]:
    """Lets `jitted_function` transfer its NumPy arguments, which is much faster than `jax.device_put`."""

    def call_function(*arguments: PyTree) -> T:
        with jax.transfer_guard_host_to_device("allow"):
            return jitted_function(*arguments)

    return call_function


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
    return _accept_host_arrays(jax.jit(mapped_kernel))


_gather_rows = _accept_host_arrays(jax.jit(arrays.gather_rows))
_set_rows = _accept_host_arrays(jax.jit(arrays.set_at, donate_argnums=0))


def gather_table_rows(table: Array, rows: np.ndarray) -> Array:
    """Returns `table[rows]`: a NumPy array if `table` is one, and otherwise on every device of this host."""
    if isinstance(table, np.ndarray):
        return table.take(rows, axis=0)
    return _gather_rows(parallel.replicate_tree(table, local=True), rows)


class TableCache(threading.local):
    """Holds, for each thread, `source[get_rows(group)]` on the devices for the latest group.

    Consecutive groups have most of their rows in common, so the table is updated in place.
    """

    def __init__(self, source: Array, get_rows: Callable[[int], np.ndarray]) -> None:
        self._source = source
        self._get_rows = get_rows
        self._group: int | None = None

    def get_table(self, group: int) -> Array:
        """Returns the table of `group`. The result is valid until this thread asks for another group."""
        if group == self._group:
            return self._table
        rows = self._get_rows(group)
        if self._group is None or len(rows) < MIN_UPDATED_TABLE_SIZE:
            self._table: Array = parallel.replicate_tree(gather_table_rows(self._source, rows), local=True)
        else:
            changed = np.flatnonzero(rows != self._rows)
            for start in range(0, len(changed), UPDATE_ROW_COUNT):
                indices = changed.take(np.arange(start, start + UPDATE_ROW_COUNT), mode="clip")
                self._table = _set_rows(self._table, indices, gather_table_rows(self._source, rows[indices]))
        self._group = group
        self._rows: np.ndarray = rows
        return self._table
