"""DecayCredit: an item's credit is multiplied by γ for each selected list that contains it.

python launch.py --config=configs/decay_credit.py
"""

from ml_collections import ConfigDict

from listrec_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("max_credit")
    config.label = "decay_credit"
    config.model.credit = "decay"
    return config
