"""ALS: biased matrix factorization of the follows, by weighted least squares.

python launch.py --config=configs/als.py
"""

from ml_collections import ConfigDict

from listrec_jax import load_config
from listrec_jax.models.registry import get_default_settings


def get_config() -> ConfigDict:
    config = load_config("default")
    config.label = "als"
    config.model.update(get_default_settings("als"))
    config.train.update(rounds=6, patience=2)
    return config
