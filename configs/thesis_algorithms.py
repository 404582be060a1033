"""The thesis's figure 2.4: all its algorithms, at its settings.

python launch.py --config=configs/thesis_algorithms.py --config.data.path=DIR
"""

from ml_collections import ConfigDict

from listrec_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("default")
    thesis = load_config("lire:thesis").model
    learned = {f"model.{name}": thesis[name] for name in ("dim", "step_size", "l2")} | {"eval.select": "auc"}
    config.compare = [(name, name, {}) for name in ("glb", "ppop", "pif")]
    config.compare += [(name, name, learned) for name in ("lme", "bpr")]
    weightings = {"lire_uniform": "uniform", "lire_dcg": "dcg", "lire": "dcg_t"}
    config.compare += [(name, "lire:thesis", {"model.weighting": kind}) for name, kind in weightings.items()]
    config.metrics = ("auc", "recall@20", "ndcg@20")
    config.published = [("lire", {"auc": 0.9830})]
    config.report.note = (
        "Published: table 2.1 of Liu (2016), measured on its own Goodreads data. It shows the other models "
        "only in a plot, where lire (DCG-T) is first, lire_uniform second and bpr third."
    )
    config.seeds = (0, 1, 2)
    return config
