"""Row-sparse updates: gathers the table rows that a batch uses, and scatters their updates back."""

import dataclasses
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import optax

from listrec_jax._internal.arrays import gather_rows
from listrec_jax.errors import ListrecError
from listrec_jax.types import PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class RowSelection:
    """Rows of one parameter table, not yet gathered. It is a pytree leaf."""

    table_index: int  # In the order of `jax.tree.leaves(params)`.
    indices: jax.Array | None  # None for a shared parameter, which every triple reads whole.


@dataclasses.dataclass(frozen=True)
class TableHandle:
    """Replaces a parameter table in a row-selection hook, and records the rows that the hook selects."""

    table_index: int

    def __getitem__(self, indices: jax.Array) -> RowSelection:
        if not isinstance(indices, jax.Array) or not jnp.issubdtype(indices.dtype, jnp.integer):
            raise ListrecError(
                f"`select_rows` must index a parameter with one integer array, got {indices!r}"
            )
        return RowSelection(self.table_index, indices)


def make_table_handles(params: PyTree) -> PyTree:
    """Returns `params` with a `TableHandle` in place of each leaf."""
    tables, structure = jax.tree.flatten(params)
    return jax.tree.unflatten(structure, map(TableHandle, range(len(tables))))


def select_whole_tables(handles: PyTree) -> PyTree:
    """Returns `handles` with a selection of all rows in place of each `TableHandle`."""
    return jax.tree.map(
        lambda leaf: RowSelection(leaf.table_index, None) if isinstance(leaf, TableHandle) else leaf, handles
    )


def list_selections(selected: PyTree) -> list[RowSelection]:
    """Returns the `RowSelection` leaves of a hook's result. Its other leaves are constant arrays."""
    return [leaf for leaf in jax.tree.leaves(selected) if isinstance(leaf, RowSelection)]


def gather_selections(tables: Sequence[jax.Array], selected: PyTree) -> list[jax.Array]:
    """Returns the rows of each of `list_selections(selected)`."""
    return [
        tables[rows.table_index]
        if rows.indices is None
        else gather_rows(tables[rows.table_index], rows.indices)
        for rows in list_selections(selected)
    ]


def fill_selections(selected: PyTree, rows: Sequence[jax.Array]) -> PyTree:
    """Returns `selected` with the given `rows` in place of its `RowSelection` leaves."""
    remaining = iter(rows)
    return jax.tree.map(lambda leaf: next(remaining) if isinstance(leaf, RowSelection) else leaf, selected)


def add_to_rows(table: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
    """Returns `table` with `updates` added at `indices`. Updates to a repeated index add up."""
    return table.at[indices].add(updates, mode="promise_in_bounds", wrap_negative_indices=False)


def apply_row_optimizer(
    optimizer: optax.GradientTransformation,
    params: PyTree,
    optimizer_state: optax.OptState,
    selections: Sequence[RowSelection],
    gradients: Sequence[jax.Array],
) -> tuple[PyTree, optax.OptState]:
    """Runs one step of an elementwise `optimizer` on the selected rows. Other rows and their state stay."""
    tables, structure = jax.tree.flatten(params)
    row_indices: list[jax.Array | None] = []
    row_gradients = []
    for table_index, table in enumerate(tables):
        own = [index for index, rows in enumerate(selections) if rows.table_index == table_index]
        if any(selections[index].indices is None for index in own):
            row_indices.append(None)
            row_gradients.append(gradients[own[0]])
            continue
        indices = jnp.concatenate(
            [jnp.zeros(0, jnp.int32), *(jnp.ravel(cast(jax.Array, selections[i].indices)) for i in own)]
        )
        terms = jnp.concatenate([table[:0], *(gradients[i].reshape(-1, *table.shape[1:]) for i in own)])
        # Unused entries get an index past the end, which reads zeros and writes nothing.
        unique, inverse = jnp.unique(indices, return_inverse=True, size=len(indices), fill_value=len(table))
        row_indices.append(unique)
        row_gradients.append(add_to_rows(jnp.zeros_like(terms), inverse, terms))
    indices_tree = jax.tree.unflatten(structure, row_indices)

    # A tree shaped like the optimizer state: each table's row indices, and None for leaves such as counts.
    state_indices = optax.tree_map_params(
        optimizer,
        _get_state_indices,
        optimizer_state,
        params,
        indices_tree,
        transform_non_params=lambda _: None,
    )
    param_rows = jax.tree.map(_read_rows, params, indices_tree)
    state_rows = jax.tree.map(_read_rows, optimizer_state, state_indices)
    updates, state_rows = optimizer.update(
        jax.tree.unflatten(structure, row_gradients), state_rows, param_rows
    )
    return (
        jax.tree.map(_write_rows, params, indices_tree, optax.apply_updates(param_rows, updates)),
        jax.tree.map(_write_rows, optimizer_state, state_indices, state_rows),
    )


def _get_state_indices(state: jax.Array, table: jax.Array, indices: jax.Array | None) -> jax.Array | None:
    if indices is not None and state.shape != table.shape:
        raise ListrecError(
            f"`optimizer` keeps state of shape {state.shape} for a table of shape {table.shape}; row-sparse "
            "updates need an elementwise optimizer, such as optax.adam or optax.adagrad"
        )
    return indices


def _read_rows(table: jax.Array, indices: jax.Array | None) -> jax.Array:
    return table if indices is None else table.at[indices].get(mode="fill", fill_value=0)


def _write_rows(table: jax.Array, indices: jax.Array | None, rows: jax.Array) -> jax.Array:
    return rows if indices is None else table.at[indices].set(rows, mode="drop")
