"""EASE: a closed-form regression from lists to lists.

python launch.py --config=configs/ease.py
"""

from ml_collections import ConfigDict

from listrec_jax import load_config
from listrec_jax.models.registry import get_default_settings


def get_config() -> ConfigDict:
    config = load_config("default")
    config.label = "ease"
    config.model.update(get_default_settings("ease"))
    return config
