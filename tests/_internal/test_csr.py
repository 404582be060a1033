"""The CSR helpers against dense arrays."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from listrec_jax._internal import csr


def make_dense(shape=(9, 7), seed=0):
    """Returns small integers with many zeros and ties. The first and last rows are empty."""
    dense = np.random.default_rng(seed).integers(-2, 4, shape).clip(0).astype(np.float32)
    dense[[0, -1]] = 0
    return dense


DENSE = make_dense()
MATRIX = csr_array(DENSE)


def assert_matrix_equal(matrix, expected):
    matrix.copy().check_format(full_check=True)
    np.testing.assert_allclose(matrix.toarray(), expected, rtol=1e-6)


def test_constructors_count_a_repeated_pair_once():
    expected = [[0, 1, 1], [0, 0, 0], [1, 0, 0]]
    assert_matrix_equal(csr.from_rows([[2, 1, 2], [], [0]], 3), expected)
    assert_matrix_equal(csr.from_pairs([0, 2, 0, 0], [2, 0, 1, 2], (3, 3)), expected)
    assert_matrix_equal(csr.from_rows([], 3), np.zeros((0, 3)))


def test_matrices_of_equal_shape_share_no_state():
    first, second = csr.build_csr([2], [0, 1], 2), csr.build_csr([2], [1, 0], 2, [3.0, 4.0])
    assert first.has_sorted_indices and not second.has_sorted_indices
    assert_matrix_equal(first, [[1, 1]])
    assert_matrix_equal(second, [[4, 3]])


def test_entry_indices_and_counts():
    rows, columns = np.nonzero(DENSE)
    np.testing.assert_array_equal(csr.get_entry_rows(MATRIX), rows)
    np.testing.assert_array_equal(
        csr.get_entry_offsets(MATRIX), (DENSE > 0).cumsum(axis=1)[rows, columns] - 1
    )
    np.testing.assert_array_equal(csr.count_per_row(MATRIX), np.count_nonzero(DENSE, axis=1))
    np.testing.assert_array_equal(csr.count_per_column(MATRIX), np.count_nonzero(DENSE, axis=0))


def test_filter_entries():
    assert_matrix_equal(csr.filter_entries(MATRIX, MATRIX.data > 1), DENSE * (DENSE > 1))
    assert_matrix_equal(csr.filter_entries(MATRIX, MATRIX.data < 0), 0 * DENSE)


@pytest.mark.parametrize("rows", [[], [3], [-1], [4, 2, 2], [2, -1, 3]])
def test_take_rows_returns_an_empty_row_for_minus_one(rows):
    rows, dense = np.array(rows, int), DENSE[1:5].repeat(2, axis=0)
    assert_matrix_equal(csr.take_rows(csr_array(dense), rows), dense[rows] * (rows >= 0)[:, None])


def test_replace_rows_replaces_and_appends():
    new_rows = make_dense((4, 7), seed=1)[1:3]
    expected = np.vstack([DENSE, new_rows[0]])
    expected[2] = new_rows[1]
    assert_matrix_equal(csr.replace_rows(MATRIX, np.array([9, 2]), csr_array(new_rows)), expected)
    assert_matrix_equal(csr.resize_csr(MATRIX, 11, 8), np.pad(DENSE, ((0, 2), (0, 1))))


def test_group_equal_rows():
    dense = make_dense((50, 3)) > 0
    first_rows, groups = csr.group_equal_rows(csr_array(dense))
    np.testing.assert_array_equal(first_rows, np.sort(np.unique(dense, axis=0, return_index=True)[1]))
    np.testing.assert_array_equal(dense[first_rows[groups]], dense)


def test_scaling_keeps_empty_rows_finite():
    row_scales, column_scales = np.arange(9.0), np.arange(7.0) + 1
    scaled = csr.scale_entries(MATRIX, rows=row_scales, columns=column_scales)
    assert_matrix_equal(scaled, row_scales[:, None] * DENSE * column_scales)
    counts = np.count_nonzero(DENSE, axis=1, keepdims=True)
    assert_matrix_equal(csr.divide_by_row_count(MATRIX), DENSE / np.maximum(counts, 1))
    norms = np.linalg.norm(DENSE, axis=1, keepdims=True)
    assert_matrix_equal(csr.normalize_rows(MATRIX), DENSE / np.where(norms, norms, 1))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("width", [7, 2**29])  # The larger width leaves sort key bits for only 4 rows.
def test_select_top_per_row_breaks_ties_by_lower_column(width, dtype):
    top = csr.select_top_per_row(csr.resize_csr(MATRIX.astype(dtype), len(DENSE), width), 2)
    for index, row in enumerate(DENSE):
        expected_columns = [column for column in np.argsort(-row, kind="stable")[:2] if row[column]]
        columns, values = csr.get_row(top, index)
        assert columns.tolist() == expected_columns
        assert values.tolist() == row[expected_columns].tolist()


def test_split_by_cost_covers_all_elements_within_the_budget():
    costs = np.random.default_rng(0).integers(12, size=100)
    blocks = list(csr.split_by_cost(costs, 10))
    np.testing.assert_array_equal(np.concatenate([costs[block] for block in blocks]), costs)
    assert all(costs[block].sum() <= 10 or len(costs[block]) == 1 for block in blocks)


def test_expand_product_terms_sums_to_the_product():
    right = make_dense((7, 5), seed=1)
    assert_matrix_equal(csr.expand_product_terms(MATRIX, csr_array(right)), DENSE @ right)
    selector = csr.build_csr([3, 0, 4], np.arange(7), 7)
    assert_matrix_equal(csr.expand_product_terms(selector, csr_array(right)), selector @ right)
