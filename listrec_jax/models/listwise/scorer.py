"""Scores and explains with a trained module. It compiles on first use, for one row and for a block."""

import dataclasses
import functools

import jax
import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr, parallel
from listrec_jax.data.interactions import Histories
from listrec_jax.data.sequences import PADDING_POSITION, Sequences
from listrec_jax.errors import ListrecError
from listrec_jax.models.added_lists import estimate_added_rows
from listrec_jax.models.explanations import POPULARITY_TERM, HistoryTerms
from listrec_jax.models.listwise import network
from listrec_jax.models.listwise.module import BoundModule
from listrec_jax.models.listwise.network import ListwiseState
from listrec_jax.retrieval.scores import Scores
from listrec_jax.types import PyTree

HISTORY_BLOCK_SIZE, LIST_BLOCK_SIZE = 64, 2048
QUERY_BLOCK_SIZE = 4096  # Histories whose padded sequences are in memory at once.
REMAINDER_TERM = "the history as a whole"


def _encode_sequences(
    module: BoundModule, state: ListwiseState, lists: Sequences, items: Sequences | None
) -> np.ndarray:
    return parallel.map_padded_blocks(
        lambda block: network.compute_history_vectors(module.network, state, *block),
        (lists, items),
        HISTORY_BLOCK_SIZE,
    )


def check_causality(module: BoundModule, state: ListwiseState) -> bool:
    """Raises if a position's vector depends on a later entry. Returns whether histories can share a row."""
    length = module.config.max_length
    half = length // 2
    columns, rng = np.arange(length), np.random.default_rng(0)
    is_second = columns >= half
    rows = [
        (columns, columns),  # One history.
        (columns + length * is_second, columns),  # The same, with another second half.
        (columns, columns - half * is_second),  # Its halves as two histories.
        (columns + half, np.where(columns < length - half, columns, PADDING_POSITION)),  # The second alone.
    ]
    entries, positions = map(np.array, zip(*rows, strict=True))
    indices = np.arange(2 * length) * 7919 % module.data.list_count
    lists = Sequences.from_entries(
        csr.build_csr([2 * length], indices, module.data.list_count, np.arange(2.0 * length)),
        entries,
        positions,
    )
    items = Sequences.from_ordered(csr.make_empty(len(entries), 1), length) if module.reads_items else None
    # Noise exposes a path whose weights start at 0.
    params = jax.tree.map(
        lambda array: array + rng.normal(0, 0.1, array.shape).astype(array.dtype),
        parallel.copy_to_host(state.params),
    )
    noisy_state = parallel.replicate_tree(ListwiseState(params, state.constants), local=True)
    vectors = _encode_sequences(module, noisy_state, lists, items)
    is_close = functools.partial(np.allclose, rtol=1e-3, atol=1e-4, equal_nan=True)
    if not is_close(vectors[0, :half], vectors[1, :half]):
        raise ListrecError(
            f"{module.module_class.__name__}.encode_history returns a vector for each position, which must "
            "not depend on later entries, since they are its targets; apply `lists.causal_mask`"
        )
    is_isolated = is_close(vectors[0, :half], vectors[2, :half]) and is_close(
        vectors[2, half:], vectors[3, : length - half]
    )
    return is_isolated and not module.reads_items


@dataclasses.dataclass(frozen=True, eq=False)
class ListwiseScorer:
    module: BoundModule
    stored_state: ListwiseState

    @functools.cached_property
    def state(self) -> ListwiseState:
        """The arrays on the devices. One with a row for each list is extended for the added lists."""
        data = self.module.data

        def extend_table(table: np.ndarray, expected: PyTree) -> np.ndarray:
            if not (data.added_list_count and expected.shape[:1] == (data.list_count,) != table.shape[:1]):
                return table
            return (
                estimate_added_rows(data, table.reshape(len(table), -1))
                .reshape(expected.shape)
                .astype(table.dtype)
            )

        _, params, _, constants = network.split_encoders(self.module.abstract_encoders)
        state = jax.tree.map(extend_table, self.stored_state, ListwiseState(params, constants))
        return parallel.replicate_tree(state, local=True)

    @functools.cached_property
    def list_vectors(self) -> np.ndarray:
        """[lists, dim + 1]. The last column is ln q, less its mean."""
        module = self.module
        vectors = parallel.map_padded_blocks(
            lambda lists: network.compute_list_vectors(module.network, self.state, lists, module.list_items),
            np.arange(module.data.list_count, dtype=np.int32),
            LIST_BLOCK_SIZE,
        )
        log_weights = np.log(module.negative_weights)
        return np.column_stack([vectors, estimate_added_rows(module.data, log_weights - log_weights.mean())])

    def encode_histories(self, lists: csr_array, items: csr_array | None) -> np.ndarray:
        """Returns [rows, dim] for ordered matrices. A causal module gives 0 for an empty history."""
        length = self.module.config.max_length
        sequences = Sequences.from_ordered(lists, length)
        vectors = _encode_sequences(
            self.module,
            self.state,
            sequences,
            None if items is None else Sequences.from_ordered(items, length),
        )
        if vectors.ndim == 2:
            return vectors
        lengths = sequences.mask.sum(axis=1)
        return np.where(lengths[:, None] > 0, vectors[np.arange(len(lengths)), lengths - 1], 0)

    def score(self, histories: Histories) -> Scores:
        queries = np.full(
            (len(histories), self.list_vectors.shape[1]), histories.popularity_weight, np.float32
        )
        for start in range(0, len(histories), QUERY_BLOCK_SIZE):
            rows = np.arange(start, min(start + QUERY_BLOCK_SIZE, len(histories)))
            block = histories.take_rows(rows)
            items = block.get_ordered("items") if self.module.reads_items else None
            queries[rows, :-1] = self.encode_histories(block.get_ordered("lists"), items)
        return Scores(queries, self.list_vectors)

    def explain_history(self, history: Histories, lists: np.ndarray) -> list[HistoryTerms]:
        """An entry's term is what the score loses without it. Another term has the rest of the score."""
        windows = [self._cut_window(history.get_ordered("lists"))]
        if self.module.reads_items:
            windows.append(self._cut_window(history.get_ordered("items")))
        # Row 0 has the whole history. Each further row lacks one entry.
        starts = np.cumsum([1] + [window.nnz for window in windows])
        variants: list[csr_array | None] = []
        for start, window in zip(starts, windows, strict=False):
            rows = window[np.zeros(starts[-1], int)]
            variants.append(
                csr.filter_entries(rows, csr.get_entry_rows(rows) != start + csr.get_entry_offsets(rows))
            )
        vectors = self.list_vectors[lists]
        scores = self.encode_histories(*[*variants, None][:2]) @ vectors[:, :-1].T
        losses = scores[0] - scores
        terms = [
            HistoryTerms(kind, losses[start : start + window.nnz], window.indices)
            for kind, start, window in zip(("list", "item"), starts, windows, strict=False)
        ]
        return [
            *terms,
            HistoryTerms(REMAINDER_TERM, scores[:1] - losses.sum(axis=0)),
            HistoryTerms(POPULARITY_TERM, history.popularity_weight * vectors[None, :, -1]),
        ]

    def _cut_window(self, ordered: csr_array) -> csr_array:
        return csr.filter_entries(
            ordered, np.arange(ordered.nnz) >= ordered.nnz - self.module.config.max_length
        )
