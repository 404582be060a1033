"""The warm starts of the baselines whose state is more than embedding tables."""

import dataclasses

import numpy as np

from listrec_jax.data.id_matching import IndexMapping
from listrec_jax.models.baselines.fm import Fm, FmParams
from listrec_jax.models.baselines.hybrid import HybridParams
from listrec_jax.models.baselines.lightgcn import LightGcn, LightGcnState
from listrec_jax.models.baselines.topic_mf import TopicMf, TopicMfParams
from listrec_jax.models.ratings.als import AlsRatings
from listrec_jax.models.ratings.factorization import FactorParams
from listrec_jax.models.warm_start.transfer import PreviousState, check_shape, transfer_arrays, transfer_state
from listrec_jax.types import Key


@transfer_state.register
def _transfer_lightgcn(model: LightGcn, key: Key, previous: PreviousState) -> LightGcnState:
    def split_nodes(state: LightGcnState, user_count: int) -> dict[str, np.ndarray]:
        users, lists = np.split(np.asarray(state.node_embeddings), [user_count])
        return {"user_embeddings": users, "list_embeddings": lists}

    initial = model.init(key)
    previous_tables = split_nodes(previous.state, len(previous.mapping.users.target_indices))
    tables = transfer_arrays(
        split_nodes(initial, model.data.user_count), previous._replace(state=previous_tables)
    )
    return initial.replace(node_embeddings=np.vstack([tables["user_embeddings"], tables["list_embeddings"]]))


@transfer_state.register
def _transfer_topic_mf(model: TopicMf, key: Key, previous: PreviousState) -> TopicMfParams:
    initial = model.init(key)
    order = _match_topics(previous.state.item_topics, initial.item_topics, previous.mapping.items)
    return _transfer_hybrid_tables(initial, previous).replace(item_topics=initial.item_topics[:, order])


@transfer_state.register
def _transfer_fm(model: Fm, key: Key, previous: PreviousState) -> FmParams:
    initial, items = model.init(key), previous.mapping.items
    params = _transfer_hybrid_tables(initial, previous)
    assert initial.item_features is not None
    item_count, previous_item_count = model.data.item_count, len(items.target_indices)
    order = _match_topics(
        previous.state.item_features[:, previous_item_count:].toarray(),
        initial.item_features[:, item_count:].toarray(),
        items,
    )
    previous_embeddings = previous.state.feature_embeddings
    embeddings = np.array(initial.feature_embeddings)
    embeddings[:item_count] = items.map_table(previous_embeddings, embeddings[:item_count])
    embeddings[item_count + order] = previous_embeddings[previous_item_count:-1]
    embeddings[-1] = previous_embeddings[-1]
    return params.replace(feature_embeddings=embeddings)


@transfer_state.register
def _transfer_als_ratings(model: AlsRatings, key: Key, previous: PreviousState) -> FactorParams:
    """Each round fits the biases by period again, for periods that move with the data."""
    return transfer_arrays(model.init(key), previous._replace(state=previous.state.replace(side_terms=None)))


def _transfer_hybrid_tables[Params: HybridParams](initial: Params, previous: PreviousState) -> Params:
    tables = {field.name: getattr(previous.state, field.name) for field in dataclasses.fields(HybridParams)}
    return transfer_arrays(initial, previous._replace(state=tables))


def _match_topics(previous: np.ndarray, current: np.ndarray, items: IndexMapping) -> np.ndarray:
    """Returns the current topic that corresponds to each previous one. Both arguments are [items, topics]."""
    from scipy.optimize import linear_sum_assignment  # Slow to import.

    check_shape("an item's topics", previous.shape[1:], current.shape[1:])
    similarities = previous[items.source_indices[items.is_matched]].T @ current[items.is_matched]
    return linear_sum_assignment(similarities, maximize=True)[1]
