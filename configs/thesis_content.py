"""The thesis's figure 3.6: the three credit rules with and without item text.

python launch.py --config=configs/thesis_content.py --config.data.path=DIR
"""

from ml_collections import ConfigDict

from listrec_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("default")
    config.compare = [
        (f"{rule}{suffix}", f"{rule}_credit", settings)
        for rule in ("ind", "max", "decay")
        for suffix, settings in (("", {"model.others": "50"}), (", no text", {"model.topics": 0}))
    ]
    config.compare += [("glb", "glb", {})]
    config.report.note = (
        "Liu (2016) publishes only histograms, from its own Goodreads data, where text helps."
    )
    config.seeds = (0,)
    return config
