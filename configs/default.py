"""The settings that all configs have. `listrec_jax/config/sections.py` declares and describes them.

This config names no model, so other configs start from it.
"""

from ml_collections import ConfigDict

from listrec_jax.config import make_default_config


def get_config() -> ConfigDict:
    return make_default_config()
