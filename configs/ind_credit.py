"""IndCredit: each list gets full credit for its relevant items, whichever other lists are selected.

python launch.py --config=configs/ind_credit.py
"""

from ml_collections import ConfigDict

from listrec_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("max_credit")
    config.label = "ind_credit"
    config.model.credit = "ind"
    return config
