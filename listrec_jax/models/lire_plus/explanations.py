"""Splits a Lire+ score into contributions of items and lists.

The vector terms are linear in the items and the followed lists. A signal's term is divided in proportion to
the summands inside its logarithm.
"""

import numpy as np

from listrec_jax._internal import csr
from listrec_jax.data.interactions import Histories
from listrec_jax.models.base import POPULARITY_TERM, Contribution, HistoryTerms, make_term
from listrec_jax.models.lire_plus.host_scorer import HostScorer
from listrec_jax.models.lire_plus.signals import Source
from listrec_jax.models.lire_plus.words import compute_text_content


class ScoreExplainer:
    """Decomposes one user's scores of `lists`."""

    def __init__(self, scorer: HostScorer, history: Histories, lists: np.ndarray) -> None:
        self._scorer, self._history, self._lists = scorer, history, lists
        self._features = scorer.index.features
        dim = scorer.params.list_embeddings.shape[1]
        queries = scorer.compute_queries(history)
        user_vector, self._history_statistics = np.split(queries[0], [dim])
        history_vector = self._history_statistics @ scorer.params.history_projection
        self._user_vector = user_vector - history_vector  # The rest is part of the popularity term.
        self._list_vectors = scorer.tables.vectors[lists, :dim]
        popularity = scorer.tables.popularity_vectors[lists] @ self._history_statistics
        self._popularity = history.popularity_weight * popularity
        self._signal_terms = self._split_signal_terms(queries)

    def explain_history(self) -> list[HistoryTerms]:
        """Returns the terms of the user's items and lists, and those that depend on neither."""
        params, signal_terms = self._scorer.params, self._signal_terms
        items, followed = self._history.items.indices, self._history.lists.indices
        item_vectors = _split_content(self._features.item_features[items]) @ params.item_projection
        followed_vectors = self._scorer.tables.pooling_vectors[followed] / max(len(followed), 1) ** 0.5
        followed_signals = signal_terms["overlap"] + signal_terms["cofollows"]
        return [
            HistoryTerms("item", item_vectors @ self._list_vectors.T + signal_terms["items"], items),
            HistoryTerms("list", followed_vectors @ self._list_vectors.T + followed_signals, followed),
            HistoryTerms(POPULARITY_TERM, self._popularity[None]),
        ]

    def explain_scores(self) -> list[list[Contribution]]:
        """Returns the contributions of both sides, for each list."""
        history_terms = self.explain_history()
        return [
            self._explain_list_side(column) + [terms.get_contribution(column) for terms in history_terms]
            for column in range(len(self._lists))
        ]

    def _explain_list_side(self, column: int) -> list[Contribution]:
        params, data, list_index = self._scorer.params, self._scorer.index.data, self._lists[column]
        is_cold = data.popularity[list_index] == 0
        projection = params.cold_content_projection if is_cold else params.content_projection
        content_query = projection @ self._user_vector

        list_items = csr.get_row(data.item_positions, list_index)[0]
        item_summands = _split_content(self._features.item_features[list_items])
        text_summand = np.zeros(len(content_query), np.float32)
        if self._features.words is not None:
            (text_summand,) = compute_text_content(data.list_words[[list_index]], self._features.words)
        content_norm = max(np.linalg.norm(item_summands.sum(axis=0) + text_summand), csr.MIN_NORM)
        item_terms = item_summands @ content_query / content_norm
        user_items = self._history.items.indices
        _, user_positions, list_positions = np.intersect1d(user_items, list_items, return_indices=True)
        item_terms[list_positions] += self._signal_terms["items"][user_positions, column]

        own_term = 0 if is_cold else self._user_vector @ params.list_embeddings[list_index]
        contributions = [
            Contribution("list", "item", item_terms, list_items),
            make_term("list", "the list itself", own_term),
            make_term("list", "overlap with followed lists", self._signal_terms["overlap"][:, column].sum()),
            make_term("list", "its followers", self._signal_terms["cofollows"][:, column].sum()),
            make_term("list", POPULARITY_TERM, self._popularity[column]),
        ]
        if text_summand.any():
            contributions.append(make_term("list", "its text", text_summand @ content_query / content_norm))
        return contributions

    def _split_signal_terms(self, queries: np.ndarray) -> dict[Source, np.ndarray]:
        """Returns the signal terms of each source, as [the user's items or lists, len(lists)]."""
        history, lists, index = self._history, self._lists, self._scorer.index
        attributions: dict[Source, np.ndarray] = {
            "items": np.zeros((history.items.nnz, len(lists))),
            "overlap": np.zeros((history.lists.nnz, len(lists))),
            "cofollows": np.zeros((history.lists.nnz, len(lists))),
        }
        all_terms = self._scorer.compute_signal_terms(history, queries)
        all_fractions = index.compute_source_fractions(history, lists)
        for signal, terms, fractions in zip(index.signals, all_terms, all_fractions, strict=True):
            attributions[signal.source] += terms.toarray()[:, lists] * fractions
        return attributions


def _split_content(item_features: np.ndarray) -> np.ndarray:
    """Returns each item's summand of the normalized sum of `item_features`."""
    return item_features / max(np.linalg.norm(item_features.sum(axis=0)), csr.MIN_NORM)
