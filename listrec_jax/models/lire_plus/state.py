"""The state of Lire+. The symbols are those of the equations in `scoring`."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from flax import struct
from scipy.sparse import csr_array

from listrec_jax.data.features import AttributeEncoder
from listrec_jax.training.listwise import OptimizerState
from listrec_jax.types import Array


@struct.dataclass
class LirePlusParams:
    """The learned parameters."""

    list_embeddings: Array  # e, [lists, dim]
    content_projection: Array  # P, [rank, dim]
    cold_content_projection: Array  # P′, [rank, dim]
    item_projection: Array  # Q, [rank, dim]
    history_projection: Array  # U, [history statistics, dim]
    prior_weights: Array  # B, [history statistics, list statistics]
    user_gate_weights: Array  # a, [signals, history statistics]
    list_gate_weights: Array  # b, [signals, list statistics]
    attribute_embeddings: Any = None  # A, [attribute features, dim], if users have attributes


@struct.dataclass
class WordFeatures:
    """The words of the lists' titles and descriptions."""

    hashes: np.ndarray  # [words] ascending columns of `Feedback.list_words`
    vectors: np.ndarray  # [words, rank]
    weights: np.ndarray  # [words] inverse document frequency


@struct.dataclass
class LirePlusFeatures:
    """The inputs that are computed once from the training data. They are always host arrays."""

    item_features: np.ndarray  # [items, rank]
    neighbors: dict[str, csr_array]  # [lists, lists] similarities, by the name of their signal
    statistics_mean: np.ndarray  # [content statistics]
    statistics_std: np.ndarray  # [content statistics]
    words: WordFeatures | None = None  # None if no list has text.
    has_uncovered_signals: bool = struct.field(default=False, pytree_node=False)
    has_friends: bool = struct.field(default=False, pytree_node=False)
    attribute_encoder: AttributeEncoder | None = struct.field(default=None, pytree_node=False)

    @classmethod
    def from_earlier_fields(
        cls, overlap_neighbors: csr_array, cofollow_neighbors: csr_array, **fields: Any
    ) -> Self:
        return cls(neighbors={"overlap": overlap_neighbors, "cofollows": cofollow_neighbors}, **fields)


@struct.dataclass
class ListInputs:
    """The inputs of the score that describe each list. They are derived from the features, and not stored."""

    content: Array  # c, [lists, rank]
    statistics: Array  # s, [lists, list statistics], as if every list had followers
    is_cold: Array  # [lists], whether the list has no follower
    offsets: Array  # [lists], added to the score


@struct.dataclass
class LirePlusState:
    """`params` is the running average of the optimizer's iterates. A finished run has no `optimizer`."""

    params: LirePlusParams
    features: LirePlusFeatures
    optimizer: OptimizerState[LirePlusParams] | None = None


def map_list_tables[T](function: Callable[..., Array], tree: T, *other_trees: T) -> T:
    """Applies `function` to the `list_embeddings` of all parameters and optimizer moments in `tree`."""

    def map_node(node: Any, *others: Any) -> Any:
        if not isinstance(node, LirePlusParams):
            return node
        tables = (params.list_embeddings for params in (node, *others))
        return dataclasses.replace(node, list_embeddings=function(*tables))

    return jax.tree.map(map_node, tree, *other_trees, is_leaf=lambda node: isinstance(node, LirePlusParams))
