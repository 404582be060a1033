"""Iterates over rows of any length inside `jit`, in chunks of a static size."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from listrec_jax._internal.arrays import gather_rows
from listrec_jax._internal.resources import MAX_INDEX
from listrec_jax.types import Array

SEARCH_BLOCK_SIZE = 32


class Entries(NamedTuple):
    """Consecutive entries of ragged rows. A padding entry has a valid row and an offset of 0."""

    rows: jax.Array
    offsets: jax.Array  # The position of each entry within its row.
    is_valid: jax.Array


def expand_ranges(counts: jax.Array, size: int) -> Entries:
    """Returns the first `size` entries of the concatenated rows, whose lengths are `counts`.

    >>> entries = expand_ranges(jnp.array([2, 0, 1]), 4)
    >>> entries.rows.tolist(), entries.offsets.tolist(), entries.is_valid.tolist()
    ([0, 0, 2, 2], [0, 1, 0, 0], [True, True, True, False])
    """
    return _locate_entries(counts, jnp.cumsum(counts), jnp.arange(size))


def _search_sorted(ends: jax.Array, positions: jax.Array) -> jax.Array:
    """Returns `searchsorted(ends, positions, side="right")` in two passes, without a loop."""
    blocks = jnp.pad(ends, (0, -len(ends) % SEARCH_BLOCK_SIZE), constant_values=MAX_INDEX).reshape(
        -1, SEARCH_BLOCK_SIZE
    )
    block_indices = (blocks[:-1, -1] <= positions[:, None]).sum(axis=1)
    return SEARCH_BLOCK_SIZE * block_indices + (gather_rows(blocks, block_indices) <= positions[:, None]).sum(
        axis=1
    )


def _locate_entries(counts: jax.Array, ends: jax.Array, positions: jax.Array) -> Entries:
    rows = jnp.minimum(_search_sorted(ends, positions), len(counts) - 1)
    is_valid = positions < ends[-1]
    offsets = positions - gather_rows(ends - counts, rows)
    return Entries(rows, jnp.where(is_valid, offsets, 0), is_valid)


def fold_entries[T](update: Callable[[T, Entries], T], initial: T, counts: jax.Array, chunk_size: int) -> T:
    """Applies `update` to all entries of rows with lengths `counts`, `chunk_size` entries at a time.

    The number of chunks is dynamic, so one long row loses no entries and slows only the call that has it.
    """
    ends = jnp.cumsum(counts)

    def update_chunk(chunk: jax.Array, carry: T) -> T:
        return update(carry, _locate_entries(counts, ends, chunk * chunk_size + jnp.arange(chunk_size)))

    return lax.fori_loop(0, (ends[-1] + chunk_size - 1) // chunk_size, update_chunk, initial)


def add_at(totals: Array, indices: Array, values: Array) -> jax.Array:
    """Returns `totals` with `values` added at `indices`, which must be in range."""
    return jnp.asarray(totals).at[indices].add(values, mode="promise_in_bounds", wrap_negative_indices=False)
