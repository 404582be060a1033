"""The thesis's figures 3.2 to 3.5: similarity histograms for the three credit rules.

Add --config.eval.protocol=thesis for the thesis's own, circular, ground truth.

    python launch.py --config=configs/thesis_coverage.py --config.data.path=DIR
"""

from ml_collections import ConfigDict

from listrec_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("default")
    names = "ind_credit", "max_credit", "decay_credit"
    config.compare = [*((name, name, {"model.others": "50"}) for name in names), ("glb", "glb", {})]
    config.report.note = (
        "Liu (2016) publishes only histograms, from its own data. MaxCredit and DecayCredit beat IndCredit "
        "on Goodreads, and the three are very close on Stack Exchange."
    )
    config.seeds = (0,)
    return config
