"""SASRec, the self-attention baseline for histories in order.

python launch.py --config=configs/sasrec.py --config.task=complete_lists
"""

from ml_collections import ConfigDict

from listrec_jax import load_config
from listrec_jax.models.registry import get_default_settings


def get_config() -> ConfigDict:
    config = load_config("default")
    config.label = "sasrec"
    config.model.update(get_default_settings("sasrec"))
    config.train.update(rounds=20, patience=2, least_gain=0.005)
    return config
