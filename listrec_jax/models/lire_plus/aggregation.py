"""Sums over the follows and items of a batch's users, inside `jit`: pooled vectors and sparse signals."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from listrec_jax._internal.arrays import fuse_on_cpu, gather_rows, multiply_matrices, normalize_vectors
from listrec_jax._internal.hashing import derive_seeds, sample_below
from listrec_jax.models.lire_plus.ragged import Entries, add_at, fold_entries
from listrec_jax.models.lire_plus.sampling import Candidates, MaskedUsers, Stream
from listrec_jax.models.lire_plus.training_data import (
    TILE_SIZE,
    FriendIndex,
    ItemIndex,
    ListedItems,
    NeighborTable,
    RaggedRows,
    TrainingData,
)

SAMPLED_ITEM_COUNT = 10
# The chunk sizes of the ragged loops, in entries for each user of a microbatch.
FOLLOW_CHUNK_SIZE, ITEM_CHUNK_SIZE, TILE_CHUNK_SIZE = 1, 4, 2


class FollowSums(NamedTuple):
    """Sums over each user's n visible follows."""

    content: jax.Array  # [users, rank], Σ c_m / √n
    embeddings: jax.Array  # [users, dim], Σ e_m / √n
    signal_sums: list[jax.Array]  # [cells] for each signal of the follows, exp(φ) − 1
    is_context: jax.Array  # [cells], whether the candidate is in the user's context, visible or not


class UserItems(NamedTuple):
    """Each user's items, as a range of `values`."""

    values: jax.Array
    starts: jax.Array  # [users]
    counts: jax.Array  # [users]
    content: jax.Array  # [users, rank], c_u


class _ItemSums(NamedTuple):
    cells: list[jax.Array]  # [cells] for each signal, from the infrequent items
    frequent: jax.Array  # [signals, users, frequent items], the weights of each user's frequent items


def _get_context(data: TrainingData, users: MaskedUsers, entries: Entries) -> tuple[jax.Array, jax.Array]:
    """Returns the list of each context entry, and its pooling weight, which is 0 unless it is visible."""
    visible_counts = gather_rows(users.visible_counts, entries.rows).astype(jnp.float32)
    weights = jnp.where(entries.is_valid & (visible_counts > 0), lax.rsqrt(visible_counts), 0)
    return users.get_context_lists(data, entries.rows, entries.offsets), weights


