import numpy as np
import pytest
from scipy.sparse import csr_array

from listrec_jax.data import derived_items


@pytest.mark.parametrize("min_shared_length", [1, 12, 100])
@pytest.mark.parametrize("to_matrix", [np.asarray, csr_array])
def test_products_equal_those_of_the_dense_union(monkeypatch, min_shared_length, to_matrix):
    monkeypatch.setattr(derived_items, "MIN_SHARED_LENGTH", min_shared_length)
    monkeypatch.setattr(derived_items, "BLOCK_ENTRY_COUNT", 200)
    rng = np.random.default_rng(0)
    items, lists, list_items = (
        np.float32(rng.random(shape) < 0.25) for shape in ((60, 40), (60, 8), (8, 40))
    )
    matrix = rng.integers(3, size=(40, 5)).astype(np.float32)
    product = derived_items.multiply_item_unions(
        *map(csr_array, (items, lists, list_items)), to_matrix(matrix)
    )
    np.testing.assert_array_equal(csr_array(product).toarray(), (items + lists @ list_items > 0) @ matrix)
