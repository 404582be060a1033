"""Lire+ without each of its parts, as a comparison config.

listrec train --config=benchmarks/ablations.py --config.data.path=DIR
"""

from ml_collections import ConfigDict

from listrec_jax import load_config

ABLATIONS: dict[str, dict[str, object]] = {
    "nothing": {},
    "item features": {"model.rank": 1},
    "co-follows": {"model.cofollows": 0},
    "overlap": {"model.overlaps": 0},
    "the item signal": {"model.item_signal": False},
    "dropout": {"model.dropout": 0.0},
    "cold candidates": {"model.hide_lists": 0.0},
    "calibration": {"model.calibration": False},
    "masked histories": {"model.hide_histories": 0.0},
}


def get_config() -> ConfigDict:
    config = load_config("default")
    config.compare = [(label, "lire_plus", settings) for label, settings in ABLATIONS.items()]
    config.update(seeds=(0,), baseline="nothing", metrics=("recall@20", "ndcg@20"))
    return config
