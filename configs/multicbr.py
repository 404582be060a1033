"""MultiCBR: three graph views with self-contrastive learning, at its authors' settings for Youshu.

python launch.py --config=configs/multicbr.py
"""

from ml_collections import ConfigDict

from listrec_jax import load_config
from listrec_jax.models.registry import get_default_settings


def get_config() -> ConfigDict:
    config = load_config("default")
    config.label = "multicbr"
    config.model.update(get_default_settings("multicbr"))
    config.train.update(rounds=20, patience=4)
    return config
