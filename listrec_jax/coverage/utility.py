"""A caller's own utility of a set of lists: the g and F of equations 3.2 to 3.4."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from listrec_jax.coverage.credit import CreditRule
from listrec_jax.retrieval.scores import PADDING_INDEX
from listrec_jax.types import Array, Scalar


class Selection(NamedTuple):
    """A set R of lists, as `select_lists` passes it to `aggregate`."""

    coverage: jax.Array  # Its total credit, with the bonus of each covered item.
    is_selected: jax.Array  # [lists] bool
    is_covered: jax.Array  # [items] bool, whether a list of R has the item


@dataclasses.dataclass(frozen=True, eq=False)
class Utility:
    weights: jax.Array  # [lists, items]
    rule: CreditRule
    item_bonuses: jax.Array  # g, [items]
    aggregate: Callable[[Selection], Scalar]  # F

    def compute_gains(self, credits: Array, indices: Array) -> Scalar:
        """Returns [lists] the change in utility from adding each list, with `credits`, to `indices`."""
        current = self._summarize_selection(indices)

        def compute_next_utility(index: jax.Array, credit: Array) -> Scalar:
            return self.aggregate(self._add_list(current, index, credit))

        return jax.vmap(compute_next_utility)(jnp.arange(len(self.weights)), credits) - self.aggregate(
            current
        )

    def _add_list(self, selection: Selection, index: jax.Array, credit: Array) -> Selection:
        is_covered = selection.is_covered | (self.weights[index] > 0)
        bonus = jnp.sum(self.item_bonuses, where=is_covered & ~selection.is_covered)
        return Selection(
            selection.coverage + credit + bonus, selection.is_selected.at[index].set(True), is_covered
        )

    def _summarize_selection(self, indices: Array) -> Selection:
        def add_index(
            carry: tuple[Selection, Array], index: jax.Array
        ) -> tuple[tuple[Selection, Array], None]:
            selection, item_state = carry
            credit = self.rule.compute_credit(self.weights[index, :, None], item_state[:, None]).sum()
            added = (
                self._add_list(selection, index, credit),
                self.rule.update_state(self.weights[index], item_state),
            )
            return jax.lax.cond(index == PADDING_INDEX, lambda: carry, lambda: added), None

        list_count, item_count = self.weights.shape
        empty = Selection(
            jnp.zeros((), self.weights.dtype), jnp.zeros(list_count, bool), jnp.zeros(item_count, bool)
        )
        (selection, _), _ = jax.lax.scan(
            add_index, (empty, self.rule.init_state(self.weights[0])), jnp.asarray(indices)
        )
        return selection
