"""The thesis's table 2.1: AUC by β, the granularity of browsing.

python launch.py --config=configs/thesis_beta.py --config.data.path=DIR
"""

from ml_collections import ConfigDict

from listrec_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("default")
    config.compare = [(f"β={beta}", "lire:thesis", {"model.beta": beta}) for beta in (1, 3, 5, 7, 9)]
    config.metrics = ("auc",)
    published_auc = {1: 0.9778, 3: 0.9787, 5: 0.9830, 7: 0.9819, 9: 0.9800}
    config.published = [(f"β={beta}", {"auc": auc}) for beta, auc in published_auc.items()]
    config.report.note = "Published: table 2.1 of Liu (2016), measured on its own Goodreads data."
    config.seeds = (0, 1, 2)
    return config
