"""Ranks with a finished run for histories and masks that use the indices of other data."""

import dataclasses

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.dataset import Pairs
from listrec_jax.data.id_matching import IndexMapping
from listrec_jax.data.indexing import UNKNOWN_INDEX
from listrec_jax.data.interactions import Histories
from listrec_jax.data.profiles import Profiles
from listrec_jax.errors import UnsupportedError
from listrec_jax.evaluation.evaluator import Ranker
from listrec_jax.experiments.unseen_pairs import MatchedRun
from listrec_jax.models.blend import build_stored_model
from listrec_jax.models.ratings.base import RatingModel
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import PADDING_INDEX, Ranking, ScoreCallback
from listrec_jax.serving.fallback import rank_with_fallback


def make_stored_ranker(matched: MatchedRun) -> Ranker:
    """Returns a ranker that treats a history as serving does, and returns only lists that the run knows."""
    artifact, mapping = matched.run.artifact, matched.mapping
    model = build_stored_model(artifact.settings, artifact.data)
    state = model.prepare_state(artifact.state)
    is_recommendable = artifact.catalog.recommendable & (artifact.data.list_lengths > 0)

    def rank_lists(histories: Histories, mask: Mask, k: int, _: ScoreCallback | None) -> Ranking:
        run_histories = _map_histories(matched, histories)
        to_run = mapping.lists.invert()
        run_mask = Mask(
            is_recommendable & to_run.map_table(mask.candidate_mask, np.zeros_like(is_recommendable)),
            to_run.map_columns(mask.excluded),
        )
        run_k = min(k, artifact.data.list_count)
        try:
            ranking = rank_with_fallback(model, state, run_histories, run_mask, run_k)
        except UnsupportedError:  # The model scores only the users that it was trained on.
            ranking = rank_with_fallback(model, state, _clear_unknown_users(run_histories), run_mask, run_k)
        lists = np.where(
            ranking.lists == PADDING_INDEX, PADDING_INDEX, mapping.lists.target_indices[ranking.lists]
        )
        padding = (0, 0), (0, k - run_k)
        return Ranking(np.pad(lists, padding, constant_values=PADDING_INDEX), np.pad(ranking.scores, padding))

    def predict_ratings(pairs: Pairs) -> np.ndarray:
        assert isinstance(model, RatingModel)
        users, items = mapping.users.source_indices[pairs.users], mapping.lists.source_indices[pairs.targets]
        context = {**matched.catalog.profiles.take_rows(pairs.users).attributes, **(pairs.context or {})}
        return model.predict_ratings(state, pairs._replace(users=users, targets=items, context=context))

    return Ranker(rank_lists, predict_ratings=predict_ratings)


def _map_histories(matched: MatchedRun, histories: Histories) -> Histories:
    """Returns `histories` in the run's indices. One that equals the trained history has its embedding."""
    data, mapping = matched.run.artifact.data, matched.mapping
    users = mapping.users.source_indices[histories.users]
    items, has_same_items = _map_history(histories.items, csr.take_rows(data.consumed, users), mapping.items)
    lists, has_same_lists = _map_history(histories.lists, csr.take_rows(data.follows, users), mapping.lists)
    friends, has_friends = histories.profiles.friends, data.profiles.friends is not None
    friends = matched.people.invert().map_columns(friends) if friends is not None and has_friends else None
    return Histories(
        users,
        items,
        lists,
        (users != UNKNOWN_INDEX) & has_same_items & has_same_lists,
        _item_order=mapping.items.invert().map_entries(histories.get_ordered("items")),
        _list_order=mapping.lists.invert().map_entries(histories.get_ordered("lists")),
        profiles=Profiles(friends, histories.profiles.attributes if data.profiles.attributes else {}),
    )


def _map_history(
    history: csr_array, trained: csr_array, mapping: IndexMapping
) -> tuple[csr_array, np.ndarray]:
    """Returns `history` with the `trained` entries whose ids it lacks, and which rows equal `trained`."""
    removed = csr.filter_entries(trained, mapping.target_indices[trained.indices] == UNKNOWN_INDEX)
    mapped = csr.to_binary(mapping.invert().map_columns(history) + removed)
    return mapped, csr.count_per_row(mapped != trained) == 0


def _clear_unknown_users(histories: Histories) -> Histories:
    items, lists = (
        csr.filter_entries(matrix, csr.repeat_per_entry(matrix, histories.is_known))
        for matrix in (histories.items, histories.lists)
    )
    return dataclasses.replace(histories, items=items, lists=lists)
