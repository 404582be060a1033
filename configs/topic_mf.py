"""Matrix factorization with LDA topics added to the embeddings of users and lists.

python launch.py --config=configs/topic_mf.py
"""

from ml_collections import ConfigDict

from listrec_jax import load_config
from listrec_jax.models.registry import get_default_settings


def get_config() -> ConfigDict:
    config = load_config("default")
    config.label = "topic_mf"
    config.model.update(get_default_settings("topic_mf"))
    config.train.update(rounds=30, patience=8)
    return config
