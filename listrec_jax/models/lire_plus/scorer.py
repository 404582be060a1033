"""Scores histories with Lire+ in NumPy. Validation, evaluation and requests all use this."""

import dataclasses

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.interactions import Histories
from listrec_jax.models.lire_plus import scoring
from listrec_jax.models.lire_plus.features import compute_content
from listrec_jax.models.lire_plus.signal_index import SignalIndex
from listrec_jax.models.lire_plus.state import LirePlusFeatures, LirePlusParams
from listrec_jax.nn import GatedSignals
from listrec_jax.retrieval.scores import Scores

QUERY_BLOCK_SIZE = 4096  # Users whose content vectors are in memory at once.


@dataclasses.dataclass
class SignalCache:
    """Keeps the signals of blocks of histories, which validation scores again after every round."""

    free_bytes: int = 0
    blocks: dict[bytes, csr_array] = dataclasses.field(default_factory=dict)

    def get_signals(self, index: SignalIndex, histories: Histories) -> csr_array:
        if not (self.free_bytes or self.blocks):
            return index.compute_signals(histories)
        arrays = [histories.get_user_indices(unknown=-1)]
        for matrix in (histories.items, histories.lists, histories.profiles.friends):
            arrays += [] if matrix is None else [matrix.indptr, matrix.indices]
        key = b"".join(array.tobytes() for array in arrays)
        if (signals := self.blocks.get(key)) is None:
            signals = index.compute_signals(histories)
            if (byte_count := signals.data.nbytes + signals.indices.nbytes) <= self.free_bytes:
                self.free_bytes -= byte_count
                self.blocks[key] = signals
        return signals


@dataclasses.dataclass(frozen=True, eq=False)
class Scorer:
    """The prepared state of Lire+."""

    params: LirePlusParams
    features: LirePlusFeatures
    gates: GatedSignals
    tables: scoring.ListTables
    index: SignalIndex
    cache: SignalCache

    def embed_attributes(self, histories: Histories) -> np.ndarray | float:
        """Returns y_u A for each history."""
        if (encoder := self.features.attribute_encoder) is None:
            return 0.0
        features = encoder.encode_attributes(histories.profiles.attributes, len(histories))
        return features @ self.params.attribute_embeddings

    def compute_queries(self, histories: Histories) -> np.ndarray:
        """Returns [w_u, z_u] for each history."""
        list_counts, item_counts = csr.count_per_row(histories.lists), csr.count_per_row(histories.items)
        pooling_weights = csr.scale_entries(histories.lists, rows=csr.compute_inverse_power(list_counts, 0.5))
        queries = scoring.compute_queries(
            self.params,
            pooling_weights @ self.tables.pooling_vectors + self.embed_attributes(histories),
            compute_content(histories.items, self.features.item_features),
            scoring.compute_history_statistics(list_counts, item_counts),
        )
        return np.asarray(queries)

    def compute_user_gates(self, queries: np.ndarray) -> np.ndarray:
        statistics = queries[:, -scoring.HISTORY_STATISTIC_COUNT :]
        return np.asarray(self.gates.compute_user_gates(statistics))

    def sum_signal_terms(self, histories: Histories, queries: np.ndarray) -> np.ndarray:
        """Returns the sum of the signals' terms, as [users, lists]."""
        signal_count, list_count = self.tables.gates.shape
        if len(histories) > 1:
            signals = self.cache.get_signals(self.index, histories)
            gate_indices = csr.repeat_per_entry(
                signals, np.tile(np.arange(signal_count) * list_count, len(histories))
            )
            gate_indices += signals.indices
            terms = self.tables.gates.take(gate_indices)
            terms *= signals.data
            terms *= csr.repeat_per_entry(signals, self.compute_user_gates(queries).T.ravel())
            user_counts = np.diff(signals.indptr[::signal_count])
            return csr.build_csr(user_counts, signals.indices, list_count, terms).toarray()  # Adds repeats.
        # For one user, dense rows cost less than SciPy's overhead in sparse products.
        totals = np.zeros(list_count, np.float32)
        for factors, (user_gate,), list_gates in zip(
            self.index.generate_factors(histories),
            self.compute_user_gates(queries),
            self.tables.gates,
            strict=True,
        ):
            (sums,) = csr.expand_product_terms(factors.weights, factors.neighbors).toarray()
            lists = (sums != 0).nonzero()[0]
            totals[lists] += np.log1p(sums.take(lists)) * user_gate * list_gates.take(lists)
        return totals[None]

    def score(self, histories: Histories) -> Scores:
        """Returns the scores of every list for each history."""
        added_weight = float(histories.popularity_weight) - 1
        blocks = np.split(
            np.arange(len(histories)), range(QUERY_BLOCK_SIZE, len(histories), QUERY_BLOCK_SIZE)
        )
        queries = np.concatenate([self.compute_queries(histories.take_rows(rows)) for rows in blocks])

        def compute_local_scores(rows: np.ndarray) -> np.ndarray:
            if len(self.index):
                scores = self.sum_signal_terms(histories.take_rows(rows), queries[rows])
            else:
                scores = np.zeros((len(rows), len(self.tables.vectors)), np.float32)
            if added_weight:
                statistics = queries[rows, -scoring.HISTORY_STATISTIC_COUNT :]
                scores += (added_weight * statistics) @ self.tables.popularity_vectors.T
            return scores

        has_local_scores = len(self.index) or added_weight
        return Scores(queries, self.tables.vectors, compute_local_scores if has_local_scores else None)
