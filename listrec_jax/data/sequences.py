"""Histories in order.

An *ordered* matrix is a CSR array whose rows have their entries oldest first, not by column. Its values are
times in seconds, or NaN. SciPy's arithmetic would sort the entries, so none may be done on it.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax._internal.arrays import get_namespace
from listrec_jax.errors import ListrecError, UnsupportedError
from listrec_jax.types import Array

PADDING_POSITION = -1


class Sequences(NamedTuple):
    """Rows of list or item indices, oldest first, and padded at the end. Every field is [rows, length]."""

    indices: Array  # int32; 0 in the padding
    positions: Array  # int32, from 0 within the history; −1 in the padding
    times: Array  # Seconds, or NaN if unknown. They are float64 on the host; JAX rounds them to two minutes.
    gaps: Array  # float32 seconds since the previous entry, or 0 if that is unknown

    @classmethod
    def from_ordered(cls, ordered: csr_array, max_length: int) -> Self:
        """Returns the last `max_length` entries of each row of the ordered matrix."""
        if max_length < 1:
            raise ListrecError(f"`max_length` must be at least 1, got {max_length}")
        lengths = np.minimum(csr.count_per_row(ordered), max_length)
        positions = np.arange(max_length, dtype=np.int32)
        entries = (ordered.indptr[1:] - lengths)[:, None] + positions
        return cls.from_entries(
            ordered, entries, np.where(positions < lengths[:, None], positions, PADDING_POSITION)
        )

    @classmethod
    def from_entries(cls, ordered: csr_array, entries: np.ndarray, positions: np.ndarray) -> Self:
        """Returns the `entries` [rows, length] of the ordered matrix, except at padding `positions`."""
        is_entry = positions != PADDING_POSITION
        indices, times = np.zeros(entries.shape, np.int32), np.full(entries.shape, np.nan)
        indices[is_entry], times[is_entry] = (
            ordered.indices[entries[is_entry]],
            ordered.data[entries[is_entry]],
        )
        gaps = np.diff(times, axis=1, prepend=np.nan).astype(np.float32)
        return cls(
            indices, positions.astype(np.int32), times, np.where((positions > 0) & (gaps > 0), gaps, 0)
        )

    @property
    def mask(self) -> Array:
        """[rows, length] True except in the padding."""
        return self.positions != PADDING_POSITION

    @property
    def causal_mask(self) -> Array:
        """[rows, length, length] whether entry t may read entry s: itself, or an earlier one of its history.

        Training can pack several histories into a row. A padding entry reads itself.
        """
        xp = get_namespace(self.positions)
        columns = xp.arange(self.positions.shape[-1])
        distances = columns[:, None] - columns
        return (distances >= 0) & (distances <= xp.maximum(self.positions, 0)[..., None])


def order_entries(matrix: csr_array, keys: np.ndarray, times: np.ndarray | None = None) -> csr_array:
    """Returns `matrix` ordered by `keys`, and ties by column. `keys` and `times` have a value per entry."""
    order = np.lexsort((keys, csr.get_entry_rows(matrix)))
    values = np.full(matrix.nnz, np.nan) if times is None else np.where(np.isfinite(times), times, np.nan)
    return csr.build_csr(csr.count_per_row(matrix), matrix.indices[order], matrix.shape[1], values[order])


def apply_order(matrix: csr_array, order: csr_array | None) -> csr_array:
    """Returns the entries of `matrix` as an ordered matrix.

    `order` is an ordered matrix with the same rows, which may lack entries, have others, or repeat one.
    An entry takes its last position there. Those that it lacks come first.
    """
    if order is None or not (order.nnz and matrix.nnz):
        return csr.with_values(matrix, np.full(matrix.nnz, np.nan))
    matrix = matrix.sorted_indices()
    cells, ordered_cells = (
        csr.get_entry_rows(operand).astype(np.int64) << 32 | operand.indices for operand in (matrix, order)
    )
    entries = np.searchsorted(cells, ordered_cells).clip(max=matrix.nnz - 1)
    is_shared = cells[entries] == ordered_cells
    ranks = np.full(matrix.nnz, -1)
    np.maximum.at(ranks, entries[is_shared], np.flatnonzero(is_shared))
    return order_entries(matrix, ranks, np.where(ranks >= 0, order.data[ranks], np.nan))


def check_order(order: csr_array | None, model_name: str) -> None:
    if order is None:
        raise UnsupportedError(
            f"{model_name} needs histories with positions or timestamps, which this data lacks"
        )


def take_order_rows(order: csr_array | None, rows: np.ndarray) -> csr_array | None:
    return None if order is None else csr.take_rows(order, rows)


def continue_order(order: csr_array | None, later: csr_array | None) -> csr_array | None:
    """Returns each row of `order` followed by that of `later`."""
    if order is None or later is None:
        return later if order is None else order
    return csr.concatenate_rows(
        csr.resize_csr(order, *later.shape) if order.shape != later.shape else order, later
    )
