"""Greedy selection of k lists from a dense weight matrix (Algorithms 3 and 4)."""

import numbers
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from listrec_jax._internal import arrays
from listrec_jax.coverage.credit import (
    CreditRule,
    DecayCredit,
    FunctionCredit,
    compute_concave_gain,
    make_rule,
)
from listrec_jax.coverage.utility import Selection, Utility
from listrec_jax.errors import ListrecError
from listrec_jax.retrieval.scores import PADDING_INDEX
from listrec_jax.types import Array, Scalar


class ConcaveTerms(NamedTuple):
    """Further terms of the objective, each `coefficient · √(the amounts of the selected lists, summed)`."""

    amounts: Array  # [users, terms, lists] float32
    coefficients: Array  # [users, terms] float32


class GreedyInputs(NamedTuple):
    """One selection problem for each user."""

    weights: Array  # [users, items, lists]
    item_state: Array  # [users, items] the state of the credit rule
    fixed_gains: Array  # [users, lists] the part of each gain that no other selection changes
    is_available: Array  # [users, lists] bool
    thresholds: Array  # [users, lists] selection stops when the best list's gain does not exceed this
    step_limits: Array  # [users] the most lists to select
    concave_terms: ConcaveTerms | None = None


class GreedyResult(NamedTuple):
    indices: Array  # [users, steps] int32, PADDING_INDEX after selection stopped
    gains: Array  # [users, steps], 0 after selection stopped
    item_state: Array  # [users, items]


class _LoopState(NamedTuple):
    result: GreedyResult
    is_available: Array  # [users, lists]
    term_totals: Array | None  # [users, terms]


def run_greedy(
    inputs: GreedyInputs, *, rule: CreditRule, step_count: int, utility: Utility | None = None
) -> GreedyResult:
    """Selects each user's list of largest gain `step_count` times, in NumPy or as a `lax.fori_loop`.

    A tie goes to the lower index. With `utility`, a gain is the change in it, and can be negative.
    """
    xp = arrays.get_namespace(inputs.weights)
    user_count, _, list_count = inputs.weights.shape
    dtype = inputs.weights.dtype
    users = xp.arange(user_count)
    terms = inputs.concave_terms

    def compute_gains(state: _LoopState) -> Array:
        credits = rule.compute_credit(inputs.weights, state.result.item_state[:, :, None])
        gains = inputs.fixed_gains + credits.sum(axis=1, dtype=dtype)
        if terms is not None and state.term_totals is not None:
            totals = state.term_totals[:, :, None]
            term_gains = compute_concave_gain(terms.amounts, totals, terms.coefficients[:, :, None])
            gains += term_gains.sum(axis=1, dtype=dtype)
        if utility is not None:
            gains = jnp.asarray(jax.vmap(utility.compute_gains)(gains, state.result.indices), dtype)
        return xp.where(state.is_available, gains, 0 if utility is None else -np.inf)

    def select_next(step: int | jax.Array, state: _LoopState) -> _LoopState:
        gains = compute_gains(state)
        best = gains.argmax(axis=1).astype(np.int32)
        best_gains = gains[users, best]
        is_selected = (best_gains > inputs.thresholds[users, best]) & (step < inputs.step_limits)
        selected = xp.where(is_selected, best, PADDING_INDEX)
        selected_weights = inputs.weights[users, :, best] * is_selected[:, None]
        result = GreedyResult(
            arrays.set_at(state.result.indices, np.s_[:, step], selected),
            arrays.set_at(state.result.gains, np.s_[:, step], xp.where(is_selected, best_gains, 0)),
            rule.update_state(selected_weights, state.result.item_state),
        )
        term_totals = state.term_totals
        if terms is not None and term_totals is not None:
            term_totals = term_totals + terms.amounts[users, :, best] * is_selected[:, None]
        return _LoopState(
            result, state.is_available & (xp.arange(list_count) != selected[:, None]), term_totals
        )

    shape = user_count, step_count
    initial_state = _LoopState(
        GreedyResult(xp.full(shape, PADDING_INDEX, np.int32), xp.zeros(shape, dtype), inputs.item_state),
        inputs.is_available,
        None if terms is None else xp.zeros_like(terms.coefficients),
    )
    return arrays.run_fori_loop(step_count, select_next, initial_state).result


def append_indices(indices: Array, extra_indices: Array) -> Array:
    """Returns `indices` [users, k] with its padding replaced by the first `extra_indices` of each row.

    >>> append_indices(np.array([[4, -1, -1]]), np.array([[-1, 7]])).tolist()
    [[4, 7, -1]]
    """
    xp = arrays.get_namespace(indices)
    merged = xp.concatenate([indices, extra_indices], axis=1)
    order = xp.argsort(merged == PADDING_INDEX, axis=1, stable=True)
    return xp.take_along_axis(merged, order[:, : indices.shape[1]], axis=1)


