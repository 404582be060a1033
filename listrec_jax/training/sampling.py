"""Samples (user, positive, negative) triples on the device."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax._internal.arrays import gather_rows, round_up_to_bucket
from listrec_jax._internal.randomness import sample_random_bits
from listrec_jax._internal.resources import check_index_range
from listrec_jax.errors import ListrecError
from listrec_jax.types import Array, Key

MAX_PADDING = 2**21


class Triples(NamedTuple):
    """Groups of triples. Within a group, each positive forms a triple with each negative."""

    users: jax.Array  # [groups]
    positives: jax.Array  # [groups, positives per group]
    negatives: jax.Array  # [groups, negatives per group]


class TripleSampler(flax.struct.PyTreeNode):
    """A relation between users and targets (lists or items), laid out for `sample_triples`.

    Build it with `from_csr`. It is a pytree, so it can be an argument of a jitted function. Its arrays are
    padded to a few sizes, so that slightly different data reuses compiled code.
    """

    pair_count: Array  # [] the pairs from which a group can start
    pair_users: Array  # [pairs]
    pair_rows: Array | None  # [pairs] the row of the CSR arrays below; None if it is the user's index
    epoch_size: Array  # [] the triples in one epoch
    row_starts: Array  # [rows + 1] offsets into `positives`
    positives: Array
    candidates: Array  # [candidates] the targets that can be negatives, ascending
    excluded_starts: Array  # [rows + 1] offsets into `allowed_prefix_counts`
    allowed_prefix_counts: Array  # For each candidate excluded from a row, the allowed candidates before it.
    target_count: int = flax.struct.field(pytree_node=False)
    user_count: int = flax.struct.field(pytree_node=False)
    search_depth: int = flax.struct.field(pytree_node=False)  # Steps of a binary search within any row.

    @classmethod
    def from_csr(
        cls, positives: csr_array, candidates: np.ndarray | None = None, excluded: csr_array | None = None
    ) -> Self:
        """Returns the sampler of a sparse [users, targets] matrix.

        Args:
            positives: its stored entries are the positive pairs. Their values are ignored.
            candidates: the targets that can be negatives. By default, all.
            excluded: [users, targets], what is never a negative for each user. By default, their positives.
                A user with no possible negative gives no triple.
        """
        positives = csr_array(positives)
        target_count = positives.shape[1]
        check_index_range(positives.nnz, "positive pairs")
        candidates = np.arange(target_count) if candidates is None else np.unique(candidates)
        if not len(candidates) or candidates[0] < 0 or candidates[-1] >= target_count:
            raise ListrecError(f"`candidates` must have at least one index, all in 0 to {target_count - 1}")
        excluded = csr.to_binary(positives if excluded is None else csr_array(excluded))
        excluded = excluded.copy() if len(candidates) == target_count else excluded[:, candidates]
        excluded.sum_duplicates()  # Also sorts each row.
        excluded_counts = csr.count_per_row(excluded)
        users = csr.get_entry_rows(positives)
        users = users[(excluded_counts < len(candidates))[users]]
        search_depth = int(excluded_counts.max(initial=0)).bit_length()
        return cls(
            pair_count=np.array(len(users), np.int32),
            pair_users=_pad_to_bucket(users),
            pair_rows=None,
            epoch_size=np.array(len(users), np.int32),
            row_starts=positives.indptr.astype(np.int32),
            positives=_pad_to_bucket(positives.indices),
            candidates=candidates.astype(np.int32),
            excluded_starts=excluded.indptr.astype(np.int32),
            allowed_prefix_counts=_pad_to_bucket(excluded.indices - csr.get_entry_offsets(excluded)),
            target_count=target_count,
            user_count=positives.shape[0],
            search_depth=search_depth + -search_depth % 3,
        )

    @classmethod
    def from_followed_lists(cls, follows: csr_array, list_items: csr_array, *, items_per_follow: int) -> Self:
        """Returns a sampler of the items in the lists that users follow, without expanding those lists.

        A group starts from a uniform follow. Its positives are items of that list, and its negatives are
        items outside that list.

        Args:
            follows: [users, lists].
            list_items: [lists, items].
            items_per_follow: an epoch has at most this many triples per follow.
        """
        lengths = csr.count_per_row(list_items)
        gives_triples = (lengths > 0) & (lengths < list_items.shape[1])
        follows = csr.filter_entries(follows, gives_triples[follows.indices])
        epoch_size = int(np.minimum(lengths[follows.indices], items_per_follow).sum())
        check_index_range(epoch_size, "triples of an epoch")
        return cls.from_csr(list_items).replace(
            pair_count=np.array(follows.nnz, np.int32),
            pair_users=_pad_to_bucket(csr.get_entry_rows(follows)),
            pair_rows=_pad_to_bucket(follows.indices),
            user_count=follows.shape[0],
            epoch_size=np.array(epoch_size, np.int32),
        )

    def get_positive_window(self, rows: jax.Array, offsets: jax.Array) -> jax.Array:
        """Returns the positives at `offsets` [n, m] within `rows` [n]. Offsets wrap around the row."""
        starts, counts = _get_row_ranges(self.row_starts, rows)
        return gather_rows(self.positives, starts + reduce_to_range(offsets, counts))

    def count_positives(self, rows: jax.Array) -> jax.Array:
        """Returns the number of positives in each of `rows` [n]."""
        return _get_row_ranges(self.row_starts, rows)[1][:, 0]

    def sample_negatives(self, rows: jax.Array, bits: jax.Array) -> jax.Array:
        """Returns one uniform allowed candidate for each of the random `bits` [n, m], without rejection.

        The r-th allowed candidate is found by a binary search for the excluded ones before it.
        """
        _, excluded_counts = _get_row_ranges(self.excluded_starts, rows)
        ranks = reduce_to_range(bits, len(self.candidates) - excluded_counts)
        skipped = self._search_excluded(rows, ranks.shape, lambda allowed_count, _: allowed_count <= ranks)
        return gather_rows(self.candidates, jnp.minimum(ranks + skipped, len(self.candidates) - 1))

    def is_excluded(self, rows: jax.Array, candidate_indices: jax.Array) -> jax.Array:
        """Returns whether `candidates[candidate_indices]` [n, m] cannot be negatives for `rows` [n]."""

        def count_excluded_below(limits: jax.Array) -> jax.Array:
            return self._search_excluded(
                rows, limits.shape, lambda allowed, offset: allowed + offset < limits
            )

        return count_excluded_below(candidate_indices + 1) > count_excluded_below(candidate_indices)

    def _search_excluded(
        self, rows: jax.Array, shape: tuple[int, ...], predicate: Callable[[jax.Array, jax.Array], jax.Array]
    ) -> jax.Array:
        """Counts the leading excluded entries of each row that satisfy `predicate(prefix count, offset)`."""
        starts, counts = _get_row_ranges(self.excluded_starts, rows)

        def refine_count(level: jax.Array, count: jax.Array) -> jax.Array:
            trial = jnp.minimum(count + (1 << (self.search_depth - 1 - level)), counts)
            allowed_count = gather_rows(self.allowed_prefix_counts, jnp.maximum(starts + trial - 1, 0))
            return jnp.where(predicate(allowed_count, trial - 1), trial, count)

        return lax.fori_loop(0, self.search_depth, refine_count, jnp.zeros(shape, jnp.int32))


@functools.partial(jax.jit, static_argnames=("group_count", "positives_per_group", "negatives_per_group"))
def sample_triples(
    key: Key,
    sampler: TripleSampler,
    group_count: int,
    *,
    positives_per_group: int = 1,
    negatives_per_group: int = 1,
    stream: jax.Array | int = 0,
) -> Triples:
    """Samples independent groups of triples. With the default group sizes, a group is one triple.

    Every positive pair is equally likely in every column of `positives`. A negative is uniform over the
    candidates that the user does not have. The result is meaningless if `sampler.pair_count` is 0.

    Args:
        key: a random key.
        sampler: the relation to sample from.
        group_count: the number of groups.
        positives_per_group: a group's positives are consecutive in the user's row, and wrap around it.
        negatives_per_group: a group's negatives are independent.
        stream: selects one of the independent streams of `key`.

    Returns:
        `users` [group_count], `positives` [group_count, positives_per_group] and `negatives`
        [group_count, negatives_per_group], all int32.

    >>> sampler = TripleSampler.from_csr(csr_array([[0, 0], [1, 0]]))
    >>> [indices.tolist() for indices in sample_triples(jax.random.key(0), sampler, 2)]
    [[1, 1], [[0], [0]], [[1], [1]]]
    """
    bits = sample_random_bits(key, (group_count, 2 + negatives_per_group), stream)
    first_bits, second_bits = bits[:, 0], bits[:, 1] >> 1
    # One 32-bit value would favor some of many millions of pairs by a percent. The sum of two does not.
    pair_sums = reduce_to_range(first_bits, sampler.pair_count).astype(jnp.uint32) + second_bits
    pairs = reduce_to_range(pair_sums, sampler.pair_count)
    users = gather_rows(sampler.pair_users, pairs)
    rows = users if sampler.pair_rows is None else gather_rows(sampler.pair_rows, pairs)
    offsets = second_bits[:, None] + jnp.arange(positives_per_group, dtype=jnp.uint32)
    return Triples(
        users, sampler.get_positive_window(rows, offsets), sampler.sample_negatives(rows, bits[:, 2:])
    )


def reduce_to_range(bits: jax.Array, bounds: Array | int) -> jax.Array:
    """Returns non-negative `bits` modulo `bounds` as int32, and 0 where a bound is 0."""
    divisors = jnp.broadcast_to(jnp.maximum(bounds, 1), bits.shape).astype(bits.dtype)
    return lax.rem(bits, divisors).astype(jnp.int32)


def _get_row_ranges(row_starts: Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the first entry and the entry count of each CSR row, both [n, 1]."""
    starts = gather_rows(jnp.asarray(row_starts), rows)[:, None]
    return starts, gather_rows(jnp.asarray(row_starts), rows + 1)[:, None] - starts


def _pad_to_bucket(indices: np.ndarray) -> np.ndarray:
    """Returns `indices` as int32, with at least one zero appended, at one of few lengths."""
    step = min(round_up_to_bucket(len(indices) + 1, 1024), MAX_PADDING)
    padded_length = (len(indices) // step + 1) * step
    return np.pad(indices.astype(np.int32), (0, padded_length - len(indices)))
