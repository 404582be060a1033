"""Samples the users, targets and softmax candidates of a Lire+ batch, inside `jit`."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from listrec_jax._internal.arrays import gather_rows
from listrec_jax._internal.hashing import Permutation, derive_seeds, sample_uniform
from listrec_jax.models.lire_plus.layout import BatchLayout
from listrec_jax.models.lire_plus.ragged import expand_ranges
from listrec_jax.models.lire_plus.training_data import ConsumedItems, Population, TrainingData
from listrec_jax.types import Array, Scalar


class Stream(enum.IntEnum):
    """The counters that derive independent random values from the seed of a round, a group or a user."""

    EPOCH, GROUP, USER = range(3)
    NEGATIVE_ORDER, COLUMN_ORDER = range(3, 5)
    FOLLOW_ORDER, MASK_RATE, MASK_ROUNDING, MASK_HISTORY = range(5, 9)
    SOURCE_LIST, SOURCE_ITEM, CONTENT_DROPOUT, USER_DROPOUT = range(9, 13)
    MASK_USER = 13


class MaskRates(NamedTuple):
    follows: Scalar  # The mean fraction of a user's follows that are targets.
    histories: Scalar  # The fraction of users who are encoded from their items alone.
    users: Scalar  # The fraction of those with a profile who are encoded from that alone.


class MaskedUsers(NamedTuple):
    """The users of some groups. Each field is flat, with one element for each user.

    The first `target_counts` of a user's follows, in the order `follow_order`, are the targets. The others
    are the context, which is visible to the model unless `is_history_masked`.
    """

    indices: jax.Array
    seeds: jax.Array
    follow_starts: jax.Array
    follow_counts: jax.Array  # 0 in a padding group
    follow_order: Permutation
    target_counts: jax.Array
    is_history_masked: jax.Array
    are_items_masked: jax.Array  # It implies `is_history_masked`.

    @property
    def context_counts(self) -> jax.Array:
        return self.follow_counts - self.target_counts

    @property
    def visible_counts(self) -> jax.Array:
        return jnp.where(self.is_history_masked, 0, self.context_counts)

    def get_follows(self, data: TrainingData, rows: jax.Array, ranks: jax.Array) -> jax.Array:
        """Returns the lists at `ranks` in the follow order of the users at `rows`."""
        order = Permutation(*(gather_rows(field, rows) for field in self.follow_order))
        positions = gather_rows(self.follow_starts, rows) + order.map_indices(ranks)
        return gather_rows(data.follows.values, positions)

    def get_context_lists(self, data: TrainingData, rows: jax.Array, offsets: jax.Array) -> jax.Array:
        """Returns the lists at `offsets` in the context of the users at `rows`."""
        return self.get_follows(data, rows, gather_rows(self.target_counts, rows) + offsets)


class Candidates(NamedTuple):
    """The lists in the softmax of each group. A cell is the flat index of a (user, candidate) pair."""

    lists: jax.Array  # [groups, candidates]
    is_valid: jax.Array  # [groups, candidates], False if too few lists have followers to fill the column
    log_correction: jax.Array  # [groups, candidates], the log of the inverse sampling probability
    columns: jax.Array  # [groups, all lists], a candidate's column, or any column plus the number of columns
    is_target: jax.Array  # [groups, users, candidates]

    def find_cells(self, rows: jax.Array, lists: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the cell of each pair of `rows` and `lists`, and whether the list is a candidate.

        Other lists get cells that are spread over the user's row. Adding zeros to those is faster than a
        branch on a CPU, and avoids contention for one spare cell on a GPU.
        """
        group_count, group_size, width = self.is_target.shape
        groups = lax.div(rows, group_size) if group_count > 1 else 0
        columns = gather_rows(self.columns.ravel(), groups * self.columns.shape[1] + lists)
        is_candidate = columns < width
        return rows * width + jnp.where(is_candidate, columns, columns - width), is_candidate


def sample_groups(
    data: TrainingData, layout: BatchLayout, rates: MaskRates, seed: Array, step: Array, groups: jax.Array
) -> tuple[MaskedUsers, Candidates]:
    """Samples the `groups` of one step. An index past the last group gives a padding group, without follows.

    A group's sample depends only on `seed`, `step` and its index, and so not on the number of devices.
    """
    group_numbers = step * layout.group_count + groups
    positions = (group_numbers[:, None] * layout.group_size + jnp.arange(layout.group_size)).ravel()
    user_indices = _sample_users(data.active_users, seed, positions)
    user_seeds = derive_seeds(derive_seeds(seed, Stream.USER), positions)
    is_padding = jnp.repeat(groups >= layout.group_count, layout.group_size)
    users = _mask_follows(data, layout, rates, user_indices, user_seeds, is_padding)

    group_seeds = derive_seeds(derive_seeds(seed, Stream.GROUP), group_numbers)
    first_rows = layout.group_size * jnp.arange(len(groups))
    target_counts = users.target_counts.reshape(-1, layout.group_size)
    sample_candidates = jax.vmap(lambda *group: _sample_candidates(data, layout, users, *group))
    return users, sample_candidates(group_seeds, first_rows, target_counts)


