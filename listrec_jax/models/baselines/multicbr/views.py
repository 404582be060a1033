"""MultiCBR's forward pass. Training runs it in JAX with noise, and serving in NumPy without."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import flax.struct

from listrec_jax._internal.arrays import get_namespace, normalize_vectors
from listrec_jax.data.interactions import Feedback
from listrec_jax.models.baselines.graph import (
    GraphOperator,
    build_adjacency,
    build_row_mean,
    propagate_layers,
    sum_tables,
)
from listrec_jax.types import Array, Scalar


class MultiCbrParams(flax.struct.PyTreeNode):
    user_embeddings: Array  # [users, dim]
    list_embeddings: Array  # [lists, dim]
    item_embeddings: Array  # [items, dim]


class Graphs(NamedTuple):
    user_lists: GraphOperator  # The three normalized adjacency matrices.
    user_items: GraphOperator
    list_items: GraphOperator
    user_item_mean: GraphOperator  # [users, items]
    list_item_mean: GraphOperator  # [lists, items]

    @classmethod
    def from_feedback(cls, data: Feedback) -> Self:
        """Without user_items, a user has an edge to an item for each followed list that contains it."""
        user_items = GraphOperator((data.consumed,) if data.consumed.nnz else (data.follows, data.list_items))
        list_items = GraphOperator((data.list_items,))
        return cls(
            *map(build_adjacency, (GraphOperator((data.follows,)), user_items, list_items)),
            *map(build_row_mean, (user_items, list_items)),
        )

    def copy_to_devices(self) -> "Graphs":
        adjacencies = [adjacency.copy_to_devices(is_symmetric=True) for adjacency in self[:3]]
        return Graphs(*adjacencies, *(mean.copy_to_devices() for mean in self[3:]))


class ViewSettings(NamedTuple):
    weight: Scalar
    layer_weights: Sequence[Scalar]  # From layer 0.
    noise_norm: Scalar  # ε


class View[T: Array](NamedTuple):
    """A view's vectors, which are already multiplied by its weight."""

    users: T
    lists: T
    column_layers: list[T]  # The layers of the graph's second kind of node, before normalization.
    columns: T  # Their weighted sum.


def fuse_views[T: Array](views: Sequence[View[T]]) -> tuple[T, T]:
    """Returns the vectors of the users and of the lists."""
    return sum_tables(view.users for view in views), sum_tables(view.lists for view in views)


def compute_views(
    params: MultiCbrParams,
    graphs: Graphs,
    settings: Sequence[ViewSettings],
    add_noise: Callable[[Array, Scalar], Array] = lambda vectors, _: vectors,
) -> tuple[View[Any], ...]:
    """Returns the user–list, user–item and list–item views.

    Args:
        settings: one for each view, in that order.
        add_noise: `(vectors, norm)`, applied to each propagated or averaged table.
    """

    def encode_graph(
        adjacency: GraphOperator, rows: Array, columns: Array, view: ViewSettings
    ) -> tuple[Array, Array, list[Array]]:
        layers = propagate_layers(
            adjacency,
            get_namespace(rows).concatenate([rows, columns]),
            len(view.layer_weights) - 1,
            lambda layer: add_noise(layer, view.noise_norm),
        )
        output = view.layer_weights[0] * layers[0]
        for weight, layer in zip(view.layer_weights[1:], layers[1:], strict=True):
            output += weight * normalize_vectors(layer)
        return output[: len(rows)], output[len(rows) :], [layer[len(rows) :] for layer in layers]

    def make_view(
        view: ViewSettings, users: Array, lists: Array, layers: list[Array], columns: Array
    ) -> View[Array]:
        return View(view.weight * users, view.weight * lists, layers, view.weight * columns)

    follow, consumption, membership = settings
    users, lists, layers = encode_graph(
        graphs.user_lists, params.user_embeddings, params.list_embeddings, follow
    )
    follow_view = make_view(follow, users, lists, layers, lists)

    users, items, layers = encode_graph(
        graphs.user_items, params.user_embeddings, params.item_embeddings, consumption
    )
    lists = add_noise(graphs.list_item_mean @ items, membership.noise_norm)
    consumption_view = make_view(consumption, users, lists, layers, items)

    lists, items, layers = encode_graph(
        graphs.list_items, params.list_embeddings, params.item_embeddings, membership
    )
    users = add_noise(graphs.user_item_mean @ items, consumption.noise_norm)
    return follow_view, consumption_view, make_view(membership, users, lists, layers, items)
