"""Trains the models that suit the data, and keeps the best, with any other that adds a significant gain.

Start from this config on your own data.

python launch.py --config=configs/auto.py --config.data.path=DIR
"""

from ml_collections import ConfigDict

from listrec_jax import blend, load_config

WITHOUT_FOLLOWS = ("pif", "tfidf", "glb")


def get_config() -> ConfigDict:
    members: dict[str, str | ConfigDict] = {
        name: name for name in ("lire_plus", "gf_cf", "transitions", "lire_seq", *WITHOUT_FOLLOWS)
    }
    members |= {name: load_config(name, {"task": "predict_ratings"}) for name in ("als", "fm", "list_knn")}
    members["fm_clicks"] = load_config("fm", {"task": "predict_clicks"})
    config = blend(members)
    config.label = "auto"
    config.model.update(select_members=True, without_follows=WITHOUT_FOLLOWS)
    return config
