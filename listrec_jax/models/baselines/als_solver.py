"""Alternating weighted least squares on all devices.

A table has one row [embedding, bias] per user or list. With the other table fixed, its rows give features
z = [embedding, 1] and offsets o = μ + bias, and a row x with the follows F has the normal equations

    (G + α Σ_F z zᵀ) x = Σ_F (1 + α − α o) z − Σ o z,    where G = Σ z zᵀ + λI.

All rows share G, so the solver works in coordinates in which G is the identity. That bounds the condition
number by 1 + α, and two conjugate gradient steps there do the work of three in the original coordinates.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.sparse import csr_array

from listrec_jax._internal import csr, parallel
from listrec_jax._internal.arrays import gather_rows
from listrec_jax.types import Array

# Floats that one block gathers. A block fits the last-level cache of a CPU, or fills an accelerator.
CPU_BLOCK_CELLS, ACCELERATOR_BLOCK_CELLS = 2**20, 2**27
GRAM_JITTER = 1e-6  # Keeps G positive definite in float32 when λ is 0.
MIN_DIVISOR = 1e-20

_matmul = functools.partial(jnp.matmul, precision="highest")
_vecdot = functools.partial(jnp.vecdot, precision="highest")


class Segments(NamedTuple):
    """The entries of a sparse matrix, with each row cut into segments of equal width.

    Row r belongs to device r mod (device count), where its index is r div (device count).
    """

    rows: Array  # [devices · blocks, segments]
    columns: Array  # [devices · blocks, segments, width]; padding is one past the last column


class Objective(NamedTuple):
    global_mean: np.float32  # μ
    alpha: np.float32
    l2: np.float32


class Problem(NamedTuple):
    by_user: Segments
    by_list: Segments
    objective: Objective


def build_problem(follows: csr_array, objective: Objective, dim: int) -> Problem:
    """Returns the problem of fitting embeddings of size `dim` to the [users, lists] matrix `follows`."""
    block_cells = CPU_BLOCK_CELLS if jax.default_backend() == "cpu" else ACCELERATOR_BLOCK_CELLS
    by_user, by_list = parallel.map_in_threads(
        lambda matrix: _build_segments(matrix.tocsr(), block_cells / (dim + 1)), [follows, follows.T]
    )
    return Problem(by_user, by_list, objective)


def _build_segments(matrix: csr_array, max_block_entries: float) -> Segments:
    row_count, column_count = matrix.shape
    device_count = jax.device_count()
    width = 4 if matrix.nnz < 16 * row_count else 8  # Wider segments have more padding, and fewer scatters.
    shards = [matrix[device::device_count] for device in range(device_count)]
    segments = [csr.split_into_segments(shard, width) for shard in shards]
    max_segment_count = max(1, *(len(segment_rows) for segment_rows, _ in segments))
    block_count = math.ceil(max_segment_count * width / max_block_entries)
    block_size = math.ceil(max_segment_count / block_count)

    rows = np.zeros((device_count, block_count * block_size), np.int32)
    columns = np.full((device_count, block_count * block_size, width), column_count, np.int32)
    for device, (segment_rows, is_entry) in enumerate(segments):
        rows[device, : len(segment_rows)] = segment_rows
        columns[device, : len(segment_rows)][is_entry] = shards[device].indices
    return Segments(rows.reshape(-1, block_size), columns.reshape(-1, block_size, width))


def _sum_over_segments(
    segments: Segments, initial: jax.Array, compute_terms: Callable[..., jax.Array]
) -> jax.Array:
    """Returns `initial` with each segment's row of `compute_terms(rows, columns)` added to its own row."""

    def add_block(totals: jax.Array, block: Segments) -> tuple[jax.Array, None]:
        terms = compute_terms(*block)
        return totals.at[block.rows].add(terms, mode="promise_in_bounds", wrap_negative_indices=False), None

    return lax.scan(add_block, initial, segments)[0]


def _compute_products(vectors: jax.Array, table: jax.Array, columns: jax.Array) -> jax.Array:
    """Returns the dot product of each of `vectors` [n, d] with the rows of `table` at `columns` [n, width].

    XLA fuses the gathers into this reduction. A batched product stores them, and is up to 3 times slower.
    """
    terms = [vectors * gather_rows(table, slot_columns) for slot_columns in columns.T]
    sums = lax.reduce(terms, [0.0] * len(terms), functools.partial(jax.tree.map, jnp.add), dimensions=[1])
    return jnp.stack(sums, axis=1)


def _sum_weighted_rows(weights: jax.Array, table: jax.Array, columns: jax.Array) -> jax.Array:
    """Returns [n, d] sums of the rows of `table` at `columns` [n, width], unrolled to fuse the gathers."""
    slots = zip(weights.T, columns.T, strict=True)
    terms = [slot_weights[:, None] * gather_rows(table, slot_columns) for slot_weights, slot_columns in slots]
    return functools.reduce(jnp.add, terms)


