"""Counts of what comes after what, in histories with an order.

python launch.py --config=configs/transitions.py --config.task=complete_lists
"""

from ml_collections import ConfigDict

from listrec_jax import load_config
from listrec_jax.models.registry import get_default_settings


def get_config() -> ConfigDict:
    config = load_config("default")
    config.label = "transitions"
    config.model.update(get_default_settings("transitions"))
    return config
