"""TF-IDF: the cosine between the terms of a user's items and those of a list's items.

The terms are the words of the item text. Without text, each item is one term.
"""

import dataclasses
from typing import Annotated

import flax.struct
import numpy as np
from scipy.sparse import csr_array, hstack

from listrec_jax._internal import csr
from listrec_jax._internal.schema import Setting
from listrec_jax.data.interactions import Histories
from listrec_jax.models.base import ConfiguredModel
from listrec_jax.models.explanations import Contribution, HistoryTerms
from listrec_jax.models.hyperparameters import ModelConfig, SearchSpace
from listrec_jax.retrieval.scores import Scores
from listrec_jax.types import Key, PyTree


@dataclasses.dataclass(frozen=True, kw_only=True)
class TfidfConfig(ModelConfig):
    text: Annotated[bool, Setting("Use the words of the item text as terms, if the data has text.")] = True
    sublinear: Annotated[bool, Setting("Replace each word count by 1 + ln(count).")] = True


class TfidfParams(flax.struct.PyTreeNode):
    item_term_weights: csr_array  # [items, terms]


class TfidfTables(TfidfParams):
    """A profile is the sum of the term weights of a set of items, scaled to unit length."""

    list_profiles: csr_array  # [lists, terms]
    postings: csr_array  # [terms, lists], the transpose of `list_profiles`
    # Without text, a user's profile has an entry for every item of their lists, so scoring avoids it.
    # Row i has the product of item i's weights with each list's profile, and then with themselves.
    item_products: csr_array | None  # [items, lists + 1]


def _split_cosines(state: TfidfTables, items: np.ndarray, profiles: csr_array) -> np.ndarray:
    """Returns [items, profiles] each item's term of the cosine of the profile of `items` with a profile."""
    weights = state.item_term_weights[items]
    norm = max(float(np.linalg.norm(weights.sum(axis=0))), csr.MIN_NORM)
    return (weights @ profiles.T).toarray() / norm


@dataclasses.dataclass(frozen=True, eq=False)
class Tfidf(ConfiguredModel[TfidfConfig]):
    name = "tfidf"
    reads = ("items",)
    config_class = TfidfConfig
    search_space = SearchSpace(grid={"text": (True, False), "sublinear": (True, False)})

    def init(self, key: Key) -> TfidfParams:
        if not (self.config.text and self.data.corpus.has_text):
            item_count, idf = self.data.item_count, csr.compute_idf(self.data.list_items)
            diagonal = csr.build_csr(np.ones(item_count, int), np.arange(item_count), item_count, idf)
            return TfidfParams(diagonal)
        counts = self.data.corpus.counts
        frequencies = csr.with_values(counts, 1 + np.log(counts.data)) if self.config.sublinear else counts
        weights = csr.scale_entries(frequencies, columns=csr.compute_idf(counts))
        return TfidfParams(csr.normalize_rows(weights))

    def prepare_state(self, state: TfidfParams) -> TfidfTables:
        weights = state.item_term_weights
        list_profiles = csr.normalize_rows(self.data.list_items @ weights)
        postings = list_profiles.T.tocsr()
        item_products = None
        items_are_terms = weights.nnz == np.count_nonzero(weights.diagonal()) == self.data.item_count
        if items_are_terms:
            squared_weights = csr_array(weights.diagonal()[:, None] ** 2)
            item_products = hstack([weights @ postings, squared_weights], format="csr")
        return TfidfTables(weights, list_profiles, postings, item_products)

    def compute_user_profiles(self, state: TfidfTables, histories: Histories) -> csr_array:
        return csr.normalize_rows(self.data.multiply_history_items(histories, state.item_term_weights))

    def score(self, state: TfidfTables, histories: Histories) -> Scores:
        def score_block(rows: np.ndarray) -> np.ndarray:
            block = histories.take_rows(rows)
            if state.item_products is None:
                return (self.compute_user_profiles(state, block) @ state.postings).toarray()
            sums = self.data.multiply_history_items(block, state.item_products).toarray()
            products, squared_norms = sums[:, :-1], sums[:, -1:]
            return products / np.maximum(np.sqrt(squared_norms), csr.MIN_NORM)

        return Scores.from_blocks(len(histories), self.data.list_count, score_block)

    def explain_history(
        self, state: TfidfTables, history: Histories, lists: np.ndarray
    ) -> list[HistoryTerms]:
        items = self.data.get_history_items(history).indices
        return [HistoryTerms("item", _split_cosines(state, items, state.list_profiles[lists]), items)]

    def explain(self, state: TfidfTables, history: Histories, lists: np.ndarray) -> list[list[Contribution]]:
        (user_terms,) = self.explain_history(state, history, lists)
        user_profile = self.compute_user_profiles(state, history)
        explanations = []
        for column, list_index in enumerate(lists):
            items, _ = csr.get_row(self.data.item_positions, list_index)
            list_side = Contribution("list", "item", _split_cosines(state, items, user_profile)[:, 0], items)
            explanations.append([list_side, user_terms.get_contribution(column)])
        return explanations

    def edited(self, state: TfidfParams, lists: np.ndarray, *, before: int) -> TfidfParams:
        return state

    @staticmethod
    def convert_format_1_state(state: dict[str, PyTree]) -> TfidfParams:
        return TfidfParams(state["words"])
