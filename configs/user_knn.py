"""User kNN: what the most similar users follow.

python launch.py --config=configs/user_knn.py
"""

from ml_collections import ConfigDict

from listrec_jax import load_config
from listrec_jax.models.registry import get_default_settings


def get_config() -> ConfigDict:
    config = load_config("default")
    config.label = "user_knn"
    config.model.update(get_default_settings("user_knn"))
    return config
