"""The thesis's figure 2.3: AUC over ten rounds, by dimension. The plot is in the report.

python launch.py --config=configs/thesis_convergence.py --config.data.path=DIR
"""

from ml_collections import ConfigDict

from listrec_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("default")
    ten_rounds = {"train.rounds": 10, "train.patience": 10}
    config.compare = [(f"dim={dim}", "lire:thesis", ten_rounds | {"model.dim": dim}) for dim in (10, 20, 30)]
    config.metrics = ("auc",)
    config.published = [("dim=10", {"auc": 0.9830})]
    config.report.note = (
        "Published: table 2.1 of Liu (2016), measured on its own Goodreads data, where every dimension "
        "converges in about five rounds."
    )
    config.seeds = (0,)
    return config
