"""Operations on SciPy CSR arrays that SciPy lacks, or performs with too much overhead for one request.

A result may share arrays with its argument, so neither may be modified in place.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csc_array, csr_array, csr_matrix, vstack
from sparse_dot_topn import sp_matmul_topn

from listrec_jax._internal.parallel import map_in_threads, map_row_blocks
from listrec_jax._internal.resources import MAX_INDEX, check_index_range

MIN_NORM = 1e-12  # Replaces a norm of 0 as a divisor.


def make_empty(height: int, width: int) -> csr_array:
    """Returns a float32 matrix with no entries."""
    return csr_array((height, width), dtype=np.float32)


get_shared_empty = functools.lru_cache(maxsize=16)(make_empty)


def _build_unchecked(
    values: np.ndarray, columns: np.ndarray, row_starts: np.ndarray, width: int
) -> csr_array:
    """Returns a matrix of consistent arrays. SciPy's validation would take a third of a request's time."""
    matrix, template = csr_array.__new__(csr_array), get_shared_empty(len(row_starts) - 1, width)
    vars(matrix).update(vars(template), data=values, indices=columns, indptr=row_starts)
    return matrix


def build_csr(
    counts: ArrayLike, columns: ArrayLike, width: int, values: ArrayLike | None = None
) -> csr_array:
    """Returns rows of `counts` entries each, taken in order from `columns` and `values` (ones by default).

    >>> build_csr([2, 1], [0, 2, 1], 3).toarray().tolist()
    [[1.0, 0.0, 1.0], [0.0, 1.0, 0.0]]
    """
    columns = np.asarray(columns, np.int32)
    check_index_range(len(columns), "matrix entries")
    row_starts = np.cumulative_sum(np.asarray(counts), dtype=np.int32, include_initial=True)
    values = np.ones(len(columns), np.float32) if values is None else np.asarray(values)
    return _build_unchecked(values, columns, row_starts, width)


def from_pairs(rows: ArrayLike, columns: ArrayLike, shape: tuple[int, int]) -> csr_array:
    """Returns ones at the given pairs. A repeated pair counts once.

    >>> from_pairs([0, 1, 1], [1, 0, 0], (2, 2)).toarray().tolist()
    [[0.0, 1.0], [1.0, 0.0]]
    """
    rows, columns = np.asarray(rows, np.int32), np.asarray(columns, np.int32)
    return to_binary(csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape=shape))


def from_rows(rows: Sequence[Sequence[int]], width: int) -> csr_array:
    """Returns ones at the columns listed for each row. A repeated column counts once."""
    sorted_rows = [sorted(set(row)) for row in rows]
    columns = [column for row in sorted_rows for column in row]
    return build_csr([len(row) for row in sorted_rows], columns, width)


def with_values(matrix: csr_array, values: np.ndarray) -> csr_array:
    """Returns a matrix with the entries of `matrix` and one of `values` at each."""
    return _build_unchecked(values, matrix.indices, matrix.indptr, matrix.shape[1])


def to_binary(matrix: csr_array) -> csr_array:
    """Returns ones at the stored entries of `matrix`."""
    return with_values(matrix, np.ones(matrix.nnz, np.float32))


def filter_entries(matrix: csr_array, where: np.ndarray) -> csr_array:
    """Returns the entries for which `where`, with one element per entry, is true."""
    kept_entries = np.flatnonzero(where)
    row_starts = np.searchsorted(kept_entries, matrix.indptr).astype(matrix.indptr.dtype)
    values, columns = matrix.data[kept_entries], matrix.indices[kept_entries]
    return _build_unchecked(values, columns, row_starts, matrix.shape[1])


def remove_entries(matrix: csr_array, other: csr_array) -> csr_array:
    """Returns the entries of `matrix` at the positions where `other` has none.

    >>> remove_entries(from_rows([[0, 1]], 2), from_rows([[1]], 2)).toarray().tolist()
    [[1.0, 0.0]]
    """
    return matrix - matrix.multiply(other.astype(bool)) if other.nnz else matrix


def count_per_row(matrix: csr_array) -> np.ndarray:
    """Returns the number of stored entries in each row."""
    return matrix.indptr[1:] - matrix.indptr[:-1]


def count_per_column(matrix: csr_array) -> np.ndarray:
    """Returns the number of stored entries in each column."""
    return np.bincount(matrix.indices, minlength=matrix.shape[1])


def repeat_per_entry(matrix: csr_array, per_row: np.ndarray) -> np.ndarray:
    """Returns each row's element of `per_row`, once for each entry of that row."""
    return per_row.repeat(count_per_row(matrix), axis=0)


def get_entry_rows(matrix: csr_array) -> np.ndarray:
    """Returns the row index of each entry."""
    return repeat_per_entry(matrix, np.arange(matrix.shape[0], dtype=np.int32))


def get_entry_offsets(matrix: csr_array) -> np.ndarray:
    """Returns the position of each entry within its row, from 0."""
    return np.arange(matrix.nnz, dtype=np.int32) - repeat_per_entry(matrix, matrix.indptr[:-1])


