"""Exact greedy selection from sparse weights, which runs the dense kernel on a few candidates at a time.

A round takes each user's lists of largest gain as candidates. Gains never increase, so a selection is the
true greedy one as long as it beats the gain that the best omitted list had at the start of the round. A user
for whom that fails continues in another round, so the number of candidates never changes a result.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import arrays, csr, parallel
from listrec_jax._internal.resources import check_memory
from listrec_jax.coverage.credit import CreditRule
from listrec_jax.coverage.greedy import ConcaveTerms, GreedyInputs, GreedyResult, append_indices, run_greedy
from listrec_jax.retrieval.scores import PADDING_INDEX

MIN_CANDIDATE_COUNT = 64
DEVICE_BLOCK_CELLS = 2**19  # For each dispatch, so that the weights stay in cache through all steps.


type PriorityFunction = Callable[[int], np.ndarray]
"""Maps a user's row to [lists] values, of which the highest comes first."""


class ItemTerms(NamedTuple):
    """Concave terms of the objective, in which a list's amount is Σ over its items of weight · amount."""

    amounts: np.ndarray  # [item rows, terms] whole numbers, so that the sums are exact
    coefficients: np.ndarray  # [users, terms] float32


@dataclasses.dataclass(frozen=True)
class _PendingUsers:
    """The users whose selection continues. An item row is one relevant item of one user."""

    users: np.ndarray  # [pending] indices into the result
    row_starts: np.ndarray  # [pending + 1] the first item row of each user
    weights: csr_array  # [item rows, lists] int32
    item_state: np.ndarray  # [item rows]

    @functools.cached_property
    def row_users(self) -> np.ndarray:
        """[item rows] indices into `users`."""
        return np.repeat(np.arange(len(self.users)), np.diff(self.row_starts))

    @functools.cached_property
    def entry_counts(self) -> np.ndarray:
        """[pending] the number of weights of each user."""
        return np.diff(self.weights.indptr[self.row_starts])

    def sum_by_list(self, values: np.ndarray) -> np.ndarray:
        """Returns [pending, lists]: `values`, one for each weight, summed over each user's items."""
        # `toarray` sums the entries that repeat a list, far faster than a sparse product would.
        return csr.build_csr(self.entry_counts, self.weights.indices, self.weights.shape[1], values).toarray()

    def compute_credits(self, rule: CreditRule) -> np.ndarray:
        """Returns the credit of each weight."""
        item_state = csr.repeat_per_entry(self.weights, self.item_state)
        return np.asarray(rule.compute_credit(self.weights.data, item_state))

    def keep_users(self, is_kept: np.ndarray, rule: CreditRule) -> Self:
        """Returns the users for which `is_kept`, without the weights that can no longer affect a gain."""
        weights = self.weights
        if not rule.updates_without_credit:
            weights = csr.filter_entries(weights, self.compute_credits(rule) > 0)
        rows = np.flatnonzero(is_kept[self.row_users])
        row_starts = np.concatenate([[0], np.cumsum(np.diff(self.row_starts)[is_kept])])
        return type(self)(self.users[is_kept], row_starts, weights[rows], self.item_state[rows])


class _Candidates(NamedTuple):
    """The lists of one round. All arrays are [pending, width]."""

    by_gain: np.ndarray  # in descending order of gain, then PADDING_INDEX
    lists: np.ndarray  # the same in ascending order of index, so that ties resolve as among all lists
    thresholds: np.ndarray  # the gain that each of `lists` must exceed to beat every omitted list
    is_complete: np.ndarray  # [pending] True if no omitted list has a positive gain


def _find_candidates(gains: np.ndarray, width: int) -> _Candidates:
    """Returns the `width` lists of largest positive gain in each row of `gains` [pending, lists]."""
    user_count, list_count = gains.shape
    # The `width` largest maxima of disjoint sets of lists bound the candidates' gains from below.
    lower_bounds = np.ones((user_count, 1), np.int32)
    set_count = 4 * width
    if list_count >= set_count:
        sets = gains[:, : list_count - list_count % set_count].reshape(user_count, -1, set_count)
        lower_bounds = np.maximum(np.partition(sets.max(axis=1), -width)[:, -width, None], 1)
    cells = np.flatnonzero(gains >= lower_bounds)
    counts = np.diff(np.searchsorted(cells, np.arange(user_count + 1) * list_count))
    top = csr.select_top_per_row(
        csr.build_csr(counts, cells % list_count, list_count, gains.take(cells)), width
    )

    by_gain = csr.to_padded(top, top.indices, width, PADDING_INDEX)
    smallest_gains = csr.to_padded(top, top.data, width, 0)[:, -1:]
    lists = np.sort(by_gain, axis=1)
    # An omitted list that ties with the last candidate has a higher index than it.
    wins_ties = lists <= by_gain[:, -1:]
    thresholds = (smallest_gains - wins_ties).clip(min=0)
    return _Candidates(by_gain, lists, thresholds, smallest_gains[:, 0] == 0)


