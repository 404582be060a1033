"""GLB: the most followed lists, for everyone.

python launch.py --config=configs/glb.py
"""

from ml_collections import ConfigDict

from listrec_jax import load_config
from listrec_jax.models.registry import get_default_settings


def get_config() -> ConfigDict:
    config = load_config("default")
    config.label = "glb"
    config.model.update(get_default_settings("glb"))
    return config
