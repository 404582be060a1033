"""The arrays from which a device builds Lire+ batches. They are constant during training.

Every axis over users, lists or items is padded, so that tonight's data reuses last night's compiled code.
"""

from typing import Self, cast

import jax
import numpy as np
from flax import struct
from scipy.sparse import csr_array

from listrec_jax._internal import arrays, csr, parallel
from listrec_jax.data.interactions import Feedback
from listrec_jax.models.lire_plus import features
from listrec_jax.models.lire_plus.signal_index import NeighborIndex, SignalIndex, find_covered_entries
from listrec_jax.models.lire_plus.state import LirePlusFeatures
from listrec_jax.nn import FriendSignal, Transform
from listrec_jax.types import Array

MIN_ENTRY_CAPACITY = 2**20
TILE_SIZE = 8  # Consecutive entries of a ragged row that are read as one slice.
MIN_FREQUENT_ITEMS, MAX_FREQUENT_ITEMS = 32, 1024
DENSE_COLUMN_COST = 4  # One column of the frequent items' product costs as much as this many sparse terms.


@struct.dataclass
class RaggedRows:
    """The indices of a CSR array."""

    starts: jax.Array  # [rows + 1]
    values: jax.Array  # [capacity]

    @classmethod
    def from_csr(cls, matrix: csr_array) -> Self:
        capacity = arrays.round_up_to_bucket(matrix.nnz + TILE_SIZE, MIN_ENTRY_CAPACITY)
        return cls(
            _pad_to_devices(matrix.indptr.astype(np.int32)),
            _to_devices(_pad_indices(matrix.indices, capacity)),
        )

    def get_ranges(self, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the first position in `values` and the length of each of `rows`."""
        starts = arrays.gather_rows(self.starts, rows)
        return starts, arrays.gather_rows(self.starts, rows + 1) - starts


@struct.dataclass
class Population:
    """The nonzero rows or columns of the follows, in a fixed random order."""

    members: jax.Array  # [rows or columns], of which the first `count` are valid
    count: jax.Array

    @classmethod
    def from_counts(cls, follow_counts: np.ndarray) -> Self:
        members = np.random.default_rng(0).permutation(np.flatnonzero(follow_counts))
        return cls(
            _pad_to_devices(_pad_indices(members, len(follow_counts))),
            _to_devices(np.array(len(members), np.int32)),
        )


@struct.dataclass
class NeighborTable:
    """Each list's neighbors, padded with similarities of 0."""

    lists: jax.Array  # [lists, width]
    similarities: jax.Array  # [lists, width]
    leave_one_out_similarities: jax.Array | None  # [lists, width], for a user who follows both lists
    transforms: tuple[Transform, ...] = struct.field(pytree_node=False)

    @classmethod
    def from_index(cls, index: NeighborIndex) -> Self:
        neighbors, lists = index.neighbors, np.arange(index.data.list_count)
        max_count = max(min(index.signal.neighbor_count, len(lists)), int(csr.count_per_row(neighbors).max()))
        width = max_count + -max_count % arrays.VECTOR_WIDTH  # Such rows are gathered much faster.

        def pad_rows(values: np.ndarray) -> jax.Array:
            return _pad_to_devices(csr.to_padded(neighbors, values, width, 0))

        similarities, leave_one_out = neighbors.data, None
        if index.follower_scale is not None:
            similarities = index.subtract_own_follows(neighbors, lists, np.arange(0))
            leave_one_out = pad_rows(index.subtract_own_follows(neighbors, lists, np.arange(neighbors.nnz)))
        neighbor_lists = pad_rows(neighbors.indices.astype(np.int32))
        return cls(neighbor_lists, pad_rows(similarities), leave_one_out, tuple(index.signal.transforms))


@struct.dataclass
class ItemIndex:
    """The lists that contain each item. Items with many consumers and lists form a dense matrix instead."""

    weights: jax.Array  # [item signals, items], as `SignalIndex.item_weights`
    lists: RaggedRows  # [items], empty for a frequent item
    frequent_columns: jax.Array  # [items], the item's column in `frequent_items`, or past the last column
    frequent_items: jax.Array  # [lists, frequent items], whether the list contains the item
    covering_lists: RaggedRows | None  # For each consumed pair, the user's lists that have the item.
    is_uncovered_only: tuple[bool, ...] = struct.field(pytree_node=False)  # [item signals]


@struct.dataclass
class ConsumedItems:
    """The source of users' items in data with user_items."""

    user_items: RaggedRows
    user_content: jax.Array  # [users, rank] int8, proportional to c_u


@struct.dataclass
class ListedItems:
    """The source of users' items in data without user_items, where they are sampled through the lists."""

    list_items: RaggedRows
    item_features: jax.Array  # [items, rank]


@struct.dataclass
class FriendIndex:
    friends: RaggedRows  # [users] people
    lists: RaggedRows  # [people]
    signals: tuple[FriendSignal, ...] = struct.field(pytree_node=False)


@struct.dataclass
class UserAttributes:
    """Each user's attribute features, padded with weights of 0."""

    indices: jax.Array  # [users, width]
    weights: jax.Array  # [users, width]


@struct.dataclass
class TrainingData:
    """All constant inputs of a round, replicated on every device."""

    active_users: Population
    followed_lists: Population  # A list without followers may be new, so it is never a negative.
    follows: RaggedRows
    items: ConsumedItems | ListedItems
    list_content: jax.Array  # [lists, rank]
    list_statistics: jax.Array  # [lists, list statistics]
    item_index: ItemIndex | None  # None if there is no item signal.
    neighbor_tables: list[NeighborTable]
    friend_index: FriendIndex | None
    attributes: UserAttributes | None

    @property
    def needs_followers(self) -> np.ndarray:
        """[signals] whether a list without followers lacks the signal."""
        item_flags = [] if self.item_index is None else [False] * len(self.item_index.weights)
        list_flags = [
            table.leave_one_out_similarities is not None
            for table in self.neighbor_tables
            for _ in table.transforms
        ]
        friend_flags = [] if self.friend_index is None else [True] * len(self.friend_index.signals)
        return np.array(item_flags + list_flags + friend_flags, bool)


def build_training_data(index: SignalIndex, state_features: LirePlusFeatures) -> TrainingData:
    data, item_features = index.data, state_features.item_features
    list_inputs = features.compute_list_inputs(data, state_features)
    profiles, encoder = data.get_profiles(np.arange(data.user_count)), state_features.attribute_encoder
    items: ConsumedItems | ListedItems
    if data.consumed.nnz:
        items = ConsumedItems(RaggedRows.from_csr(data.consumed), _quantize_user_content(data, item_features))
    else:
        items = ListedItems(RaggedRows.from_csr(data.list_items), _pad_to_devices(item_features))
    return TrainingData(
        active_users=Population.from_counts(csr.count_per_row(data.follows)),
        followed_lists=Population.from_counts(csr.count_per_column(data.follows)),
        follows=RaggedRows.from_csr(data.follows),
        items=items,
        list_content=_pad_to_devices(list_inputs.content),
        list_statistics=_pad_to_devices(list_inputs.statistics),
        item_index=_build_item_index(index) if index.item_signals else None,
        neighbor_tables=list(map(NeighborTable.from_index, index.neighbor_indexes)),
        friend_index=_build_friend_index(index, profiles.friends),
        attributes=None
        if encoder is None
        else _pad_attributes(encoder.encode_attributes(profiles.attributes, data.user_count)),
    )


def _build_friend_index(index: SignalIndex, friends: csr_array | None) -> FriendIndex | None:
    if friends is None or not index.friend_signals:
        return None
    return FriendIndex(
        RaggedRows.from_csr(friends),
        RaggedRows.from_csr(index.data.people_lists),
        tuple(index.friend_signals),
    )


def _pad_attributes(features: csr_array) -> UserAttributes:
    width = max(int(csr.count_per_row(features).max()), 1)
    return UserAttributes(
        *(
            _pad_to_devices(csr.to_padded(features, values, width, 0))
            for values in (features.indices, features.data)
        )
    )


def _to_devices(array: Array) -> jax.Array:
    """Replicates one array at a time, so that its host copy can be freed before the next is built."""
    return cast(jax.Array, parallel.replicate_tree(array))


def _pad_to_devices(array: Array, axis: int = 0) -> jax.Array:
    return _to_devices(arrays.pad_to_bucket(np.asarray(array), axis))


def _pad_indices(indices: np.ndarray, length: int) -> np.ndarray:
    return np.pad(indices.astype(np.int32, copy=False), (0, length - len(indices)))


def _quantize_user_content(data: Feedback, item_features: np.ndarray) -> jax.Array:
    """Returns the direction of each user's content vector in int8, a quarter of the size of float32."""

    def quantize_block(block: slice) -> np.ndarray:
        sums = data.consumed[block] @ item_features
        sums *= np.iinfo(np.int8).max / np.maximum(np.abs(sums).max(axis=1, keepdims=True), 1e-12)
        return np.rint(sums, out=sums)

    shape = data.user_count, item_features.shape[1]
    return _pad_to_devices(parallel.compute_row_blocks(quantize_block, shape, np.int8))


def _find_covering_lists(data: Feedback) -> RaggedRows:
    def build_rows(users: slice) -> csr_array:
        items = data.consumed[users]
        entries, lists = find_covered_entries(items, data.follows[users], data.list_items)
        return csr.from_pairs(entries, lists, (items.nnz, data.list_count))

    covering = csr.build_in_blocks(build_rows, data.follows @ data.list_lengths, budget=2**20)
    # There is a row for each consumed pair, so the row count uses the bucket size of the pairs.
    row_capacity = arrays.round_up_to_bucket(data.consumed.nnz, MIN_ENTRY_CAPACITY)
    return RaggedRows.from_csr(csr.resize_csr(covering, row_capacity, data.list_count))


def _build_item_index(index: SignalIndex) -> ItemIndex:
    data, item_lists = index.data, index.data.item_lists
    is_uncovered_only = tuple(signal.is_uncovered_only for signal in index.item_signals)
    list_counts = csr.count_per_row(item_lists)
    terms_per_user = list_counts * (data.item_counts[0] / data.user_count)
    expensive_count = min(int(np.count_nonzero(terms_per_user > DENSE_COLUMN_COST)), MAX_FREQUENT_ITEMS)
    column_count = arrays.round_up_to_bucket(expensive_count, MIN_FREQUENT_ITEMS)
    frequent = np.lexsort((list_counts, terms_per_user))[-column_count:]

    columns = np.full(data.item_count, column_count, np.int32)
    columns[frequent] = np.arange(len(frequent))
    frequent_items = np.zeros((data.list_count, column_count), bool)
    frequent_items[:, : len(frequent)] = item_lists[frequent].astype(bool).toarray().T
    infrequent_lists = csr.filter_entries(
        item_lists, csr.repeat_per_entry(item_lists, columns == column_count)
    )
    return ItemIndex(
        _pad_to_devices(index.item_weights, axis=1),
        RaggedRows.from_csr(infrequent_lists),
        _pad_to_devices(columns),
        _pad_to_devices(frequent_items),
        _find_covering_lists(data) if any(is_uncovered_only) and data.consumed.nnz else None,
        is_uncovered_only,
    )
