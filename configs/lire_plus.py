"""Lire+, which encodes a user from their history and adds sparse signals.

python launch.py --config=configs/lire_plus.py --config.data.path=DIR
"""

from ml_collections import ConfigDict

from listrec_jax import load_config
from listrec_jax.models.registry import get_default_settings


def get_config() -> ConfigDict:
    config = load_config("default")
    config.label = "lire_plus"
    config.model.update(get_default_settings("lire_plus"))
    config.train.update(rounds=12, patience=2, least_gain=0.01)
    config.eval.slices = True
    return config
