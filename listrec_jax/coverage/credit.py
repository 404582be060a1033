"""Credit rules: what an item contributes to a list's gain, given the lists already selected.

Each item has one number of state, which summarizes the selected lists that contain it. The methods are
elementwise, keep the dtype of the weights, and run in NumPy or JAX. A weight of 0 leaves the state unchanged.
"""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from listrec_jax._internal import arrays
from listrec_jax.errors import make_unknown_name_error
from listrec_jax.types import Array


@dataclasses.dataclass(frozen=True)
class IndCredit:
    """Full credit in every list (equation 3.8). The state is the item's largest selected weight."""

    updates_without_credit: ClassVar[bool] = False  # Whether a weight with credit 0 affects later credits.

    def init_state(self, weights: Array) -> Array:
        """Returns the state before any selection, in the shape of `weights`."""
        return arrays.get_namespace(weights).zeros_like(weights)

    def compute_credit(self, weights: Array, state: Array) -> Array:
        """Returns what each of `weights` adds to its list's gain."""
        return weights

    def update_state(self, weights: Array, state: Array) -> Array:
        """Returns the state after selecting a list with `weights`."""
        return arrays.get_namespace(state).maximum(state, weights)


@dataclasses.dataclass(frozen=True)
class MaxCredit(IndCredit):
    """Credit for the excess over the item's largest selected weight (equations 3.9 and 3.10)."""

    def compute_credit(self, weights: Array, state: Array) -> Array:
        return arrays.get_namespace(state).maximum(weights - state, 0)


@dataclasses.dataclass(frozen=True)
class FirstCredit(IndCredit):
    """Credit only in the first selected list that contains the item."""

    def compute_credit(self, weights: Array, state: Array) -> Array:
        return weights * (state == 0)


@dataclasses.dataclass(frozen=True)
class DecayCredit:
    """γⁿ of the weight, where n selected lists contain the item (equation 3.11). The state is γⁿ."""

    gamma: float

    updates_without_credit: ClassVar[bool] = True  # A small fixed-point weight can be truncated to 0.

    def init_state(self, weights: Array) -> Array:
        return arrays.get_namespace(weights).ones_like(weights, np.float32)

    def compute_credit(self, weights: Array, state: Array) -> Array:
        return (weights.astype(np.float32) * state).astype(weights.dtype)

    def update_state(self, weights: Array, state: Array) -> Array:
        return arrays.get_namespace(state).where(weights > 0, state * self.gamma, state)


@dataclasses.dataclass(frozen=True)
class FunctionCredit(IndCredit):
    """d(n, t) of the weight, for any d. The state is n, and the items are on the last axis but one."""

    decay: Callable[[Array, Array], Array]

    def compute_credit(self, weights: Array, state: Array) -> Array:
        items = arrays.get_namespace(state).arange(weights.shape[-2])[:, None]
        return weights * self.decay(state.astype(np.int32), items).astype(weights.dtype)

    def update_state(self, weights: Array, state: Array) -> Array:
        return state + (weights > 0)


type CreditRule = IndCredit | DecayCredit

RULE_NAMES = ("ind_credit", "max_credit", "decay_credit")


def make_rule(name: str, gamma: float) -> CreditRule:
    """Returns the rule `name`, one of `RULE_NAMES`. Only `decay_credit` uses `gamma`."""
    if name not in RULE_NAMES:
        raise make_unknown_name_error("credit rule", name, RULE_NAMES)
    rules: tuple[CreditRule, ...] = IndCredit(), MaxCredit(), DecayCredit(gamma)
    return rules[RULE_NAMES.index(name)]


def compute_concave_gain(amounts: Array, totals: Array, coefficients: Array) -> Array:
    """Returns int32 `coefficients · (√(totals + amounts) − √totals)`.

    It is computed as a quotient, so that rounding cannot make it increase with `totals`.
    """
    xp = arrays.get_namespace(amounts)
    root_sums = xp.sqrt(totals + amounts) + xp.sqrt(totals) + np.float32(1e-20)
    return (coefficients * amounts / root_sums).astype(np.int32)