def _divide_rows(numerators: jax.Array, denominators: jax.Array) -> jax.Array:
    return (numerators / (denominators + MIN_DIVISOR))[:, None]


def _run_conjugate_gradients(
    solutions: jax.Array, features: jax.Array, offsets: jax.Array, segments: Segments, alpha: np.float32
) -> jax.Array:
    """Returns `solutions` after two steps each, in coordinates in which G is the identity."""
    base_target = -_matmul(offsets, features)
    follow_targets = jnp.pad(1 + alpha - alpha * offsets, (0, 1))
    features = jnp.pad(features, ((0, 1), (0, 0)))  # A zero row for the padding.
    scaled_features = alpha * features  # A separate table, because XLA stores a gather that is used twice.

    def compute_residual_terms(rows: jax.Array, columns: jax.Array) -> jax.Array:
        products = _compute_products(gather_rows(solutions, rows), scaled_features, columns)
        return _sum_weighted_rows(gather_rows(follow_targets, columns) - products, features, columns)

    residual = _sum_over_segments(segments, base_target - solutions, compute_residual_terms)
    squared_norm = _vecdot(residual, residual)

    def compute_product_terms(rows: jax.Array, columns: jax.Array) -> jax.Array:
        products = _compute_products(gather_rows(residual, rows), scaled_features, columns)
        return _sum_weighted_rows(products, features, columns)

    matrix_product = _sum_over_segments(segments, residual, compute_product_terms)
    first_step_size = _divide_rows(squared_norm, _vecdot(residual, matrix_product))

    next_residual = residual - first_step_size * matrix_product
    next_squared_norm = _vecdot(next_residual, next_residual)
    direction = next_residual + _divide_rows(next_squared_norm, squared_norm) * residual

    def compute_curvature_terms(rows: jax.Array, columns: jax.Array) -> jax.Array:
        products = _compute_products(gather_rows(direction, rows), features, columns)
        return alpha * jnp.sum(products**2, axis=1)

    # The last step needs no further residual, so the quadratic form replaces the matrix product.
    curvature = _sum_over_segments(segments, _vecdot(direction, direction), compute_curvature_terms)
    return solutions + first_step_size * residual + _divide_rows(next_squared_norm, curvature) * direction


def _update_table(table: jax.Array, fixed: jax.Array, segments: Segments, objective: Objective) -> jax.Array:
    """Returns `table` with every row improved, given the other table `fixed`."""
    row_count, width = table.shape
    features, offsets = fixed.at[:, -1].set(1), objective.global_mean + fixed[:, -1]
    gram = _matmul(features.T, features)
    gram += jnp.diag(objective.l2 + GRAM_JITTER * (1 + jnp.diag(gram)))
    factor = jnp.linalg.cholesky(gram)
    inverse_factor = lax.linalg.triangular_solve(factor, jnp.eye(width), lower=True)

    device_count = jax.device_count()
    padded = jnp.pad(table, ((0, -row_count % device_count), (0, 0)))
    local_rows = parallel.get_local_shard(padded.reshape(-1, device_count, width).swapaxes(0, 1))[0]
    solutions = _run_conjugate_gradients(
        _matmul(local_rows, factor), _matmul(features, inverse_factor.T), offsets, segments, objective.alpha
    )
    shards = parallel.gather_across_devices(_matmul(solutions, inverse_factor)[None])
    return shards.swapaxes(0, 1).reshape(-1, width)[:row_count]


type _Tables = tuple[jax.Array, jax.Array]


@parallel.make_data_parallel_step
def _run_sweeps(
    tables: _Tables, settings: tuple[Objective, jax.Array], segments: tuple[Segments, Segments]
) -> _Tables:
    (objective, sweep_count), (by_user, by_list) = settings, segments

    def run_sweep(_: jax.Array, tables: _Tables) -> _Tables:
        user_table, list_table = tables
        user_table = _update_table(user_table, list_table, by_user, objective)
        return user_table, _update_table(list_table, user_table, by_list, objective)

    return lax.fori_loop(0, sweep_count, run_sweep, tables)


def run_sweeps(
    problem: Problem, user_table: np.ndarray, list_table: np.ndarray, sweep_count: int
) -> tuple[Array, Array]:
    """Returns both tables after `sweep_count` sweeps, each of which updates the users and then the lists."""
    settings = problem.objective, np.int32(sweep_count)
    tables = _run_sweeps((user_table, list_table), settings, (problem.by_user, problem.by_list))
    return parallel.copy_to_host(tables)
