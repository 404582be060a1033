import shutil

import pandas as pd
import pytest
import support

import listrec_jax as listrec

BOOKCLUB = support.CASES / "bookclub"


@pytest.fixture
def directory(tmp_path):
    """A writable copy of the bookclub case."""
    return shutil.copytree(BOOKCLUB, tmp_path / "club (copy) 书")


@pytest.fixture
def bookclub_frames():
    return {path.stem: pd.read_csv(path, dtype=str, keep_default_na=False) for path in BOOKCLUB.iterdir()}


@pytest.fixture(scope="session")
def bookclub_fingerprint():
    return listrec.read(BOOKCLUB).fingerprint


@pytest.fixture(scope="session")
def get_item_ids():
    """A function that returns the item ids of a list, in order."""

    def get_ids(dataset, list_id):
        indices = support.get_ordered_items(dataset, dataset.catalog.lists.index[list_id])
        return dataset.catalog.items.ids.take(indices).to_pylist()

    return get_ids
