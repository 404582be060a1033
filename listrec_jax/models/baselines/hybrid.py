"""What `fm` and `topic_mf` have in common: embeddings with side information from the items.

x(u, l) = b_l + (p_u + side(u))·(q_l + side(l))

A side is the mean vector of the user's or the list's items. A user's bias would cancel in a triple.
"""

import dataclasses
from typing import NamedTuple

import flax.struct
import jax
import numpy as np
from jax.tree_util import Partial

from listrec_jax._internal import csr
from listrec_jax.data.id_matching import IndexMapping
from listrec_jax.data.interactions import Histories
from listrec_jax.losses import compute_log_prior, compute_pairwise_log_likelihood, compute_score
from listrec_jax.models.embedding import EmbeddingTables, VectorTerm, init_embeddings
from listrec_jax.models.explanations import Contribution, make_term
from listrec_jax.models.pairwise import PairwiseConfig, PairwiseModel
from listrec_jax.models.warm_start import PreviousState, check_shape, transfer_arrays
from listrec_jax.training.fold_in import FoldInTerm, fold_in_vector
from listrec_jax.types import Array, Key, PyTree


class HybridParams(flax.struct.PyTreeNode):
    user_embeddings: Array  # p, [users, dim]
    list_embeddings: Array  # q, [lists, dim]
    list_biases: Array  # b, [lists]


class HybridTables(EmbeddingTables):
    """The last column of a list vector is its bias, and that of a user vector is 1."""

    params: HybridParams
    item_vectors: np.ndarray  # [items, dim]


class UserRows(NamedTuple):
    embedding: Array
    side: Array


class ListRows(NamedTuple):
    embedding: Array
    side: Array
    bias: Array


def compute_hybrid_loss(
    user: UserRows, positive: ListRows, negative: ListRows, *, l2: jax.Array
) -> jax.Array:
    positive_score, negative_score = (
        rows.bias + compute_score(user.embedding + user.side, rows.embedding + rows.side)
        for rows in (positive, negative)
    )
    log_prior = compute_log_prior(user.embedding, positive.embedding, negative.embedding, l2=l2)
    return -compute_pairwise_log_likelihood(positive_score, negative_score) - log_prior


def _compute_fold_in_loss(
    embedding: jax.Array, positive: ListRows, negative: ListRows, *, side: jax.Array, l2: jax.Array
) -> jax.Array:
    return compute_hybrid_loss(UserRows(embedding, side), positive, negative, l2=l2)


def _append_column(vectors: np.ndarray, values: float | Array) -> np.ndarray:
    return np.column_stack([vectors, np.full(len(vectors), values, np.float32)])


@dataclasses.dataclass(frozen=True, eq=False)
class HybridModel[Config: PairwiseConfig](PairwiseModel[Config]):
    """A subclass has a subclass of `HybridParams` as its state, and implements `compute_item_vectors`."""

    def compute_item_vectors(self, state: PyTree) -> np.ndarray:
        raise NotImplementedError

    def init_tables(self, key: Key) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the fields of `HybridParams`."""
        data = self.data
        user_embeddings, list_embeddings = init_embeddings(
            key, self.config.dim, data.user_count, data.list_count
        )
        user_embeddings[csr.count_per_row(data.follows) == 0] = 0  # No triple updates these rows.
        return user_embeddings, list_embeddings, np.zeros(data.list_count, np.float32)

    def compute_sides(self, item_vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the mean item vector of every user and of every list."""
        histories = self.data.get_histories(np.arange(self.data.user_count))
        sums = self.data.multiply_history_items(histories, _append_column(item_vectors, 1))
        user_sides = sums[:, :-1] / np.maximum(sums[:, -1:], 1)
        return user_sides, csr.divide_by_row_count(self.data.list_items) @ item_vectors

    def prepare_state(self, state: HybridParams) -> HybridTables:
        item_vectors = self.compute_item_vectors(state)
        user_sides, list_sides = self.compute_sides(item_vectors)
        user_vectors = _append_column(user_sides + state.user_embeddings, 1)
        list_vectors = _append_column(list_sides + state.list_embeddings, state.list_biases)
        return HybridTables(user_vectors, list_vectors, state, item_vectors)

    def fold_in_user(self, state: HybridTables, history: Histories) -> list[VectorTerm]:
        dim, l2 = self.config.dim, self.config.l2
        items = self.data.get_history_items(history).indices
        item_vectors = state.item_vectors[items] / max(len(items), 1)

        def get_list_rows(lists: np.ndarray) -> ListRows:
            embeddings, vectors = state.params.list_embeddings[lists], state.list_vectors[lists]
            return ListRows(embeddings, vectors[:, :-1] - embeddings, vectors[:, -1])

        followed, negatives = self.choose_fold_in_lists(history)
        loss = Partial(_compute_fold_in_loss, side=item_vectors.sum(axis=0), l2=np.float32(l2))
        term = FoldInTerm(loss, get_list_rows(followed), get_list_rows(negatives))
        (list_vectors,) = fold_in_vector([term], np.zeros(dim), l2=l2)
        return [
            VectorTerm("item", items, _append_column(item_vectors, 0)),
            VectorTerm("list", followed, _append_column(list_vectors, 0)),
            VectorTerm("the list's bias", None, _append_column(np.zeros((1, dim), np.float32), 1)),
        ]

    def explain_list_side(
        self, state: HybridTables, history: Histories, user_vector: np.ndarray, list_index: int
    ) -> list[Contribution]:
        items, _ = csr.get_row(self.data.item_positions, list_index)
        user_embedding = user_vector[:-1]
        return [
            Contribution("list", "item", state.item_vectors[items] @ user_embedding / len(items), items),
            make_term("list", "the list itself", state.params.list_embeddings[list_index] @ user_embedding),
            make_term("list", "the list's bias", user_vector[-1] * state.params.list_biases[list_index]),
        ]

    def edited(self, state: HybridParams, lists: np.ndarray, *, before: int) -> HybridParams:
        return state.replace(
            list_embeddings=self.extend_list_table(np.asarray(state.list_embeddings)),
            list_biases=self.extend_list_table(np.asarray(state.list_biases)),
        )


def transfer_hybrid_tables[Params: HybridParams](initial: Params, previous: PreviousState) -> Params:
    tables = {field.name: getattr(previous.state, field.name) for field in dataclasses.fields(HybridParams)}
    return transfer_arrays(initial, previous._replace(state=tables))


def match_topics(previous: np.ndarray, current: np.ndarray, items: IndexMapping) -> np.ndarray:
    """Returns the current topic that corresponds to each previous one. Both arguments are [items, topics]."""
    from scipy.optimize import linear_sum_assignment  # Slow to import.

    check_shape("an item's topics", previous.shape[1:], current.shape[1:])
    similarities = previous[items.source_indices[items.is_matched]].T @ current[items.is_matched]
    return linear_sum_assignment(similarities, maximize=True)[1]
