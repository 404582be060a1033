"""The thesis's figures 2.1 and 2.2: the size distributions, which every report plots.

python launch.py --config=configs/thesis_sizes.py --config.data.path=DIR
"""

from ml_collections import ConfigDict

from listrec_jax import load_config


def get_config() -> ConfigDict:
    note = (
        "The Goodreads data of Liu (2016) has 3,425 users, 1,998 lists and 105,030 items; 109 items per list."
    )
    return load_config("glb", {"report.note": note})
