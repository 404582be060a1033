"""A baseline without training, which counts the items that a user and a list share.

listrec compare --configs=benchmarks/shared_items.py --trials=12 --config.data.path=DIR
"""

import dataclasses

import numpy as np
from ml_collections import ConfigDict

import listrec_jax as listrec
from listrec_jax._internal import csr
from listrec_jax.types import PyTree


@listrec.register
@dataclasses.dataclass(frozen=True, eq=False)
class SharedItems(listrec.Model):
    """score(u, l) = (1 + followers of l)^follower_power · Σ_shared items (1 + consumers)^−consumer_power."""

    consumer_power: float
    follower_power: float

    name = "shared_items"
    reads = ("items",)
    search_space = listrec.SearchSpace(grid={"consumer_power": (0, 0.5, 1), "follower_power": (0, 0.5, 1, 2)})

    def score(self, state: PyTree, histories: listrec.Histories) -> listrec.Scores:
        weights = csr.scale_entries(
            self.data.item_lists,
            rows=(1.0 + self.data.item_counts[0]) ** -self.consumer_power,
            columns=(1.0 + self.data.popularity) ** self.follower_power,
        ).astype(np.float32)

        def score_block(rows: np.ndarray) -> np.ndarray:
            return self.data.multiply_history_items(histories.take_rows(rows), weights).toarray()

        return listrec.Scores.from_blocks(len(histories), self.data.list_count, score_block)


def get_config() -> ConfigDict:
    config = listrec.load_config("default")
    config.model.update(name=SharedItems.name, consumer_power=0.5, follower_power=0.5)
    return config
