"""Lire with equal weights for all items of a list (equation 2.4).

python launch.py --config=configs/lire_uniform.py
"""

from ml_collections import ConfigDict

from listrec_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("lire")
    config.label = "lire_uniform"
    config.model.weighting = "uniform"
    return config
