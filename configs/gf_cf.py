"""GF-CF: graph filters over the follows, without gradient training.

python launch.py --config=configs/gf_cf.py
"""

from ml_collections import ConfigDict

from listrec_jax import load_config
from listrec_jax.models.registry import get_default_settings


def get_config() -> ConfigDict:
    config = load_config("default")
    config.label = "gf_cf"
    config.model.update(get_default_settings("gf_cf"))
    return config
