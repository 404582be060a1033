"""Splits a Lire+ score into contributions of items and lists.

The vector terms are linear in the items and the followed lists. A signal's term is divided in proportion to
the summands inside its logarithm.
"""

import numpy as np

from listrec_jax._internal import csr
from listrec_jax.data.interactions import Histories
from listrec_jax.models.explanations import (
    FRIENDS_TERM,
    POPULARITY_TERM,
    PROFILE_TERM,
    Contribution,
    HistoryTerms,
    make_term,
)
from listrec_jax.models.lire_plus.scorer import Scorer
from listrec_jax.models.lire_plus.words import compute_text_content


class ScoreExplainer:
    """Decomposes one user's scores of `lists`."""

    def __init__(self, scorer: Scorer, history: Histories, lists: np.ndarray) -> None:
        self._scorer, self._history, self._lists = scorer, history, lists
        self._features = scorer.features
        dim = scorer.params.list_embeddings.shape[1]
        queries = scorer.compute_queries(history)
        user_vector, self._history_statistics = np.split(queries[0], [dim])
        history_vector = self._history_statistics @ scorer.params.history_projection
        self._user_vector = user_vector - history_vector  # The rest is part of the popularity term.
        self._list_vectors = scorer.tables.vectors[lists, :dim]
        popularity = scorer.tables.popularity_vectors[lists] @ self._history_statistics
        self._popularity = history.popularity_weight * popularity
        self._signal_terms, self._labeled_terms = self._split_signal_terms(queries)

    def explain_history(self) -> list[HistoryTerms]:
        """Returns the terms of the user's items and lists, and those that depend on neither."""
        params = self._scorer.params
        items, followed = self._history.items.indices, self._history.lists.indices
        item_vectors = _split_content(self._features.item_features[items]) @ params.item_projection
        followed_vectors = self._scorer.tables.pooling_vectors[followed] / max(len(followed), 1) ** 0.5
        terms = [
            HistoryTerms("item", item_vectors @ self._list_vectors.T + self._signal_terms["item"], items),
            HistoryTerms(
                "list", followed_vectors @ self._list_vectors.T + self._signal_terms["list"], followed
            ),
            HistoryTerms(POPULARITY_TERM, self._popularity[None]),
        ]
        if FRIENDS_TERM in self._labeled_terms:  # One sum, so that it shows no single friend.
            terms.append(HistoryTerms(FRIENDS_TERM, self._labeled_terms[FRIENDS_TERM][None]))
        if np.any(profile_vector := self._scorer.embed_attributes(self._history)):
            terms.append(HistoryTerms(PROFILE_TERM, np.dot(profile_vector, self._list_vectors.T)))
        return terms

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
        item_terms[list_positions] += self._signal_terms["item"][user_positions, column]

        own_term = 0 if is_cold else self._user_vector @ params.list_embeddings[list_index]
        contributions = [
            Contribution("list", "item", item_terms, list_items),
            make_term("list", "the list itself", own_term),
            *(make_term("list", label, terms[column]) for label, terms in self._labeled_terms.items()),
            make_term("list", POPULARITY_TERM, self._popularity[column]),
        ]
        if text_summand.any():
            contributions.append(make_term("list", "its text", text_summand @ content_query / content_norm))
        return contributions

    def _split_signal_terms(self, queries: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Returns the terms [the user's sources, lists] by kind, and their sums [lists] by label."""
        scorer, lists = self._scorer, self._lists
        by_kind = {"item": np.zeros((self._history.items.nnz, len(lists))), "list": np.zeros((1, len(lists)))}
        by_label: dict[str, np.ndarray] = {}
        all_gates = scorer.compute_user_gates(queries) * scorer.tables.gates[:, lists]
        distinct_lists, list_columns = np.unique(lists, return_inverse=True)
        columns = np.full(len(scorer.tables.vectors), len(distinct_lists), np.int32)  # Others share the last.
        columns[distinct_lists] = np.arange(len(distinct_lists))
        for gates, (kind, label, weights, neighbors) in zip(
            all_gates, scorer.index.generate_factors(self._history), strict=True
        ):
            rows = csr.take_rows(neighbors, weights.indices)
            rows = csr.build_csr(
                csr.count_per_row(rows), columns[rows.indices], len(distinct_lists) + 1, rows.data
            )
            summands = weights.data[:, None] * rows.toarray()[:, list_columns]
            sums = summands.sum(axis=0)
            terms = summands * (gates * np.log1p(sums) / np.maximum(sums, 1e-30))
            by_kind[kind] = by_kind.get(kind, 0) + terms
            if label:
                by_label[label] = by_label.get(label, 0) + terms.sum(axis=0)
        return by_kind, by_label


def _split_content(item_features: np.ndarray) -> np.ndarray:
    """Returns each item's summand of the normalized sum of `item_features`."""
    return item_features / max(np.linalg.norm(item_features.sum(axis=0)), csr.MIN_NORM)
