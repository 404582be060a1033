import functools

import nights
import pytest
import support


@pytest.fixture(scope="session")
def get_old_workdir(tmp_path_factory):
    """A function that returns the directory of a config's run on the old data set, trained once."""

    @functools.cache
    def train_config(name):
        return support.train_run(name, nights.make_old_dataset(), tmp_path_factory.mktemp(name)).workdir

    return train_config
