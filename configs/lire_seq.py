"""Lire's position weights, applied to a history in order.

python launch.py --config=configs/lire_seq.py --config.task=complete_lists
"""

from ml_collections import ConfigDict

from listrec_jax import load_config
from listrec_jax.models.registry import get_default_settings


def get_config() -> ConfigDict:
    config = load_config("default")
    config.label = "lire_seq"
    config.model.update(get_default_settings("lire_seq"))
    config.train.update(rounds=20, patience=2, least_gain=0.005)
    return config
