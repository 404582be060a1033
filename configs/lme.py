"""LME: ranks lists by the likelihood of their item order, equally for all users.

python launch.py --config=configs/lme.py
"""

from ml_collections import ConfigDict

from listrec_jax import load_config
from listrec_jax.models.registry import get_default_settings


def get_config() -> ConfigDict:
    config = load_config("default")
    config.label = "lme"
    config.model.update(get_default_settings("lme"))
    config.train.update(rounds=3, patience=1)
    return config
