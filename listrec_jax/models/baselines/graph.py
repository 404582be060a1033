"""Propagation over bipartite graphs, for LightGCN and MultiCBR. It runs in NumPy and in JAX."""

import functools
from collections.abc import Callable, Iterable, Sequence
from operator import add
from typing import Any, Self

import flax.struct
import jax
import numpy as np
from scipy.sparse import block_array, block_diag, csr_array

from listrec_jax._internal import csr, parallel
from listrec_jax._internal.device_csr import DeviceCsr
from listrec_jax.types import Array

SEGMENT_SIZE = 4


class GraphOperator(flax.struct.PyTreeNode):
    """A product of sparse matrices, which is applied to vectors one factor at a time and never expanded."""

    factors: tuple[csr_array, ...] | tuple[DeviceCsr, ...]
    transposed_factors: tuple[DeviceCsr, ...] = ()  # On the devices, for the backward pass.

    def __matmul__(self, vectors: Array) -> Any:
        if self.transposed_factors:
            return _multiply_on_devices(self, vectors)
        return functools.reduce(lambda product, factor: factor @ product, self.factors[::-1], vectors)

    def transpose(self) -> "GraphOperator":
        return GraphOperator(tuple(csr_array(factor).T.tocsr() for factor in self.factors[::-1]))

    def sum_rows(self) -> np.ndarray:
        return self @ np.ones(csr_array(self.factors[-1]).shape[1], np.float32)

    def scale_entries(self, *, rows: np.ndarray, columns: np.ndarray | None = None) -> Self:
        factors: list[Any] = list(self.factors)
        factors[0] = csr.scale_entries(factors[0], rows=rows)
        factors[-1] = csr.scale_entries(factors[-1], columns=columns)
        return self.replace(factors=tuple(factors))

    def copy_to_devices(self, *, is_symmetric: bool = False) -> "GraphOperator":
        """Returns the operator for use inside a data-parallel step, where the devices divide its entries."""
        factors = _copy_factors(self.factors)
        return GraphOperator(factors, factors if is_symmetric else _copy_factors(self.transpose().factors))


def _copy_factors(factors: Sequence[csr_array]) -> tuple[DeviceCsr, ...]:
    def pad_blocks(blocks: np.ndarray) -> np.ndarray:
        return np.pad(blocks, [(0, -len(blocks) % jax.device_count())] + [(0, 0)] * (blocks.ndim - 1))

    blocked = tuple(DeviceCsr.from_csr(factor, SEGMENT_SIZE) for factor in factors)
    return parallel.replicate_tree(jax.tree.map(pad_blocks, blocked))


def _apply_factors(factors: Sequence[DeviceCsr], vectors: Array) -> Array:
    for factor in factors[::-1]:
        vectors = parallel.sum_across_devices(jax.tree.map(parallel.get_local_shard, factor) @ vectors)
    return vectors


@jax.custom_vjp
def _multiply_on_devices(operator: GraphOperator, vectors: Array) -> Array:
    return _apply_factors(operator.factors, vectors)


# Automatic differentiation would allocate a whole table for each block of entries.
_multiply_on_devices.defvjp(
    lambda operator, vectors: (_apply_factors(operator.factors, vectors), operator),
    lambda operator, cotangent: (None, _apply_factors(operator.transposed_factors, cotangent)),
)


def build_adjacency(relation: GraphOperator) -> GraphOperator:
    """Returns D^−½ A D^−½ of the bipartite graph `relation`. Its nodes are the rows, and then the columns."""
    pairs: list[Any] = list(zip(relation.factors, relation.transpose().factors, strict=True))
    forward, backward = pairs.pop()
    adjacency = GraphOperator(
        (
            *(block_diag(pair, format="csr") for pair in pairs),
            block_array([[None, forward], [backward, None]], format="csr"),
        )
    )
    scale = csr.compute_inverse_power(adjacency.sum_rows(), 0.5)
    return adjacency.scale_entries(rows=scale, columns=scale)


def build_row_mean(relation: GraphOperator) -> GraphOperator:
    """Returns the operator that gives each row of `relation` the mean of its columns' vectors."""
    return relation.scale_entries(rows=csr.compute_inverse_power(relation.sum_rows()))


def propagate_layers[T: Array](
    adjacency: GraphOperator, embeddings: T, layer_count: int, perturb: Callable[[T], T] = lambda layer: layer
) -> list[T]:
    """Returns E, AE, …, AⁿE, where n is `layer_count`. `perturb` is applied to each product."""
    layers = [embeddings]
    for _ in range(layer_count):
        layers.append(perturb(adjacency @ layers[-1]))
    return layers


def sum_tables[T: Array](tables: Iterable[T]) -> T:
    return functools.reduce(add, tables)


def compute_edge_weights(neighbor_degrees: np.ndarray) -> np.ndarray:
    """Returns [n, 1]: the row of D^−½ A D^−½ of a new node, from the degrees of its n neighbors."""
    degree_products = neighbor_degrees.astype(np.float64) * len(neighbor_degrees)
    return csr.compute_inverse_power(degree_products, 0.5)[:, None]
