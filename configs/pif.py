"""PIF: the lists that contain most of the user's items.

python launch.py --config=configs/pif.py
"""

from ml_collections import ConfigDict

from listrec_jax import load_config
from listrec_jax.models.registry import get_default_settings


def get_config() -> ConfigDict:
    config = load_config("default")
    config.label = "pif"
    config.model.update(get_default_settings("pif"))
    return config