def _gather_candidate_weights(pending: _PendingUsers, lists: np.ndarray) -> csr_array:
    """Returns [item rows, width]: the weights in each user's `lists` [pending, width]."""
    user_count, width = lists.shape
    list_count = pending.weights.shape[1]
    users, columns = np.nonzero(lists != PADDING_INDEX)
    column_numbers = np.zeros((user_count, list_count), np.min_scalar_type(width))  # 0 for other lists
    column_numbers[users, lists[users, columns]] = columns + 1

    cells = np.repeat(np.arange(user_count) * list_count, pending.entry_counts)
    cells += pending.weights.indices
    entry_numbers = column_numbers.take(cells)
    entries = np.flatnonzero(entry_numbers > 0)
    counts = np.diff(np.searchsorted(entries, pending.weights.indptr))
    return csr.build_csr(counts, entry_numbers[entries] - 1, width, pending.weights.data[entries])


def _sum_term_amounts(terms: ItemTerms, weights: csr_array, row_users: np.ndarray) -> ConcaveTerms:
    """Returns each candidate's amount of each term. `weights` is [item rows, width]."""
    user_count, width = len(terms.coefficients), weights.shape[1]
    columns = csr.repeat_per_entry(weights, row_users) * width + weights.indices
    by_candidate = csr.build_csr(csr.count_per_row(weights), columns, user_count * width, weights.data)
    amounts = (by_candidate.T @ terms.amounts.astype(np.float64)).reshape(user_count, width, -1)
    return ConcaveTerms(amounts.mT.astype(np.float32, order="C"), terms.coefficients)


def _run_greedy_on_block(_: None, inputs: GreedyInputs, *, rule: CreditRule, step_count: int) -> GreedyResult:
    return run_greedy(inputs, rule=rule, step_count=step_count)


