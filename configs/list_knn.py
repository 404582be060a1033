"""List kNN: lists whose followers resemble those of the lists that the user follows.

python launch.py --config=configs/list_knn.py
"""

from ml_collections import ConfigDict

from listrec_jax import load_config
from listrec_jax.models.registry import get_default_settings


def get_config() -> ConfigDict:
    config = load_config("default")
    config.label = "list_knn"
    config.model.update(get_default_settings("list_knn"))
    return config