def _sample_users(population: Population, seed: Array, positions: jax.Array) -> jax.Array:
    """Returns the users at `positions` in an endless sequence of shuffled epochs."""
    epochs, offsets = lax.div(positions, population.count), lax.rem(positions, population.count)
    order = Permutation.from_seed(derive_seeds(derive_seeds(seed, Stream.EPOCH), epochs), population.count)
    return gather_rows(population.members, order.map_indices(offsets))


def _mask_follows(
    data: TrainingData,
    layout: BatchLayout,
    rates: MaskRates,
    user_indices: jax.Array,
    seeds: jax.Array,
    is_padding: jax.Array,
) -> MaskedUsers:
    """Divides each user's follows into at least one target and a context.

    With user_items, all follows of a user with a masked history are targets. Without, that user keeps a
    context, from which their items are sampled.
    """
    starts, counts = data.follows.get_ranges(user_indices)
    counts = jnp.where(is_padding, 0, counts)
    user_rates = 2 * rates.follows * sample_uniform(seeds, Stream.MASK_RATE)
    target_counts = (user_rates * counts + sample_uniform(seeds, Stream.MASK_ROUNDING)).astype(jnp.int32)
    is_history_masked = sample_uniform(seeds, Stream.MASK_HISTORY) < rates.histories
    if isinstance(data.items, ConsumedItems):
        is_history_masked &= data.items.user_items.get_ranges(user_indices)[1] > 0
        target_counts = jnp.where(is_history_masked, counts, target_counts)
    are_items_masked = _has_profile(data, user_indices) & (
        sample_uniform(seeds, Stream.MASK_USER) < rates.users
    )
    is_history_masked |= are_items_masked
    target_counts = jnp.where(are_items_masked, counts, target_counts)

    # Every target must be a candidate. A group with too many masks fewer lists, but keeps one for each user.
    extra_counts = jnp.maximum(jnp.minimum(target_counts, counts) - 1, 0).reshape(-1, layout.group_size)
    extra_capacity = layout.target_capacity - layout.group_size
    kept_fraction = jnp.minimum(extra_capacity / jnp.maximum(extra_counts.sum(axis=1, keepdims=True), 1), 1)
    target_counts = jnp.minimum(1 + (extra_counts * kept_fraction).astype(jnp.int32).ravel(), counts)

    order = Permutation.from_seed(derive_seeds(seeds, Stream.FOLLOW_ORDER), counts)
    return MaskedUsers(
        user_indices, seeds, starts, counts, order, target_counts, is_history_masked, are_items_masked
    )


def _has_profile(data: TrainingData, user_indices: jax.Array) -> jax.Array:
    has_profile = jnp.zeros(len(user_indices), bool)
    if data.friend_index is not None:
        has_profile |= data.friend_index.friends.get_ranges(user_indices)[1] > 0
    if data.attributes is not None:
        has_profile |= gather_rows(data.attributes.weights, user_indices).any(axis=1)
    return has_profile


def _sample_candidates(
    data: TrainingData,
    layout: BatchLayout,
    users: MaskedUsers,
    seed: jax.Array,
    first_row: jax.Array,
    target_counts: jax.Array,
) -> Candidates:
    """Returns the targets of one group and a uniform sample of the other followed lists."""
    width, capacity = layout.candidate_count, layout.target_capacity
    population, list_count = data.followed_lists, len(data.list_content)
    targets = expand_ranges(target_counts, capacity)
    target_lists = users.get_follows(data, first_row + targets.rows, targets.offsets)
    negative_order = Permutation.from_seed(derive_seeds(seed, Stream.NEGATIVE_ORDER), population.count)
    negative_lists = gather_rows(population.members, negative_order.map_indices(jnp.arange(width)))
    proposals = jnp.concatenate([jnp.where(targets.is_valid, target_lists, list_count), negative_lists])

    # The first `width` distinct proposals are the candidates.
    positions = jnp.arange(len(proposals))
    first_positions = jnp.full(list_count, len(proposals)).at[proposals].min(positions, mode="drop")
    is_first = first_positions.at[proposals].get(mode="clip") == positions
    ranks = jnp.cumsum(is_first) - 1
    distinct_target_count = ranks[capacity - 1] + 1
    negative_weight = (population.count - distinct_target_count) / jnp.maximum(
        width - distinct_target_count, 1
    )

    # The columns are shuffled, so that any fixed range of them is a uniform sample of the candidates.
    column_order = Permutation.from_seed(derive_seeds(seed, Stream.COLUMN_ORDER), width)
    proposal_columns = jnp.where(is_first & (ranks < width), column_order.map_indices(ranks), 2 * width)
    column_positions = jnp.full(width, -1).at[proposal_columns].set(positions, mode="drop")
    spare_columns = width + lax.rem(jnp.arange(list_count), width)
    columns = spare_columns.at[proposals].min(proposal_columns, mode="drop")
    target_columns = jnp.where(targets.is_valid, gather_rows(columns, target_lists), width)
    is_target = jnp.zeros((layout.group_size, width), bool)
    return Candidates(
        lists=jnp.where(column_positions >= 0, proposals[column_positions], 0),
        is_valid=column_positions >= 0,
        log_correction=jnp.where(column_positions >= capacity, jnp.log(jnp.maximum(negative_weight, 1)), 0),
        columns=columns,
        is_target=is_target.at[targets.rows, target_columns].set(True, mode="drop"),
    )
