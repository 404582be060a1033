"""PPOP: popular lists, those with one of the user's items first.

python launch.py --config=configs/ppop.py
"""

from ml_collections import ConfigDict

from listrec_jax import load_config
from listrec_jax.models.registry import get_default_settings


def get_config() -> ConfigDict:
    config = load_config("default")
    config.label = "ppop"
    config.model.update(get_default_settings("ppop"))
    return config
