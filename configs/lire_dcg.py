"""Lire with items weighted by position, equally for all users (equation 2.5).

python launch.py --config=configs/lire_dcg.py
"""

from ml_collections import ConfigDict

from listrec_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("lire")
    config.label = "lire_dcg"
    config.model.weighting = "dcg"
    return config
