"""Scores histories with Lire+ while its parameters stay on the devices, as validation does in every round."""

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csr_array, vstack

from listrec_jax._internal import arrays, csr, parallel
from listrec_jax._internal.arrays import gather_rows
from listrec_jax.data.interactions import Histories
from listrec_jax.models.lire_plus import scoring
from listrec_jax.models.lire_plus.host_scorer import (
    QUERY_BLOCK_SIZE,
    compute_history_inputs,
    split_query_rows,
)
from listrec_jax.models.lire_plus.ragged import add_at
from listrec_jax.models.lire_plus.signals import SignalIndex
from listrec_jax.models.lire_plus.state import LirePlusParams, ListInputs
from listrec_jax.retrieval.scores import Scores
from listrec_jax.types import Array, PyTree

SIGNAL_CHUNK_SIZE = 2**17
MIN_POOLING_CAPACITY = 2**16
MIN_CACHE_BYTES = 2**28
CACHE_MEMORY_FRACTION = 0.1  # Of an accelerator's memory.


class SparseEntries(NamedTuple):
    """A sparse matrix in coordinate format, padded with zeros."""

    rows: Array
    columns: Array
    values: Array


class QueryInputs(NamedTuple):
    """`HistoryInputs`, padded to `QUERY_BLOCK_SIZE` users."""

    pooling_weights: SparseEntries
    item_content: Array
    statistics: Array


class SignalInputs(NamedTuple):
    statistics: Array  # z, [users, history statistics]
    chunks: list[SparseEntries]  # φ as [signals · users, lists], in chunks of one size


class HistoryCache:
    """The device inputs of one set of histories. They are kept across rounds, up to a memory limit."""

    def __init__(self, histories: Histories, index: SignalIndex) -> None:
        self._histories, self._index = histories, index
        self._inputs: dict[tuple[Callable[..., PyTree], bytes], PyTree] = {}
        memory_limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
        self._free_bytes = max(MIN_CACHE_BYTES, CACHE_MEMORY_FRACTION * memory_limit)
        self._lock = threading.Lock()

    def has_histories(self, histories: Histories) -> bool:
        """Returns whether `histories` equal those of this cache."""
        return all(map(np.array_equal, _get_index_arrays(histories), _get_index_arrays(self._histories)))

    def get_inputs[T](self, build_inputs: Callable[[Histories, SignalIndex], T], rows: np.ndarray) -> T:
        """Returns the result of `build_inputs` for the histories at `rows`, on this host's devices."""
        key = build_inputs, rows.tobytes()
        if key in self._inputs:
            return self._inputs[key]
        inputs = parallel.replicate_tree(
            build_inputs(self._histories.take_rows(rows), self._index), local=True
        )
        with self._lock:
            self._free_bytes -= sum(leaf.nbytes for leaf in jax.tree.leaves(inputs))
            if self._free_bytes >= 0:
                self._inputs[key] = inputs
        return inputs


def _get_index_arrays(histories: Histories) -> list[np.ndarray]:
    items, lists = histories.items, histories.lists
    return [histories.get_user_indices(unknown=-1), items.indptr, items.indices, lists.indptr, lists.indices]


def _to_padded_entries(matrix: csr_array, capacity: int) -> SparseEntries:
    """Returns the entries of `matrix`, with the smallest index types that its shape allows."""
    row_type, column_type = map(np.min_scalar_type, matrix.shape)
    rows = csr.repeat_per_entry(matrix, np.arange(matrix.shape[0], dtype=row_type))
    fields = rows, matrix.indices.astype(column_type), matrix.data
    return SparseEntries(*(np.pad(field, (0, capacity - matrix.nnz)) for field in fields))


def _build_query_inputs(histories: Histories, index: SignalIndex) -> QueryInputs:
    inputs = compute_history_inputs(histories, index.features.item_features)
    weights = csr.resize_csr(inputs.pooling_weights, QUERY_BLOCK_SIZE, index.data.list_count)
    capacity = arrays.round_up_to_bucket(weights.nnz, MIN_POOLING_CAPACITY)
    padding = (0, QUERY_BLOCK_SIZE - len(histories)), (0, 0)
    return QueryInputs(
        _to_padded_entries(weights, capacity),
        np.pad(inputs.item_content, padding),
        np.pad(inputs.statistics, padding),
    )


