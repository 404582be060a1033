"""Array primitives that run in NumPy or JAX, according to the type of their arguments.

Kernels built on them are written once. They run under `pmap` for bulk work, and in NumPy for small requests
and in forked processes, where a jitted call would hang.
"""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import xla_metadata_call

from listrec_jax.types import Array, PyTree, Scalar

VECTOR_WIDTH = 8
MIN_SQUARED_NORM = 1e-24


def is_cpu_backend() -> bool:
    return jax.default_backend() == "cpu"


def get_full_precision() -> lax.Precision:
    """Returns the precision at which a float32 matrix product is not rounded to TF32 or bfloat16.

    On the CPU that is the default, and HIGHEST would select a scalar loop for batched products.
    """
    return lax.Precision.DEFAULT if is_cpu_backend() else lax.Precision.HIGHEST


def fuse_on_cpu[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Inside `jit`, asks XLA's CPU backend to compile `function` as one single-threaded kernel.

    For operands that fit in a core's cache, that is faster than handing each operation to a thread pool. XLA
    ignores the request if an operation does not allow it.
    """
    if not is_cpu_backend():
        return function
    return xla_metadata_call(function, xla_cpu_small_call="true", inlineable="false")


def get_namespace(array: Array) -> ModuleType:
    """Returns `numpy` for a host array and `jax.numpy` otherwise."""
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def round_up_to_bucket(size: int, minimum: int = 8, growth: float = 2) -> int:
    """Rounds `size` up to `minimum · growthⁿ`, so that similar sizes share compiled code.

    >>> round_up_to_bucket(3), round_up_to_bucket(100), round_up_to_bucket(20, minimum=10)
    (8, 128, 20)
    """
    bucket_size = minimum
    while bucket_size < size:
        bucket_size = math.ceil(bucket_size * growth)
    return bucket_size


def selects_all_rows(rows: np.ndarray, row_count: int) -> bool:
    """Returns whether the valid indices `rows` are 0, 1, … `row_count` − 1."""
    return len(rows) == row_count and (row_count == 1 or bool((rows == np.arange(row_count)).all()))


def round_down_to_power_of_two(size: int) -> int:
    return 1 << (max(size, 1).bit_length() - 1)


def pad_to_bucket(array: np.ndarray, axis: int = 0) -> np.ndarray:
    """Appends zeros, about a quarter more at most, so that a slightly larger table reuses compiled code.

    >>> pad_to_bucket(np.ones((1000, 2))).shape, pad_to_bucket(np.ones((1200, 2))).shape
    ((1223, 2), (1223, 2))
    """
    widths = np.zeros((array.ndim, 2), int)
    widths[axis, 1] = round_up_to_bucket(array.shape[axis], 256, growth=1.25) - array.shape[axis]
    return np.pad(array, widths)


@overload
def gather_rows(table: np.ndarray, indices: np.ndarray) -> np.ndarray: ...
@overload
def gather_rows(table: Array, indices: jax.Array) -> jax.Array: ...
@overload
def gather_rows(table: jax.Array, indices: np.ndarray) -> jax.Array: ...
def gather_rows(table: Array, indices: Array) -> Array:
    """Returns `table[indices]`. On a device there is no bounds check, so `indices` must be in range."""
    if isinstance(table, np.ndarray):
        return table[indices]
    if not (table.ndim == 2 and table.shape[1] % VECTOR_WIDTH == 0 and is_cpu_backend()):
        return table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
    # XLA copies a row one element at a time, unless its last axis is as short as a SIMD register. Without the
    # barrier, it would fuse the last reshape into the gather, and so restore the long axis.
    vectors = table.reshape(len(table), table.shape[1] // VECTOR_WIDTH, VECTOR_WIDTH)
    gathered = lax.optimization_barrier(gather_rows(vectors, jnp.ravel(indices)))
    return gathered.reshape(*jnp.shape(indices), table.shape[1])


def set_at(array: Array, index: PyTree, value: Scalar) -> Array:
    """Returns `array.at[index].set(value)`. A NumPy array is modified in place."""
    if isinstance(array, np.ndarray):
        array[index] = value
        return array
    return array.at[index].set(value)


def normalize_vectors[T: Array](vectors: T) -> T:
    """Returns `vectors` with unit length along the last axis. Zero stays zero, with a finite gradient."""
    squared_norms = (vectors * vectors).sum(axis=-1, keepdims=True)
    xp = get_namespace(vectors)
    return vectors / xp.sqrt(xp.maximum(squared_norms, MIN_SQUARED_NORM))


def compute_segment_prefix_sums(rows: Array, segment_starts: Array) -> Array:
    """Returns the cumulative sums of `rows` [n, width], restarted at each of `segment_starts` [segments + 1].

    Differences of one global float32 sum would lose precision. A NumPy array is modified in place.
    """
    xp = get_namespace(rows)
    lengths = xp.diff(segment_starts)
    if isinstance(rows, np.ndarray):
        longest_first = np.argsort(-lengths)
        first_rows = segment_starts[longest_first]
        segment_counts = np.searchsorted(-lengths[longest_first], -np.arange(lengths.max()))
        for offset, segment_count in enumerate(segment_counts[1:], 1):
            targets = first_rows[:segment_count] + offset
            rows[targets] += rows[targets - 1]
        return rows
    indices = jnp.arange(len(rows))
    offsets = indices - jnp.repeat(segment_starts[:-1], lengths, total_repeat_length=len(rows))

    def add_earlier_sums(level: jax.Array, sums: jax.Array) -> jax.Array:
        earlier_sums = gather_rows(sums, jnp.maximum(indices - (1 << level), 0))
        return sums + jnp.where((offsets >= 1 << level)[:, None], earlier_sums, 0)

    return lax.fori_loop(0, 32 - lax.clz(offsets.max()), add_earlier_sums, rows)


def run_fori_loop[T](step_count: int, body: Callable[[int | jax.Array, T], T], state: T) -> T:
    """Returns `lax.fori_loop(0, step_count, body, state)`, as a Python loop for NumPy state."""
    if isinstance(jax.tree.leaves(state)[0], np.ndarray):
        return functools.reduce(lambda state, step: body(step, state), range(step_count), state)
    return lax.fori_loop(0, step_count, body, state)


def multiply_matrices(left: Array, right: Array) -> Array:
    """Returns `left @ right`, in full float32 precision on every device."""
    if isinstance(left, np.ndarray):
        return left @ right
    return jnp.matmul(left, right, precision="highest")  # The default on a GPU is TF32.


def replace_rows(table: np.ndarray, indices: np.ndarray, rows: Array) -> np.ndarray:
    """Returns a copy of the host `table` with `rows` at `indices`. Indices beyond its end append rows."""
    replaced = np.empty((max(len(table), indices.max() + 1), *table.shape[1:]), table.dtype)
    replaced[: len(table)] = table
    replaced[indices] = rows
    return replaced
