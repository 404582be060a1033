"""Ranks by popularity for users whose history the model cannot use."""

import numpy as np

from listrec_jax.data.interactions import Histories
from listrec_jax.models import operations
from listrec_jax.models.base import Model
from listrec_jax.models.popularity import Glb
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import Ranking, ScoreCallback
from listrec_jax.types import PyTree


def _remap_rows(callback: ScoreCallback, rows: np.ndarray) -> ScoreCallback:
    return lambda block, scores: callback(rows[block], scores)


def rank_with_fallback(
    model: Model,
    state: PyTree,
    histories: Histories,
    mask: Mask,
    k: int,
    callback: ScoreCallback | None = None,
) -> Ranking:
    """Returns the model's ranking for usable histories, and GLB's for the others."""
    is_usable = operations.find_usable_histories(model, histories)
    if len(histories) and is_usable.all():
        return operations.rank_lists(model, state, histories, mask, k, callback)
    ranking = Ranking.make_empty(len(histories), k)
    for ranker, rows in ((model, np.flatnonzero(is_usable)), (Glb(model.data), np.flatnonzero(~is_usable))):
        if len(rows):
            remapped = callback and _remap_rows(callback, rows)
            ranking.set_rows(
                rows,
                operations.rank_lists(
                    ranker, state, histories.take_rows(rows), mask.take_rows(rows), k, remapped
                ),
            )
    return ranking
