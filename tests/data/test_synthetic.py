import numpy as np
import pytest
import support

import listrec_jax as listrec


def test_data_is_seeded_and_heavy_tailed():
    first, repeated, other = (listrec.generate(**support.SMALL, seed=seed).dataset() for seed in (0, 0, 1))
    assert first.fingerprint == repeated.fingerprint != other.fingerprint
    assert first.is_synthetic
    lengths = np.diff(first.item_positions.indptr)
    assert lengths.max() > 5 * np.median(lengths)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"users": 10**9}, "32-bit"),
        ({"lists": 0}, "`lists`.*got 0"),
        ({"list_length": np.nan}, "`list_length`"),
    ],
)
def test_invalid_size_is_an_error(arguments, message):
    with pytest.raises(listrec.ListrecError, match=message):
        listrec.generate(**arguments)


def test_model_that_exceeds_memory_is_an_error(tmp_path):
    with pytest.raises(listrec.ListrecError, match=r"GiB|model\.dim"):
        support.train_run("bpr", support.make_small_dataset(), tmp_path, model__dim=10**9)
