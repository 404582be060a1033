"""Exact sums over the items of a user's lists, at a cost that does not grow with followers × list length."""

import numpy as np
from scipy.sparse import csr_array, issparse, vstack

from listrec_jax._internal import csr

MIN_SHARED_LENGTH = 512  # A list of this length is expanded once for all users with the same long lists.
BLOCK_ENTRY_COUNT = 2**22


def multiply_item_unions[Matrix: (np.ndarray, csr_array)](
    items: csr_array, lists: csr_array, list_items: csr_array, matrix: Matrix
) -> Matrix:
    """Returns `union @ matrix`, where a row of `union` marks its `items` and the items of its `lists`.

    Args:
        items: [n, items] ones.
        lists: [n, lists] ones.
        list_items: [lists, items] ones.
        matrix: [items, columns], dense or sparse.
    """
    if lists.shape[0] <= 1:
        return csr.to_binary(items + lists @ list_items) @ matrix
    list_lengths = csr.count_per_row(list_items)
    is_long = list_lengths[lists.indices] >= MIN_SHARED_LENGTH
    long_lists = csr.filter_entries(lists, is_long)
    short_lists = csr.filter_entries(lists, ~is_long)

    # Rows with the same long lists form a group. Sorting by group lets a block expand each group once.
    first_rows, groups = csr.group_equal_rows(long_lists)
    order = np.argsort(groups, kind="stable")
    costs = csr.count_per_row(items) + short_lists @ list_lengths
    costs[first_rows] += long_lists[first_rows] @ list_lengths

    def multiply_block(rows: np.ndarray) -> Matrix:
        block_groups, row_groups = np.unique(groups[rows], return_inverse=True)
        shared_items = csr.to_binary((long_lists[first_rows[block_groups]] @ list_items).sorted_indices())
        own_items = csr.to_binary(items[rows] + short_lists[rows] @ list_items)
        if own_items.nnz and shared_items.nnz:
            is_shared = shared_items[csr.repeat_per_entry(own_items, row_groups), own_items.indices] > 0
            own_items = csr.filter_entries(own_items, ~is_shared)
        return (shared_items @ matrix)[row_groups] + own_items @ matrix

    blocks = [multiply_block(order[block]) for block in csr.split_by_cost(costs[order], BLOCK_ENTRY_COUNT)]
    product = vstack(blocks, format="csr") if issparse(matrix) else np.concatenate(blocks)
    return product[np.argsort(order)]