def _find_neighbor_cells(
    table: NeighborTable, candidates: Candidates, rows: jax.Array, lists: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the cell of each neighbor of `lists`, and its similarity, or 0 if it is not a candidate."""
    cells, is_candidate = candidates.find_cells(rows[:, None], gather_rows(table.lists, lists))
    similarities = gather_rows(table.similarities, lists)
    if table.leave_one_out_similarities is not None:
        # The user's other follows are excluded from the softmax, so only targets need the adjustment.
        adjusted = gather_rows(table.leave_one_out_similarities, lists)
        similarities = jnp.where(gather_rows(candidates.is_target.ravel(), cells), adjusted, similarities)
    return cells, jnp.where(is_candidate, similarities, 0)


def _fold_context[T](update: Callable[[T, Entries], T], initial: T, users: MaskedUsers) -> T:
    """Applies `update` to all context entries of `users`."""
    return fold_entries(
        fuse_on_cpu(update), initial, users.context_counts, FOLLOW_CHUNK_SIZE * len(users.indices)
    )


def sum_follows(
    data: TrainingData, users: MaskedUsers, candidates: Candidates, list_embeddings: jax.Array
) -> FollowSums:
    """Pools each user's visible follows, and sums their similarities to the candidates."""
    user_count, cell_count = len(users.indices), candidates.is_target.size
    signal_count = sum(len(table.transforms) for table in data.neighbor_tables)

    def add_entries(sums: FollowSums, entries: Entries) -> FollowSums:
        lists, weights = _get_context(data, users, entries)
        context_cells, is_candidate = candidates.find_cells(entries.rows, lists)
        context_cells = jnp.where(entries.is_valid & is_candidate, context_cells, cell_count)
        signal_sums: list[jax.Array] = []
        for table in data.neighbor_tables:
            cells, similarities = _find_neighbor_cells(table, candidates, entries.rows, lists)
            for transform in table.transforms:
                terms = jnp.where(weights[:, None] > 0, transform(similarities), 0)
                signal_sums.append(add_at(sums.signal_sums[len(signal_sums)], cells, terms))
        return FollowSums(
            add_at(sums.content, entries.rows, weights[:, None] * gather_rows(data.list_content, lists)),
            add_at(sums.embeddings, entries.rows, weights[:, None] * gather_rows(list_embeddings, lists)),
            signal_sums,
            sums.is_context.at[context_cells].set(True, mode="drop"),
        )

    zeros = FollowSums(
        jnp.zeros((user_count, data.list_content.shape[1])),
        jnp.zeros((user_count, list_embeddings.shape[1])),
        [jnp.zeros(cell_count)] * signal_count,
        jnp.zeros(cell_count, bool),
    )
    return _fold_context(add_entries, zeros, users)


def add_pooling_gradient(
    table_gradient: jax.Array, data: TrainingData, users: MaskedUsers, pooled_gradient: jax.Array
) -> jax.Array:
    """Adds the gradient of the list embeddings, given that of `FollowSums.embeddings`.

    This is the transpose of the pooling. JAX cannot derive it, because the loop's length is dynamic.
    """
    user_count = len(users.indices)
    user_gradients = pooled_gradient.reshape(user_count, -1)

    def add_entries(gradient: jax.Array, entries: Entries) -> jax.Array:
        lists, weights = _get_context(data, users, entries)
        return add_at(gradient, lists, weights[:, None] * gather_rows(user_gradients, entries.rows))

    return _fold_context(add_entries, table_gradient, users)


def get_user_items(data: TrainingData, users: MaskedUsers) -> UserItems:
    """Returns the items that the users consumed or, in data without user_items, sampled substitutes."""
    if isinstance(data.items, ListedItems):
        return _sample_items(data, data.items, users)
    starts, counts = data.items.user_items.get_ranges(users.indices)
    directions = gather_rows(data.items.user_content, users.indices).astype(jnp.float32)
    counts = jnp.where((users.follow_counts > 0) & ~users.are_items_masked, counts, 0)
    directions = jnp.where(users.are_items_masked[:, None], 0, directions)
    return UserItems(data.items.user_items.values, starts, counts, normalize_vectors(directions))


def _sample_items(data: TrainingData, source: ListedItems, users: MaskedUsers) -> UserItems:
    """Gives each user with a masked history distinct items of their context lists."""
    rows, draws = jnp.arange(len(users.indices))[:, None], jnp.arange(SAMPLED_ITEM_COUNT)
    list_seeds = derive_seeds(users.seeds, Stream.SOURCE_LIST)[:, None]
    item_seeds = derive_seeds(users.seeds, Stream.SOURCE_ITEM)[:, None]
    offsets = sample_below(list_seeds, draws, users.context_counts[:, None])
    starts, lengths = source.list_items.get_ranges(users.get_context_lists(data, rows, offsets))
    items = gather_rows(source.list_items.values, starts + sample_below(item_seeds, draws, lengths))

    has_items = users.is_history_masked & ~users.are_items_masked & (users.context_counts > 0)
    is_repeat = ((items[:, :, None] == items[:, None, :]) & (draws[:, None] > draws)).any(axis=2)
    is_kept = has_items[:, None] & (lengths > 0) & ~is_repeat
    feature_sums = (gather_rows(source.item_features, items) * is_kept[:, :, None]).sum(axis=1)
    # Each user's kept items move to the front of their row.
    ranks = jnp.where(is_kept, jnp.cumsum(is_kept, axis=1) - 1, SAMPLED_ITEM_COUNT)
    packed = jnp.zeros_like(items).at[rows, ranks].set(items, mode="drop").ravel()
    content = normalize_vectors(feature_sums)
    return UserItems(packed, SAMPLED_ITEM_COUNT * rows[:, 0], is_kept.sum(axis=1), content)


def _find_covered_items(
    covering_lists: RaggedRows, users: MaskedUsers, candidates: Candidates, entries: Entries, pairs: jax.Array
) -> jax.Array:
    """Returns whether a visible follow has each of the items `entries`, which are the consumed `pairs`."""
    starts, counts = covering_lists.get_ranges(pairs)
    counts = jnp.where(entries.is_valid & (gather_rows(users.visible_counts, entries.rows) > 0), counts, 0)

    def add_lists(visible_counts: jax.Array, covers: Entries) -> jax.Array:
        lists = gather_rows(covering_lists.values, gather_rows(starts, covers.rows) + covers.offsets)
        cells, is_candidate = candidates.find_cells(gather_rows(entries.rows, covers.rows), lists)
        is_masked = is_candidate & gather_rows(candidates.is_target.ravel(), cells)
        return add_at(visible_counts, covers.rows, (covers.is_valid & ~is_masked).astype(jnp.int32))

    chunk_size = FOLLOW_CHUNK_SIZE * len(users.indices)
    return fold_entries(fuse_on_cpu(add_lists), jnp.zeros(len(counts), jnp.int32), counts, chunk_size) > 0


def _add_to_lists(
    cell_sums: list[jax.Array],
    source_lists: RaggedRows,
    sources: jax.Array,
    all_weights: list[jax.Array],
    entries: Entries,
    candidates: Candidates,
) -> list[jax.Array]:
    """Adds each entry's weight in each signal to its user's cells of the lists of its source."""
    starts, list_counts = source_lists.get_ranges(sources)

    def add_tiles(cell_sums: list[jax.Array], tiles: Entries) -> list[jax.Array]:
        tile_entries = tiles.rows[:, None]
        offsets = TILE_SIZE * tiles.offsets[:, None] + jnp.arange(TILE_SIZE)
        lists = gather_rows(source_lists.values, gather_rows(starts, tile_entries) + offsets)
        cells, is_candidate = candidates.find_cells(gather_rows(entries.rows, tile_entries), lists)
        is_valid = tiles.is_valid[:, None] & (offsets < gather_rows(list_counts, tile_entries)) & is_candidate
        return [
            add_at(totals, cells, gather_rows(weights, tile_entries) * is_valid)
            for totals, weights in zip(cell_sums, all_weights, strict=True)
        ]

    tile_counts = lax.div(list_counts + TILE_SIZE - 1, TILE_SIZE) * entries.is_valid
    chunk_size = TILE_CHUNK_SIZE * math.prod(candidates.is_target.shape[:2])
    return fold_entries(fuse_on_cpu(add_tiles), cell_sums, tile_counts, chunk_size)


def sum_friend_signals(index: FriendIndex, users: MaskedUsers, candidates: Candidates) -> list[jax.Array]:
    """Returns exp(φ) − 1 of each friend signal, as [cells]."""
    starts, counts = index.friends.get_ranges(users.indices)
    counts = jnp.where(users.follow_counts > 0, counts, 0)

    def add_friends(sums: list[jax.Array], entries: Entries) -> list[jax.Array]:
        friends = gather_rows(index.friends.values, gather_rows(starts, entries.rows) + entries.offsets)
        return _add_to_lists(sums, index.lists, friends, [jnp.ones(len(friends))], entries, candidates)

    zeros = [jnp.zeros(candidates.is_target.size)]
    (follower_counts,) = fold_entries(add_friends, zeros, counts, ITEM_CHUNK_SIZE * len(counts))
    follower_counts = follower_counts.reshape(len(counts), -1)
    return [(follower_counts * signal.compute_terms(counts[:, None])).ravel() for signal in index.signals]


def sum_item_signals(
    index: ItemIndex, users: MaskedUsers, user_items: UserItems, candidates: Candidates
) -> list[jax.Array]:
    """Returns exp(φ) − 1 of each item signal, as [cells]."""
    user_count, frequent_count = len(user_items.counts), index.frequent_items.shape[1]

    def add_items(sums: _ItemSums, entries: Entries) -> _ItemSums:
        pairs = gather_rows(user_items.starts, entries.rows) + entries.offsets
        items, is_uncovered = gather_rows(user_items.values, pairs), entries.is_valid
        if index.covering_lists is not None:
            is_uncovered &= ~_find_covered_items(index.covering_lists, users, candidates, entries, pairs)
        all_weights = [
            gather_rows(weights, items) * (is_uncovered if is_uncovered_only else entries.is_valid)
            for weights, is_uncovered_only in zip(index.weights, index.is_uncovered_only, strict=True)
        ]
        columns = gather_rows(index.frequent_columns, items)
        return _ItemSums(
            _add_to_lists(sums.cells, index.lists, items, all_weights, entries, candidates),
            sums.frequent.at[:, entries.rows, columns].add(jnp.stack(all_weights), mode="drop"),
        )

    signal_count = len(index.weights)
    zeros = _ItemSums(
        [jnp.zeros(candidates.is_target.size)] * signal_count,
        jnp.zeros((signal_count, user_count, frequent_count)),
    )
    sums = fold_entries(add_items, zeros, user_items.counts, ITEM_CHUNK_SIZE * user_count)
    frequent_items = gather_rows(index.frequent_items, candidates.lists).astype(jnp.float32)
    all_weights = sums.frequent.reshape(signal_count, len(candidates.lists), -1, frequent_count)
    return [
        cell_sums + multiply_matrices(weights, frequent_items.mT).ravel()
        for cell_sums, weights in zip(sums.cells, all_weights, strict=True)
    ]
