"""Builds the rows of an epoch on the host: what the module reads, and the lists that it must predict."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.sequences import PADDING_POSITION, Sequences
from listrec_jax.types import Array

MAX_TARGET_COUNT = 8  # Of one history, for a module that returns one vector.
MEAN_TARGET_FRACTION = 0.3


class Batch(NamedTuple):
    """A row has one query or, for a causal module, one at each position."""

    lists: Sequences  # [rows, length]
    items: Sequences | None  # [rows, length], if the module reads them
    targets: Array  # [rows, queries, targets] list indices
    is_target: Array  # [rows, queries, targets], False in the padding


def generate_masked_batches(
    rng: np.random.Generator, lists: csr_array, items: csr_array | None, row_count: int, length: int
) -> Iterator[Batch]:
    """Yields an epoch, in which random lists of each history are the targets. Both matrices are ordered."""
    users = rng.permutation(lists.shape[0])
    for block in np.resize(users, (-(-len(users) // row_count), row_count)):
        rows = lists[block]
        lengths = csr.count_per_row(rows)
        fractions = rng.uniform(0, 2 * MEAN_TARGET_FRACTION, row_count)
        target_counts = (fractions * lengths).astype(int).clip(1, MAX_TARGET_COUNT)
        random_ranks = np.empty(rows.nnz, int)
        random_ranks[np.argsort(csr.get_entry_rows(rows) + rng.random(rows.nnz) / 2)] = csr.get_entry_offsets(
            rows
        )
        is_target = random_ranks < csr.repeat_per_entry(rows, target_counts)
        targets = Sequences.from_ordered(csr.filter_entries(rows, is_target), MAX_TARGET_COUNT)
        yield Batch(
            Sequences.from_ordered(csr.filter_entries(rows, ~is_target), length),
            None if items is None else Sequences.from_ordered(items[block], length),
            targets.indices[:, None],
            targets.mask[:, None],
        )


def generate_causal_batches(
    rng: np.random.Generator,
    lists: csr_array,
    items: csr_array | None,
    row_count: int,
    length: int,
    *,
    pack: bool,
) -> Iterator[Batch]:
    """Yields an epoch, in which every entry but a history's last predicts the next.

    The histories are laid end to end in random order, and cut into rows. Without `pack`, each starts a row.
    """
    users = rng.permutation(lists.shape[0])
    input_counts = csr.count_per_row(lists)[users] - 1
    slot_counts = input_counts if pack else input_counts + -input_counts % length
    padding = 0, -slot_counts.sum() % length
    slot_users = np.pad(users.repeat(slot_counts), padding).reshape(-1, length)
    offsets = np.arange(slot_counts.sum()) - (np.cumsum(slot_counts) - slot_counts).repeat(slot_counts)
    offsets = np.where(offsets < input_counts.repeat(slot_counts), offsets, PADDING_POSITION)
    offsets = np.pad(offsets, padding, constant_values=PADDING_POSITION).reshape(-1, length)

    all_rows = rng.permutation(len(offsets))
    for rows in np.resize(all_rows, (-(-len(all_rows) // row_count), row_count)):
        entries = lists.indptr[slot_users[rows]] + offsets[rows]
        history = Sequences.from_entries(lists, entries, np.minimum(offsets[rows], np.arange(length)))
        yield Batch(
            history,
            None if items is None else Sequences.from_ordered(items[slot_users[rows, 0]], length),
            lists.indices[entries + 1][..., None],
            history.mask[..., None],
        )
