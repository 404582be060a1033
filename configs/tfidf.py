"""TF-IDF: lists whose text is like that of the user's items.

python launch.py --config=configs/tfidf.py
"""

from ml_collections import ConfigDict

from listrec_jax import load_config
from listrec_jax.models.registry import get_default_settings


def get_config() -> ConfigDict:
    config = load_config("default")
    config.label = "tfidf"
    config.model.update(get_default_settings("tfidf"))
    return config
