"""The two generic functions of a warm start, with defaults that suit a state made of embedding tables."""

import functools
import math
from typing import NamedTuple

import jax
import numpy as np

from listrec_jax._internal import parallel
from listrec_jax.data.id_matching import CatalogMapping, IndexMapping
from listrec_jax.data.interactions import Feedback
from listrec_jax.models.base import Model
from listrec_jax.types import Key, PyTree

MIN_NEW_FRACTION = 0.005  # An update with fewer new pairs uses the same step size.
NEW_ROW_DEVIATION_SCALE = 0.1  # Of the initial values. It keeps the rows of new ids distinct.


class IncompatibleStateError(Exception):
    """The previous state does not fit the model, which is then trained from scratch."""


class PreviousState(NamedTuple):
    state: PyTree  # On the host, without optimizer state.
    mapping: CatalogMapping  # From its indices to those of the model's data.
    data: Feedback  # What it was trained on.


@functools.singledispatch
def transfer_state(model: Model, key: Key, previous: PreviousState) -> PyTree:
    """Returns the state before the first round of an update. `register` adds a model's own transfer."""
    return transfer_arrays(model.init(key), previous)


@functools.singledispatch
def adapt_model(model: Model, new_fraction: float) -> Model:
    """Returns `model` with the hyperparameters for an update in which `new_fraction` of the pairs are new."""
    return model


def get_step_scale(new_fraction: float) -> float:
    """Returns a factor of the step size. A full step would move the old rows by noise, and overfit them."""
    return math.sqrt(max(new_fraction, MIN_NEW_FRACTION))


def transfer_arrays(initial: PyTree, previous: PreviousState) -> PyTree:
    """Returns `initial` with each floating-point array taken from the same path of the previous state.

    An array with a row for each user, list or item is matched by id. A new id starts near the mean row,
    because an update is too short to train away random initial values.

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
            name, previous_arrays.pop(name), np.asarray(parallel.copy_to_host(leaf)), previous.mapping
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
    name: str, previous: np.ndarray, initial: np.ndarray, mapping: CatalogMapping
) -> np.ndarray:
    row_mapping = _infer_row_mapping(name, previous.shape[:1] + initial.shape[:1], mapping)
    if row_mapping is None:
        check_shape(name, previous.shape, initial.shape)
        return previous.astype(initial.dtype)
    check_shape(f"a row of {name}", previous.shape[1:], initial.shape[1:])
    deviations = initial - initial.mean(axis=0)
    new_rows = previous.mean(axis=0) + NEW_ROW_DEVIATION_SCALE * deviations
    return row_mapping.map_table(previous, new_rows.astype(initial.dtype))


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
