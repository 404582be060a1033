"""MaxCredit: a set of lists in which each relevant item counts once, with its largest weight.

python launch.py --config=configs/max_credit.py
"""

from ml_collections import ConfigDict

from listrec_jax import load_config
from listrec_jax.models.registry import get_default_settings


def get_config() -> ConfigDict:
    config = load_config("default")
    config.label = "max_credit"
    config.model.update(get_default_settings("coverage"))
    config.eval.update(sets=True, select="ndcg@10")
    return config
