"""A factorization machine over users, lists, their items and their topics.

python launch.py --config=configs/fm.py
"""

from ml_collections import ConfigDict

from listrec_jax import load_config
from listrec_jax.models.registry import get_default_settings


def get_config() -> ConfigDict:
    config = load_config("default")
    config.label = "fm"
    config.model.update(get_default_settings("fm"))
    config.train.update(rounds=30, patience=8)
    return config
