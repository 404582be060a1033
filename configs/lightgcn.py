"""LightGCN: BPR on vectors averaged over the graph of follows.

python launch.py --config=configs/lightgcn.py
"""

from ml_collections import ConfigDict

from listrec_jax import load_config
from listrec_jax.models.registry import get_default_settings


def get_config() -> ConfigDict:
    config = load_config("default")
    config.label = "lightgcn"
    config.model.update(get_default_settings("lightgcn"))
    config.train.update(rounds=30, patience=4)
    return config