def select_lists(
    weights: Array,
    k: int,
    *,
    rule: str = "max_credit",
    mask: Array | None = None,
    gamma: float = 0.5,
    decay: Callable[[Array, Array], Array] | None = None,
    item_bonuses: Array | None = None,
    aggregate: Callable[[Selection], Scalar] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Greedily selects `k` lists that together cover the weighted items.

    Each step adds to the selected set R the list l with the largest gain, a sum over the items t:

        ind_credit     Σ_t w[l, t]                                     (equation 3.8)
        max_credit     Σ_t max(0, w[l, t] − max_{r ∈ R} w[r, t])       (3.9, 3.10)
        decay_credit   Σ_t γ^n(t) · w[l, t],  n(t) = |{r ∈ R : w[r, t] > 0}|   (3.11)

    For `max_credit`, the total gain is at least 1 − 1/e of the optimum. A tie goes to the lower index. Once
    no list has a positive gain, the others follow in descending order of Σ_t w[l, t], with a gain of 0.

    With `item_bonuses` or `aggregate`, a gain is the change in the utility F(R), and each step takes the
    largest even if it is negative. The bound then holds only if F is monotone and submodular.

    The loop is a `lax.fori_loop`. It works under `jax.vmap`, and under `jax.jit` with `k` and `rule` static.

    Args:
        weights: [lists, items] w >= 0, with 0 where a list lacks an item. Integer weights give exact sums
            and ties; each list's sum must fit in int32.
        k: The number of lists to select.
        rule: "ind_credit", "max_credit" or "decay_credit".
        mask: [lists] bool, True for the lists that may be selected. By default, all of them.
        gamma: γ of `decay_credit`, from 0 to 1.
        decay: d(n, t) of `decay_credit`, in place of γⁿ (3.11). It maps integer arrays that broadcast, the
            counts n(t) and the item indices t, to factors.
        item_bonuses: [items] g(u, t), which an item adds once when it is first covered (3.2).
        aggregate: F, which maps a `Selection` to its utility, such as its coverage times a measure of its
            novelty (3.3) or diversity (3.4). By default, its coverage. It is traced under `vmap` over lists.

    Returns:
        indices: [k] int32 in order of selection, and −1 once no list is left.
        gains: [k] each list's gain when it was selected, and 0 for index −1. They are integers if `weights`
            is, except under `decay_credit` or a utility.

    Example:
        >>> weights = np.array([[3, 2, 0], [3, 1, 0], [0, 0, 2]])
        >>> indices, gains = select_lists(weights, 2)
        >>> indices.tolist(), gains.tolist()
        ([0, 2], [5, 2])
        >>> indices, gains = select_lists(weights, 3, rule="decay_credit", mask=np.array([True, True, False]))
        >>> indices.tolist(), gains.tolist()
        ([0, 1, -1], [5.0, 2.0, 0.0])
        >>> is_new = np.array([False, False, True])
        >>> def aggregate(selection):
        ...     return selection.coverage * (1 + 2 * (selection.is_covered & is_new).sum())
        >>> select_lists(weights, 2, aggregate=aggregate)[0].tolist()
        [2, 0]
    """
    credit_rule = make_rule(rule, gamma)
    matrix = jnp.asarray(weights)
    is_available = jnp.ones(matrix.shape[:1], bool) if mask is None else jnp.asarray(mask, bool)
    _check_arguments(matrix.shape, is_available.shape, k, gamma)
    has_utility = item_bonuses is not None or aggregate is not None
    is_fractional = (
        has_utility or isinstance(credit_rule, DecayCredit) or jnp.issubdtype(matrix.dtype, jnp.floating)
    )
    matrix = matrix.astype(jnp.promote_types(matrix.dtype, np.float32 if is_fractional else np.int32))
    if decay is not None:
        if not isinstance(credit_rule, DecayCredit):
            raise ListrecError(f'`decay` needs rule="decay_credit", got {rule!r}')
        credit_rule = FunctionCredit(decay)
    utility = _make_utility(matrix, credit_rule, item_bonuses, aggregate) if has_utility else None

    zeros = jnp.zeros(len(matrix), matrix.dtype)
    inputs = GreedyInputs(
        weights=matrix.T,
        item_state=credit_rule.init_state(matrix[0]),
        fixed_gains=zeros,
        is_available=is_available,
        thresholds=zeros - np.inf if has_utility else zeros,
        step_limits=jnp.asarray(k),
    )
    result = run_greedy(
        jax.tree.map(lambda array: array[None], inputs), rule=credit_rule, step_count=k, utility=utility
    )

    is_unselected = is_available & (jnp.arange(len(matrix)) != result.indices.T).all(axis=0)
    by_weight = jnp.argsort(-matrix.sum(axis=1), stable=True).astype(np.int32)
    remaining = jnp.where(is_unselected[by_weight], by_weight, PADDING_INDEX)
    return jnp.asarray(append_indices(result.indices, remaining[None])[0]), jnp.asarray(result.gains[0])


def _make_utility(
    matrix: jax.Array,
    rule: CreditRule,
    item_bonuses: Array | None,
    aggregate: Callable[[Selection], Scalar] | None,
) -> Utility:
    bonuses = jnp.zeros_like(matrix[0]) if item_bonuses is None else jnp.asarray(item_bonuses, matrix.dtype)
    if bonuses.shape != matrix.shape[1:]:
        raise ListrecError(
            f"`item_bonuses` must have shape {matrix.shape[1:]}, one value for each item, got {bonuses.shape}"
        )
    return Utility(matrix, rule, bonuses, aggregate or operator.attrgetter("coverage"))


def _check_arguments(shape: tuple[int, ...], mask_shape: tuple[int, ...], k: int, gamma: float) -> None:
    if len(shape) != 2 or not shape[0]:
        raise ListrecError(f"`weights` must be [lists, items] with at least one list, got shape {shape}")
    if mask_shape != shape[:1]:
        raise ListrecError(f"`mask` must have shape {shape[:1]}, one value for each list, got {mask_shape}")
    if not isinstance(k, numbers.Integral) or k < 1:
        raise ListrecError(f"`k` must be a static integer of at least 1, got {k!r}")
    if isinstance(gamma, numbers.Real) and not 0 <= gamma <= 1:
        raise ListrecError(f"`gamma` must be between 0 and 1, got {gamma}")
