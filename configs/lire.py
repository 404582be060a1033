"""Lire with DCG-T weights: a list is its own embedding plus its items', down to each user's browsing depth.

python launch.py --config=configs/lire.py
python launch.py --config=configs/lire.py:thesis      # the settings of the thesis
"""

from ml_collections import ConfigDict

from listrec_jax import ListrecError, load_config
from listrec_jax.models.registry import get_default_settings


def get_config(variant: str = "") -> ConfigDict:
    config = load_config("default")
    config.label = "lire"
    config.model.update(get_default_settings("lire"))
    config.train.update(rounds=8, patience=3, least_gain=0.02)
    if variant == "thesis":
        config.model.update(dim=10, step_size=0.1, l2=0.01, negative_pool=1)
        config.model.update(last_step=1.0, tolerance=1e-4, item_epochs=40, epochs=40)
        config.train.update(patience=4, least_gain=0.0)
        config.eval.select = "auc"
    elif variant:
        raise ListrecError(f"lire has no variant {variant!r}; its only variant is 'thesis'")
    return config
