"""Finds the lists with nearly the same items: by MinHash, and then by their exact Jaccard similarity."""

import dataclasses
from typing import Self

import numpy as np
from scipy.sparse import csr_array, eye_array

from listrec_jax._internal import csr

MIN_JACCARD = 0.8
BAND_COUNT, BAND_SIZE = 16, 4  # A pair at `MIN_JACCARD` is missed with the probability (1 − 0.8⁴)¹⁶ = 0.0002.
MAX_BUCKET_PARTNERS = 100  # A set is compared with the most followed ones of a bucket, and not with all.
_BLOCK_ENTRY_COUNT = 2**21


def compute_signatures(list_items: csr_array) -> np.ndarray:
    """Returns [1 + BAND_COUNT, lists]: a hash of each list's set of items, and the key of each band."""
    rng, lists = np.random.default_rng(0), np.flatnonzero(csr.count_per_row(list_items))
    signatures = np.zeros((1 + BAND_COUNT, list_items.shape[0]), np.uint64)
    starts = list_items.indptr[lists]
    items = list_items.indices.astype(np.uint64) + np.uint64(1)
    for shift in (30, 27):  # The linear hashes below need items that look random.
        items *= np.uint64(0xBF58476D1CE4E5B9)
        items ^= items >> np.uint64(shift)
    signatures[0, lists] = np.add.reduceat(items, starts)
    short_items = items.astype(np.uint32)
    for band, multipliers in enumerate(
        rng.integers(2**32, size=(BAND_COUNT, BAND_SIZE), dtype=np.uint32) | 1
    ):
        minima = [np.minimum.reduceat(short_items * multiplier, starts) for multiplier in multipliers]
        signatures[1 + band, lists] = rng.integers(2**64, size=BAND_SIZE, dtype=np.uint64) @ np.array(
            minima, np.uint64
        )
    return signatures


@dataclasses.dataclass(frozen=True, eq=False)
class DuplicateIndex:
    """The n lists that have a near-duplicate, in groups with identical items."""

    lists: np.ndarray  # [n] by group
    ranks: np.ndarray  # [n] the position in the order of preference
    group_starts: np.ndarray  # [groups + 1] positions in `lists`
    neighbors: csr_array  # [groups, groups] the similar groups, each itself included
    list_groups: np.ndarray  # [all lists] −1 for a list without a near-duplicate

    @classmethod
    def from_signatures(cls, list_items: csr_array, signatures: np.ndarray, order: np.ndarray) -> Self:
        """`order` has all lists, the preferred ones first."""
        order = order[csr.count_per_row(list_items)[order] > 0]
        _, first_ranks, set_indices = np.unique(signatures[0, order], return_index=True, return_inverse=True)
        sets = np.argsort(np.argsort(first_ranks))[set_indices]  # Numbered in the order of preference.
        first_lists = order[np.sort(first_ranks)]
        pairs = _find_bucket_pairs(signatures[1:, first_lists])
        pairs = pairs[:, _are_similar(list_items, *first_lists[pairs])]
        is_duplicate = np.bincount(sets) > 1
        is_duplicate[pairs] = True
        group_count, groups = int(is_duplicate.sum()), np.cumsum(is_duplicate) - 1
        ranks = np.flatnonzero(is_duplicate[sets])
        ranks = ranks[np.argsort(sets[ranks], kind="stable")]
        list_groups = np.full(list_items.shape[0], -1, np.int32)
        list_groups[order[ranks]] = groups[sets[ranks]]
        edges = csr.from_pairs(groups[pairs[0]], groups[pairs[1]], (group_count, group_count))
        return cls(
            order[ranks],
            ranks.astype(np.int32),
            np.searchsorted(groups[sets[ranks]], np.arange(group_count + 1)),
            (edges + edges.T + eye_array(group_count, dtype=np.float32)).tocsr(),
            list_groups,
        )

    def find_duplicates(self, lists: csr_array) -> csr_array:
        """Returns [rows, all lists] the near-duplicates of each row's `lists`. It may include those."""
        groups = self.list_groups[lists.indices] if len(self.lists) else np.zeros(0, int)
        if not (groups >= 0).any():
            return csr.build_csr(np.zeros(lists.shape[0], int), [], lists.shape[1])
        selected = csr.filter_entries(lists, groups >= 0)
        selected = csr.build_csr(csr.count_per_row(selected), groups[groups >= 0], self.neighbors.shape[0])
        members = csr.build_csr(np.diff(self.group_starts), self.lists, lists.shape[1])
        duplicates = csr.expand_product_terms(csr.expand_product_terms(selected, self.neighbors), members)
        return csr.from_pairs(csr.get_entry_rows(duplicates), duplicates.indices, lists.shape)

    def find_outranked(self, is_eligible: np.ndarray) -> np.ndarray:
        """Returns [rows, n] whether each eligible one of `lists` has a preferred, eligible near-duplicate."""
        ranks = np.where(is_eligible, self.ranks, np.iinfo(np.int32).max)
        best_ranks = np.minimum.reduceat(ranks, self.group_starts[:-1], axis=1)
        best_ranks = np.minimum.reduceat(
            best_ranks[:, self.neighbors.indices], self.neighbors.indptr[:-1], axis=1
        )
        return is_eligible & (ranks > best_ranks[:, self.list_groups[self.lists]])


_EMPTY = np.zeros(0, int)
NO_DUPLICATES = DuplicateIndex(_EMPTY, _EMPTY, _EMPTY, csr.make_empty(0, 0), _EMPTY)


def _find_bucket_pairs(band_keys: np.ndarray) -> np.ndarray:
    """Returns [2, pairs] the distinct pairs of columns that have the same key in some band."""
    all_cells, positions = [], np.arange(band_keys.shape[1])
    index_mask = 2 ** len(positions).bit_length() - 1
    for keys in band_keys:
        # The low bits of a key give way to its column, since sorting values is far faster than an argsort.
        packed = np.sort(keys.astype(np.int64) & ~index_mask | positions)
        order, buckets = packed & index_mask, packed & ~index_mask
        starts = np.maximum.accumulate(positions * (np.diff(buckets, prepend=buckets[:1]) != 0))
        counts = np.minimum(positions - starts, MAX_BUCKET_PARTNERS)
        partners = np.arange(counts.sum()) + (starts - (np.cumsum(counts) - counts)).repeat(counts)
        all_cells.append(order.repeat(counts) << 32 | order[partners])
    return np.array(np.divmod(np.unique(np.concatenate(all_cells)), 2**32))


def _are_similar(list_items: csr_array, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    lengths = csr.count_per_row(list_items)[[first, second]]
    candidates = np.flatnonzero(lengths.min(axis=0) >= MIN_JACCARD * lengths.max(axis=0) - 1e-9)
    total_lengths, is_similar = lengths.sum(axis=0), np.zeros(len(first), bool)
    for block in csr.split_by_cost(total_lengths[candidates], _BLOCK_ENTRY_COUNT):
        pairs = candidates[block]
        shared_counts = csr.count_per_row(list_items[first[pairs]].multiply(list_items[second[pairs]]))
        is_similar[pairs] = shared_counts >= MIN_JACCARD * (total_lengths[pairs] - shared_counts) - 1e-9
    return is_similar
