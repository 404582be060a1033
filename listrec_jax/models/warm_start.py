"""Takes arrays from the state of an earlier run, whose users, lists and items have other indices."""

import functools
import math
from typing import NamedTuple

import jax
import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr, parallel
from listrec_jax.data.id_matching import CatalogMapping, IndexMapping
from listrec_jax.data.interactions import NEIGHBOR_COUNT, Feedback
from listrec_jax.models.added_lists import SIMILARITY_EXPONENT
from listrec_jax.models.base import Model
from listrec_jax.types import Key, PyTree

MIN_NEW_FRACTION = 0.005  # An update with fewer new pairs uses the same step size.
PRIOR_FOLLOWER_COUNT = 5  # A new list with this many followers starts halfway from the mean row.
NEW_ROW_DEVIATION_SCALE = 0.1  # Of the initial values. It keeps the rows of new ids distinct.


class IncompatibleStateError(Exception):
    """The previous state does not fit the model, which is then trained from scratch."""


class PreviousState(NamedTuple):
    """What a warm start takes from the run of `train.init_from`."""

    state: PyTree  # On the host, without optimizer state.
    mapping: CatalogMapping  # From its indices to those of the model's data.
    data: Feedback  # What it was trained on.
    list_weights: csr_array | None = None  # [lists, lists] for each new list, weights over the earlier ones


@functools.singledispatch
def transfer_state(model: Model, key: Key, previous: PreviousState) -> PyTree:
    """Returns the state before the first round of an update.

    It is the result of a function given to `register`, of the model's own method, or of `transfer_arrays`.
    """
    if hasattr(model, "transfer_state"):
        return model.transfer_state(key, previous)
    return transfer_arrays(model.init(key), previous)


def get_step_scale(new_fraction: float) -> float:
    """Returns a factor of the step size. A full step would move the old rows by noise, and overfit them."""
    return math.sqrt(max(new_fraction, MIN_NEW_FRACTION))


def weight_similar_lists(data: Feedback, is_new: np.ndarray) -> csr_array:
    """Returns [lists, lists]: for each new list, weights over the earlier ones with similar followers.

    They sum to nearly 1 if the list has many followers, and to 0 if it has none.
    """
    follower_counts = csr.count_per_column(data.follows)
    followers = csr.normalize_rows(data.list_followers)
    earlier = csr.filter_entries(followers, csr.repeat_per_entry(followers, ~is_new))
    queries = csr.filter_entries(followers, csr.repeat_per_entry(followers, is_new))
    nearest = csr.find_top_products(queries, earlier, NEIGHBOR_COUNT)
    weights = csr.with_values(nearest, nearest.data**SIMILARITY_EXPONENT)
    confidence = follower_counts / (follower_counts + PRIOR_FOLLOWER_COUNT)
    return csr.scale_entries(weights, rows=confidence / np.maximum(weights.sum(axis=1), csr.MIN_NORM))


def transfer_arrays(initial: PyTree, previous: PreviousState) -> PyTree:
    """Returns `initial` with each floating-point array taken from the same path of the previous state.

    An array with a row for each user, list or item is matched by id. An update is too short to train a
    random row, so a new id starts near the mean row, and a new list near those with similar followers.

    Raises:
        IncompatibleStateError: if a previous array has no counterpart, or if its shape does not fit.
    """
    previous_arrays = {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(previous.state)
        if _is_float_array(leaf)
    }
    if not previous_arrays:
        raise IncompatibleStateError("the state has no floating-point array")

    def transfer_leaf(path: tuple[object, ...], leaf: PyTree) -> PyTree:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if name not in previous_arrays:
            return leaf
        array = _transfer_array(
            name, previous_arrays.pop(name), np.asarray(parallel.copy_to_host(leaf)), previous
        )
        return jax.device_put(array) if isinstance(leaf, jax.Array) else array

    state = jax.tree.map_with_path(transfer_leaf, initial)
    if previous_arrays:
        raise IncompatibleStateError(f"the initial state has no array {min(previous_arrays)}")
    return state


def check_shape(name: str, previous_shape: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if previous_shape != shape:
        raise IncompatibleStateError(f"{name} had the shape {previous_shape}, and now has {shape}")


def _is_float_array(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray | np.generic) and jax.dtypes.issubdtype(leaf.dtype, np.floating)


def _transfer_array(
    name: str, previous: np.ndarray, initial: np.ndarray, source: PreviousState
) -> np.ndarray:
    row_mapping = _infer_row_mapping(name, previous.shape[:1] + initial.shape[:1], source.mapping)
    if row_mapping is None:
        check_shape(name, previous.shape, initial.shape)
        return previous.astype(initial.dtype)
    check_shape(f"a row of {name}", previous.shape[1:], initial.shape[1:])
    deviations = initial - initial.mean(axis=0)
    new_rows = previous.mean(axis=0) + NEW_ROW_DEVIATION_SCALE * deviations
    table = row_mapping.map_table(previous, new_rows.astype(initial.dtype))
    if row_mapping is source.mapping.lists and source.list_weights is not None:
        centered = (table - previous.mean(axis=0)).reshape(len(table), -1)
        table += (source.list_weights @ centered).reshape(table.shape)
    return table


def _infer_row_mapping(
    name: str, row_counts: tuple[int, ...], mapping: CatalogMapping
) -> IndexMapping | None:
    """Returns the mapping of the kind of id whose previous and current counts are `row_counts`, if any."""
    matches = {
        kind: kind_mapping
        for kind, kind_mapping in mapping._asdict().items()
        if row_counts == (len(kind_mapping.target_indices), len(kind_mapping.source_indices))
    }
    named_matches = [matches[kind] for kind in matches if kind.removesuffix("s") in name]
    first, *others = named_matches or list(matches.values()) or [None]
    if any(not np.array_equal(first.source_indices, other.source_indices) for other in others):
        raise IncompatibleStateError(
            f"the rows of {name} could be {' or '.join(matches)}, which are equally many; put one in its name"
        )
    return first