def get_row(matrix: csr_array, index: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the columns and values of one row, without constructing a matrix."""
    entries = slice(matrix.indptr[index], matrix.indptr[index + 1])
    return matrix.indices[entries], matrix.data[entries]


def take_rows(matrix: csr_array, rows: np.ndarray) -> csr_array:
    """Returns `matrix[rows]`, where row −1 is empty. One row takes a fifth of SciPy's time."""
    if len(rows) == 1:
        columns, values = get_row(matrix, rows[0]) if rows[0] >= 0 else (matrix.indices[:0], matrix.data[:0])
        row_starts = np.array([0, len(columns)], columns.dtype)
        return _build_unchecked(values, columns, row_starts, matrix.shape[1])
    selected = matrix[rows]
    if (rows >= 0).all():
        return selected
    return filter_entries(selected, repeat_per_entry(selected, rows >= 0))


def replace_rows(matrix: csr_array, indices: np.ndarray, rows: csr_array) -> csr_array:
    """Returns `matrix` with `rows` at `indices`. Indices that continue from its last row append rows."""
    order = np.argsort(indices)
    indices, rows = indices[order], rows[order]
    height = max(matrix.shape[0], indices.max(initial=-1) + 1)
    row_starts = np.pad(matrix.indptr, (0, height - matrix.shape[0]), mode="edge")
    counts = np.diff(row_starts)
    counts[indices] = count_per_row(rows)
    # The entries between two replaced rows are copied as one slice.
    kept_slices = list(map(slice, [0, *row_starts[indices + 1]], [*row_starts[indices], None]))
    new_slices = [*itertools.starmap(slice, itertools.pairwise(rows.indptr)), slice(0)]

    def splice_arrays(kept: np.ndarray, new: np.ndarray) -> np.ndarray:
        pairs = zip(kept_slices, new_slices, strict=True)
        return np.concatenate([part for first, second in pairs for part in (kept[first], new[second])])

    columns, values = splice_arrays(matrix.indices, rows.indices), splice_arrays(matrix.data, rows.data)
    return build_csr(counts, columns, matrix.shape[1], values)


def concatenate_rows(first: csr_array, second: csr_array) -> csr_array:
    """Returns each row of `first` followed by that of `second`: their sum, if they share no entry."""
    positions = repeat_per_entry(second, first.indptr[1:])
    columns, values = (
        np.insert(first.indices, positions, second.indices),
        np.insert(first.data, positions, second.data),
    )
    return _build_unchecked(values, columns, first.indptr + second.indptr, first.shape[1])


def group_equal_rows(matrix: csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first row of each group of rows with the same stored columns, and each row's group.

    >>> [indices.tolist() for indices in group_equal_rows(from_rows([[1], [0, 1], [1]], 2))]
    [[0, 1], [0, 1, 0]]
    """
    first_row_by_columns: dict[bytes, int] = {}
    first_rows = [
        first_row_by_columns.setdefault(matrix.indices[start:stop].tobytes(), row)
        for row, (start, stop) in enumerate(itertools.pairwise(matrix.indptr.tolist()))
    ]
    return np.unique(np.array(first_rows, np.intp), return_inverse=True)


def resize_csr(matrix: csr_array, height: int, width: int) -> csr_array:
    """Returns the same entries in a shape that is at least as large."""
    row_starts = np.pad(matrix.indptr, (0, height - matrix.shape[0]), mode="edge")
    return csr_array((matrix.data, matrix.indices, row_starts), shape=(height, width))


def to_padded(matrix: csr_array, values: np.ndarray, width: int, fill: float) -> np.ndarray:
    """Returns `values`, one per entry, as left-aligned rows of a [rows, width] array padded with `fill`."""
    padded = np.full((matrix.shape[0], width), fill, values.dtype)
    padded[get_entry_rows(matrix), get_entry_offsets(matrix)] = values
    return padded


def split_into_segments(matrix: csr_array, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Cuts each row into segments. Returns each one's row, and [segments, width] which slots hold an entry.

    >>> rows, is_entry = split_into_segments(from_rows([[0, 1, 2], [], [1]], 3), 2)
    >>> rows.tolist(), is_entry.astype(int).tolist()
    ([0, 0, 2], [[1, 1], [1, 0], [1, 0]])
    """
    entry_counts = count_per_row(matrix)
    segment_counts = -(-entry_counts // width)
    run_lengths = np.column_stack([entry_counts, segment_counts * width - entry_counts]).ravel()
    is_entry = np.tile([True, False], len(entry_counts)).repeat(run_lengths)
    return np.arange(len(entry_counts), dtype=np.int32).repeat(segment_counts), is_entry.reshape(-1, width)


def scale_entries(
    matrix: csr_array, *, rows: np.ndarray | None = None, columns: np.ndarray | None = None
) -> csr_array:
    """Returns diag(rows) · matrix · diag(columns) in float32."""
    values = matrix.data.astype(np.float32)
    if rows is not None:
        values *= repeat_per_entry(matrix, rows.astype(np.float32))
    if columns is not None:
        values *= columns.astype(np.float32)[matrix.indices]
    return with_values(matrix, values)


def compute_inverse_power(counts: np.ndarray, power: float = 1.0) -> np.ndarray:
    """Returns counts^−power in float32, with a count of 0 taken as 1."""
    return np.maximum(counts, 1).astype(np.float32) ** np.float32(-power)


def compute_idf(matrix: csr_array) -> np.ndarray:
    """Returns each column's inverse document frequency, ln(1 + rows / rows that have the column)."""
    return np.log1p(matrix.shape[0] * compute_inverse_power(count_per_column(matrix)))


def divide_by_row_count(matrix: csr_array) -> csr_array:
    """Divides each row by its number of entries. For a binary matrix, a product then averages rows."""
    return scale_entries(matrix, rows=compute_inverse_power(count_per_row(matrix)))


def normalize_rows(matrix: csr_array) -> csr_array:
    """Returns `matrix` with each nonzero row scaled to unit Euclidean length."""
    norms = np.sqrt(with_values(matrix, matrix.data**2).sum(axis=1))
    return scale_entries(matrix, rows=1 / np.maximum(norms, MIN_NORM))


def select_top_per_row(matrix: csr_array, n: int) -> csr_array:
    """Returns the `n` largest entries of each row, largest first. Ties go to the lower column.

    The values must be positive float32 or int32. Positive floats order as their bit patterns do, so one
    int64 sort key holds the row, the complement of the value and the column.
    """
    height, width = matrix.shape
    column_bit_count = int(width).bit_length()
    rows_per_sort = 2 ** (32 - column_bit_count)  # As many rows as the remaining bits can number.
    row_keys = (np.arange(height) % rows_per_sort) << 31 | MAX_INDEX
    keys = repeat_per_entry(matrix, row_keys)
    keys -= matrix.data.view(np.int32)
    keys <<= column_bit_count
    keys |= matrix.indices
    for segment in np.split(keys, matrix.indptr[rows_per_sort:-1:rows_per_sort]):
        segment.sort()

    counts = np.minimum(count_per_row(matrix), n)
    output_starts = np.cumsum(counts) - counts
    top_keys = keys[np.arange(counts.sum()) + np.repeat(matrix.indptr[:-1] - output_starts, counts)]
    columns = top_keys & (2**column_bit_count - 1)
    value_bits = (~(top_keys >> column_bit_count) & MAX_INDEX).astype(np.int32)
    return build_csr(counts, columns, width, value_bits.view(matrix.dtype))


def split_by_cost(costs: np.ndarray, budget: float) -> Iterator[slice]:
    """Yields consecutive slices of `costs` that each sum to at most `budget`, or have one element.

    >>> [(block.start, block.stop) for block in split_by_cost(np.array([1, 2, 9, 1]), 3)]
    [(0, 2), (2, 3), (3, 4)]
    """
    cumulative_costs = np.cumsum(costs, dtype=np.float64)
    start = 0
    while start < len(costs):
        cost_limit = cumulative_costs[start] - costs[start] + budget
        stop = max(start + 1, int(np.searchsorted(cumulative_costs, cost_limit, "right")))
        yield slice(start, stop)
        start = stop


def build_in_blocks(
    build_rows: Callable[[slice], csr_array], costs: np.ndarray, budget: float = 2**22
) -> csr_array:
    """Stacks the results of `build_rows`, run in threads. `costs` counts each row's intermediate entries."""
    blocks = list(split_by_cost(costs, budget)) or [slice(0, 0)]
    return vstack(map_in_threads(build_rows, blocks), format="csr")


def expand_product_terms(left: csr_array, right: csr_array) -> csr_array:
    """Returns `left @ right` with a separate entry for each term of each sum.

    `toarray` adds up the repeated entries much faster than a sparse product does.
    """
    selects_rows_in_order = (
        left.nnz == right.shape[0] and (left.indices == np.arange(left.nnz)).all() and (left.data == 1).all()
    )
    terms = right if selects_rows_in_order else scale_entries(right[left.indices], rows=left.data)
    return _build_unchecked(terms.data, terms.indices, terms.indptr[left.indptr], right.shape[1])


def find_top_products(
    queries: csr_array, vectors: csr_array | csc_array, count: int, own_rows: np.ndarray | None = None
) -> csr_array:
    """Returns [queries, vectors] with the `count` largest dot products of each query.

    With `own_rows`, it searches for one more, and leaves out each query's own row of `vectors`.
    Those need no conversion if they are a `csc_array`.
    """
    if not (count and vectors.nnz and queries.nnz):
        return make_empty(queries.shape[0], vectors.shape[0])
    postings = csr_matrix(vectors.T)
    top_count = min(count + (own_rows is not None), vectors.shape[0])

    def search_block(block: slice) -> csr_array:
        return csr_array(sp_matmul_topn(csr_matrix(queries[block]), postings, top_n=top_count))

    products = vstack(map_row_blocks(search_block, queries.shape[0]), format="csr")
    if own_rows is None:
        return products
    return filter_entries(products, products.indices != repeat_per_entry(products, own_rows))