def _dispatch_greedy(inputs: GreedyInputs, rule: CreditRule, k: int) -> GreedyResult:
    """Runs the kernel on the devices if the job is large enough, and in NumPy otherwise."""
    if not parallel.should_use_device(inputs.weights.size):
        return run_greedy(inputs, rule=rule, step_count=int(inputs.step_limits.max()))
    block_size = max(1, DEVICE_BLOCK_CELLS // inputs.weights[0].size)
    step_count = arrays.round_up_to_bucket(k, 10)
    return parallel.map_rows(
        _run_greedy_on_block, None, inputs, block_size=block_size, rule=rule, step_count=step_count
    )


def _run_round(
    pending: _PendingUsers,
    candidates: _Candidates,
    step_limits: np.ndarray,
    *,
    rule: CreditRule,
    k: int,
    terms: ItemTerms | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the selected columns of `candidates.lists` and their gains, and updates `pending.item_state`.

    Only an item that several candidates contain needs a row of the dense matrix. The credit of any other
    item is fixed until its one candidate is selected.
    """
    user_count, width = candidates.lists.shape
    weights = _gather_candidate_weights(pending, candidates.lists)
    candidate_counts = csr.count_per_row(weights)

    exclusive_rows = np.flatnonzero(candidate_counts == 1)
    exclusive_weights = weights.data[weights.indptr[exclusive_rows]]
    exclusive_cells = (
        pending.row_users[exclusive_rows] * width + weights.indices[weights.indptr[exclusive_rows]]
    )
    exclusive_state = pending.item_state[exclusive_rows]
    fixed_gains = np.zeros(user_count * width, np.int32)
    np.add.at(fixed_gains, exclusive_cells, rule.compute_credit(exclusive_weights, exclusive_state))

    shared_rows = np.flatnonzero(candidate_counts > 1)
    shared_users = pending.row_users[shared_rows]
    shared_offsets = np.arange(len(shared_rows)) - np.searchsorted(shared_users, shared_users)
    height = arrays.round_up_to_bucket(int(shared_offsets.max(initial=0)) + 1)
    check_memory(12 * user_count * height * width, f"covering {height:,} items with {width:,} lists")
    dense_weights = np.zeros((user_count, height, width), np.int32)
    is_shared = csr.repeat_per_entry(weights, candidate_counts > 1)
    row_cells = np.repeat((shared_users * height + shared_offsets) * width, candidate_counts[shared_rows])
    dense_weights.put(row_cells + weights.indices[is_shared], weights.data[is_shared])
    dense_state = np.zeros((user_count, height), pending.item_state.dtype)
    dense_state[shared_users, shared_offsets] = pending.item_state[shared_rows]

    inputs = GreedyInputs(
        weights=dense_weights,
        item_state=dense_state,
        fixed_gains=fixed_gains.reshape(user_count, width),
        is_available=candidates.lists != PADDING_INDEX,
        thresholds=candidates.thresholds,
        step_limits=step_limits,
        concave_terms=None if terms is None else _sum_term_amounts(terms, weights, pending.row_users),
    )
    result = _dispatch_greedy(inputs, rule, k)

    is_selected = np.zeros((user_count, width), bool)
    users, steps = np.nonzero(result.indices != PADDING_INDEX)
    is_selected[users, result.indices[users, steps]] = True
    selected_weights = exclusive_weights * is_selected.take(exclusive_cells)
    pending.item_state[exclusive_rows] = rule.update_state(selected_weights, exclusive_state)
    pending.item_state[shared_rows] = result.item_state[shared_users, shared_offsets]
    return np.asarray(result.indices), np.asarray(result.gains)


def _fill_remaining_ranks(
    selected: np.ndarray,
    by_weight: np.ndarray,
    is_available: np.ndarray,
    get_priorities: PriorityFunction | None,
) -> np.ndarray:
    """Returns `selected` [users, k], then the available lists of `by_weight`, then others by priority."""
    users = np.arange(len(selected))[:, None]
    available_by_weight = np.where(is_available[users, by_weight], by_weight, PADDING_INDEX)
    selected = np.asarray(append_indices(selected, available_by_weight))
    for user in np.flatnonzero(selected[:, -1] == PADDING_INDEX):
        row = selected[user]
        count = np.count_nonzero(row != PADDING_INDEX)
        is_available[user, row[:count]] = False
        others = np.flatnonzero(is_available[user])
        if get_priorities is not None:
            others = others[np.argsort(-get_priorities(int(user))[others], kind="stable")]
        others = others[: len(row) - count]
        row[count : count + len(others)] = others
    return selected


def select_from_sparse_weights(
    weights: csr_array,
    item_counts: np.ndarray,
    is_eligible: np.ndarray,
    k: int,
    rule: CreditRule,
    terms: ItemTerms | None = None,
    get_priorities: PriorityFunction | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns what `select_lists` returns for each user's weights, as indices and gains [users, k].

    Args:
        weights: [item rows, lists] int32, with the rows of each user's relevant items in turn.
        item_counts: [users] the number of rows of each user.
        is_eligible: [users, lists] bool.
        k: The number of lists to select.
        rule: The credit rule.
        terms: Further terms of the objective. They have no bound, so they turn pruning off.
        get_priorities: Orders the lists without any weight. By default they are in order of index.
    """
    user_count = len(item_counts)
    selected = np.full((user_count, k), PADDING_INDEX, np.int32)
    selected_gains = np.zeros((user_count, k), np.int32)
    selected_counts = np.zeros(user_count, np.int32)
    is_available = is_eligible.copy()
    row_starts = np.concatenate([[0], np.cumsum(item_counts)])
    item_state = np.asarray(rule.init_state(np.empty(weights.shape[0], np.int32)))
    pending = _PendingUsers(np.arange(user_count), row_starts, weights, item_state)
    by_weight = None
    while True:
        credits = weights.data if by_weight is None else pending.compute_credits(rule)
        gains = pending.sum_by_list(credits)
        gains *= is_available[pending.users]
        min_width = 0 if terms is None else np.count_nonzero(gains, axis=1).max() + 1
        candidates = _find_candidates(
            gains, arrays.round_up_to_bucket(max(k, MIN_CANDIDATE_COUNT, min_width))
        )
        if by_weight is None:
            by_weight = candidates.by_gain[:, :k]

        step_limits = k - selected_counts[pending.users]
        columns, column_gains = _run_round(pending, candidates, step_limits, rule=rule, k=k, terms=terms)
        rows, steps = np.nonzero(columns != PADDING_INDEX)
        users = pending.users[rows]
        ranks = selected_counts[users] + steps
        lists = candidates.lists[rows, columns[rows, steps]]
        selected[users, ranks] = lists
        selected_gains[users, ranks] = column_gains[rows, steps]
        is_available[users, lists] = False
        np.add.at(selected_counts, users, np.int32(1))

        is_unfinished = (selected_counts[pending.users] < k) & ~candidates.is_complete
        if not is_unfinished.any():
            return _fill_remaining_ranks(selected, by_weight, is_available, get_priorities), selected_gains
        pending = pending.keep_users(is_unfinished, rule)


def split_into_batches(item_counts: np.ndarray, cell_counts: np.ndarray, max_cells: int) -> list[np.ndarray]:
    """Returns batches of users with similar `item_counts`, so that one long history slows no other user."""
    buckets = np.ceil(np.log2(np.maximum(item_counts, 8)))
    groups = [np.flatnonzero(buckets == bucket) for bucket in np.unique(buckets)[::-1]]
    return [group[batch] for group in groups for batch in csr.split_by_cost(cell_counts[group], max_cells)]