def _build_signal_inputs(histories: Histories, index: SignalIndex) -> SignalInputs:
    signals = vstack(index.compute_signals(histories), format="csr")
    starts = range(0, signals.nnz, SIGNAL_CHUNK_SIZE)
    entries = _to_padded_entries(signals, len(starts) * SIGNAL_CHUNK_SIZE)
    chunks = [
        SparseEntries(*(field[start : start + SIGNAL_CHUNK_SIZE] for field in entries)) for start in starts
    ]
    statistics = scoring.compute_history_statistics(
        csr.count_per_row(histories.lists), csr.count_per_row(histories.items)
    )
    return SignalInputs(statistics, chunks)


_compute_list_tables = jax.jit(scoring.compute_list_tables)
_concatenate = jax.jit(jnp.concatenate)


@jax.jit
def _compute_queries(params: LirePlusParams, pooling_vectors: jax.Array, inputs: QueryInputs) -> Array:
    rows, lists, weights = inputs.pooling_weights
    zeros = jnp.zeros((QUERY_BLOCK_SIZE, pooling_vectors.shape[1]), jnp.float32)
    pooled_lists = add_at(zeros, rows, weights[:, None] * gather_rows(pooling_vectors, lists))
    return scoring.compute_queries(params, pooled_lists, inputs.item_content, inputs.statistics)


@jax.jit
def _start_local_scores(params: LirePlusParams, statistics: jax.Array) -> tuple[jax.Array, Array]:
    """Returns zero scores [users, lists], and the users' gates."""
    scores = jnp.zeros((len(statistics), len(params.list_embeddings)), jnp.float32)
    return scores, scoring.compute_user_gates(params, statistics)


@functools.partial(jax.jit, donate_argnums=0)
def _add_signal_terms(
    scores: jax.Array, user_gates: jax.Array, list_gates: jax.Array, chunk: SparseEntries
) -> jax.Array:
    user_count, list_count = scores.shape
    rows, lists = chunk.rows.astype(jnp.int32), chunk.columns.astype(jnp.int32)
    signals, users = jax.lax.div(rows, np.int32(user_count)), jax.lax.rem(rows, np.int32(user_count))
    gates = gather_rows(user_gates.ravel(), rows) * gather_rows(
        list_gates.ravel(), signals * list_count + lists
    )
    return add_at(scores.ravel(), users * list_count + lists, gates * chunk.values).reshape(scores.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class DeviceScorer:
    """The prepared state of Lire+ for parameters on the devices."""

    params: LirePlusParams
    tables: scoring.ListTables
    index: SignalIndex
    get_cache: Callable[[Histories], HistoryCache]

    @classmethod
    def from_params(
        cls,
        params: LirePlusParams,
        lists: ListInputs,
        group_offsets: np.ndarray,
        index: SignalIndex,
        get_cache: Callable[[Histories], HistoryCache],
    ) -> "DeviceScorer":
        params, lists, offsets = parallel.replicate_tree((params, lists, group_offsets), local=True)
        return cls(params, _compute_list_tables(params, lists, offsets), index, get_cache)

    def score(self, histories: Histories) -> Scores:
        """Returns the scores of every list for each history. The queries end with rows of padding."""
        cache = self.get_cache(histories)
        queries = [
            _compute_queries(
                self.params, self.tables.pooling_vectors, cache.get_inputs(_build_query_inputs, rows)
            )
            for rows in split_query_rows(len(histories))
        ]

        def compute_local_scores(rows: np.ndarray) -> jax.Array:
            inputs = cache.get_inputs(_build_signal_inputs, rows)
            scores, user_gates = _start_local_scores(self.params, inputs.statistics)
            for chunk in inputs.chunks:
                scores = _add_signal_terms(scores, user_gates, self.tables.gates, chunk)
            return scores

        all_queries = queries[0] if len(queries) == 1 else _concatenate(queries)
        return Scores(all_queries, self.tables.vectors, compute_local_scores if self.index.signals else None)
