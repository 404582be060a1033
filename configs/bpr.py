"""BPR: matrix factorization of the follows, on a pairwise loss.

python launch.py --config=configs/bpr.py
"""

from ml_collections import ConfigDict

from listrec_jax import load_config
from listrec_jax.models.registry import get_default_settings


def get_config() -> ConfigDict:
    config = load_config("default")
    config.label = "bpr"
    config.model.update(get_default_settings("bpr"))
    config.train.update(rounds=30, patience=8)
    return config
