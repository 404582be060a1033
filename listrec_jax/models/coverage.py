"""IndCredit, MaxCredit and DecayCredit: k lists selected as a set, from a user's items and their text."""

import dataclasses
import functools
from typing import Annotated, ClassVar, NamedTuple

import flax.struct
import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr, parallel
from listrec_jax._internal.randomness import derive_seed
from listrec_jax._internal.schema import Setting
from listrec_jax.coverage import pruning
from listrec_jax.coverage.credit import CreditRule, compute_concave_gain, make_rule
from listrec_jax.coverage.relevance import TOPIC_SCALE, Relevance, RelevanceModel, quantize_topics
from listrec_jax.data.interactions import Histories, compute_dcg_weights
from listrec_jax.data.tasks import RECOMMEND_LISTS
from listrec_jax.data.topics import compute_item_topics
from listrec_jax.errors import ListrecError, UnsupportedError
from listrec_jax.models.base import ConfiguredModel
from listrec_jax.models.explanations import Contribution, Side, TermReason, make_term
from listrec_jax.models.hyperparameters import ModelConfig, SearchSpace, TopicCount
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import PADDING_INDEX, Ranking, ScoreCallback
from listrec_jax.types import Key, PyTree

TOPIC_TERM = "items on the same topics"
BATCH_CELLS = 2**22  # Bounds the memory of one batch of users, and never changes a result.
MAX_FRACTION_BITS = 20  # of a fixed-point weight
AUTO_OTHER_COUNT = 50  # With `others=auto`, for the users whose objective has novelty or diversity.
GAIN_BITS = 30  # of a fixed-point gain, which is an int32


@dataclasses.dataclass(frozen=True, kw_only=True)
class CoverageConfig(ModelConfig):
    credit: Annotated[str, Setting("The credit rule.", choices=("ind", "max", "decay"))] = "max"
    gamma: Annotated[float, Setting("Decay factor γ of the rule `decay`.", maximum=1)] = 0.5
    ordered: Annotated[bool, Setting("Whether an item's weight falls with its position in the list.")] = True
    topics: TopicCount = 80
    others: Annotated[
        int | str, Setting("Relevant items beyond those consumed: a count, `all`, or `auto`.")
    ] = "auto"
    novelty: Annotated[float, Setting("Weight of the reward for relevant items not consumed.")] = 0.0
    diversity: Annotated[float, Setting("Weight of the reward for a spread over topics.")] = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.others not in ("all", "auto") and not str(self.others).isdecimal():
            raise ListrecError(f"model.others must be a count, 'all' or 'auto', got {self.others!r}")


@flax.struct.dataclass
class CoverageParams:
    item_topics: np.ndarray  # [items, topics] fractions in units of 1 / TOPIC_SCALE; no columns without text


class RelevanceModels(NamedTuple):
    """The prepared state. The two differ only with `others=auto`."""

    without_terms: RelevanceModel
    with_terms: RelevanceModel  # For a user whose objective has novelty or diversity.


class _Objective(NamedTuple):
    """The objective of some users in fixed point, so that sums and ties are exact."""

    weights: csr_array  # [item rows, lists in tie-break order] int32; a row is one user's relevant item
    terms: pruning.ItemTerms | None  # novelty, then diversity for each topic
    scales: np.ndarray  # [users] the integer that represents 1


@dataclasses.dataclass(frozen=True, eq=False)
class CoverageModel(ConfiguredModel[CoverageConfig]):
    """Greedy selection over weight(u, t, l) = rel(u, t) · rank(t, l) (equation 3.6)."""

    name = "coverage"
    tasks = (RECOMMEND_LISTS,)
    config_class = CoverageConfig
    search_space = SearchSpace(
        grid={"ordered": (True, False), "topics": (0, 40, 80, 160)}, ranges={"gamma": (0.1, 0.9)}
    )
    reads = ("items",)
    term_reasons: ClassVar = {
        TOPIC_TERM: TermReason("topics", "Has items on topics you like"),
        "novelty": TermReason("novelty", "Has items that are new to you"),
        "diversity": TermReason("diversity", "Covers more topics"),
    }

    @property
    def rule(self) -> CreditRule:
        return make_rule(f"{self.config.credit}_credit", self.config.gamma)

    @functools.cached_property
    def rank_weights(self) -> csr_array:
        """rank(t, l) as [items, lists], with the lists in tie-break order."""
        positions = self.data.item_positions[self.data.tie_break_order]
        if self.config.ordered:
            return csr.with_values(positions, compute_dcg_weights(positions.data)).T.tocsr()
        return csr.to_binary(positions).T.tocsr()

    def init(self, key: Key) -> CoverageParams:
        topics = compute_item_topics(self.data.corpus, self.config.topics, derive_seed(key))
        _check_topics_exist(np.array([self.config.novelty, self.config.diversity]), topics)
        return CoverageParams(quantize_topics(topics))

    def prepare_state(self, state: CoverageParams) -> RelevanceModels:
        others, item_count = self.config.others, self.data.item_count
        max_count = item_count if state.item_topics.size else 0
        if others == "auto":
            counts = 0, AUTO_OTHER_COUNT
        else:
            count = item_count if others == "all" else int(others)
            counts = count, count
        return RelevanceModels._make(
            RelevanceModel(self.data, state.item_topics, min(count, max_count)) for count in counts
        )

    def edited(self, state: CoverageParams, lists: np.ndarray, *, before: int) -> CoverageParams:
        return state

    def rank_lists(
        self,
        state: RelevanceModels,
        histories: Histories,
        mask: Mask,
        k: int,
        callback: ScoreCallback | None = None,
    ) -> Ranking:
        ranking = Ranking.make_empty(len(histories), k)
        has_terms = self._get_objective_weights(state.with_terms, histories).any(axis=1)
        for relevance_model, is_included in zip(state, (~has_terms, has_terms), strict=True):
            if len(rows := np.flatnonzero(is_included)):
                selected = self._select_lists(
                    relevance_model, histories.take_rows(rows), mask.take_rows(rows), k
                )
                ranking.set_rows(rows, selected)
        return ranking

    def _select_lists(self, state: RelevanceModel, histories: Histories, mask: Mask, k: int) -> Ranking:
        ranking = Ranking.make_empty(len(histories), k)
        objective_weights = self._get_objective_weights(state, histories)
        order = self.data.tie_break_order
        ordered_mask = mask.reorder_lists(order)

        def rank_batch(users: np.ndarray, relevance: Relevance) -> None:
            objective = self._build_objective(state, relevance, objective_weights[users])
            is_eligible = ordered_mask.take_rows(users).to_dense()

            def get_affinities(row: int) -> np.ndarray:
                return state.compute_list_affinities(relevance.user_topics[row])[order]

            positions, gains = pruning.select_from_sparse_weights(
                objective.weights,
                csr.count_per_row(relevance.values),
                is_eligible,
                k,
                self.rule,
                objective.terms,
                get_affinities if self._fills_by_topics(state) else None,
            )
            ranking.lists[users] = np.where(positions == PADDING_INDEX, PADDING_INDEX, order[positions])
            ranking.scores[users] = gains / objective.scales[:, None]

        def rank_block(block: slice) -> None:
            users = np.arange(block.start, block.stop)
            relevance = state.compute_relevance(histories.take_rows(users), mask.take_rows(users))
            batches = self._split_into_batches(state, relevance, k, has_terms=bool(objective_weights.any()))
            parallel.map_in_threads(lambda rows: rank_batch(users[rows], relevance.take_rows(rows)), batches)

        item_counts = state.estimate_item_counts(histories, mask)
        parallel.map_in_threads(rank_block, csr.split_by_cost(item_counts, BATCH_CELLS // 2))
        return ranking

    def explain(
        self, state: RelevanceModels, history: Histories, lists: np.ndarray
    ) -> list[list[Contribution]]:
        objective_weights = self._get_objective_weights(state.with_terms, history)
        relevance_model = state.with_terms if objective_weights.any() else state.without_terms
        relevance = relevance_model.compute_relevance(history)
        weights, terms, (scale,) = self._build_objective(relevance_model, relevance, objective_weights)
        items = relevance.values.indices
        is_consumed = relevance.values.data >= 1
        positions = np.argsort(self.data.tie_break_order)[lists]
        item_state = self.rule.init_state(np.empty(len(items), np.int32))
        term_totals = np.zeros((), np.float32)

        explanations = []
        for list_weights in weights[:, positions].T.toarray():
            credits = np.asarray(self.rule.compute_credit(list_weights, item_state)) / scale
            item_state = self.rule.update_state(list_weights, item_state)
            is_credited = credits > 0
            is_own = is_credited & is_consumed
            contributions = [
                Contribution("list", "item", credits[is_credited], items[is_credited]),
                Contribution("user", "item", credits[is_own], items[is_own]),
                make_term("user", TOPIC_TERM, credits[~is_consumed].sum()),
            ]
            if terms is not None:
                amounts = (list_weights.astype(np.float64) @ terms.amounts).astype(np.float32)
                term_gains = compute_concave_gain(amounts, term_totals, terms.coefficients[0]) / scale
                term_totals = term_totals + amounts
                sides: tuple[Side, ...] = "list", "user"
                for side in sides:
                    contributions.append(make_term(side, "novelty", term_gains[0]))
                    contributions.append(make_term(side, "diversity", term_gains[1:].sum()))
            explanations.append(contributions)
        return explanations

    def get_tie_reason(self, state: RelevanceModels) -> TermReason | None:
        return self.term_reasons[TOPIC_TERM] if self._fills_by_topics(state.with_terms) else None

    def _fills_by_topics(self, state: RelevanceModel) -> bool:
        return self.config.others == "auto" and state.item_topics.size > 0

    def _get_objective_weights(self, state: RelevanceModel, histories: Histories) -> np.ndarray:
        """Returns [users, 2]: each user's weights of novelty and diversity."""
        weights = np.tile([self.config.novelty, self.config.diversity], (len(histories), 1))
        if histories.objective_weights is not None:
            weights = np.where(np.isnan(histories.objective_weights), weights, histories.objective_weights)
        _check_topics_exist(weights, state.item_topics)
        return weights

    def _split_into_batches(
        self, state: RelevanceModel, relevance: Relevance, k: int, *, has_terms: bool
    ) -> list[np.ndarray]:
        """Returns batches of users whose sparse and dense arrays have about `BATCH_CELLS` elements."""
        item_counts = csr.count_per_row(relevance.values)
        if len(item_counts) == 1:
            return [np.arange(1)]
        list_count = self.data.list_count
        entry_counts = csr.to_binary(relevance.values) @ state.list_counts
        width = np.minimum(entry_counts, list_count) if has_terms else max(k, pruning.MIN_CANDIDATE_COUNT)
        cell_counts = item_counts * width + 2 * entry_counts + list_count
        return pruning.split_into_batches(item_counts, cell_counts, BATCH_CELLS)

    def _build_objective(
        self, state: RelevanceModel, relevance: Relevance, objective_weights: np.ndarray
    ) -> _Objective:
        values = relevance.values
        topic_count = state.item_topics.shape[1]
        max_term_gains = np.sqrt(relevance.upper_bounds) * (objective_weights @ [1, topic_count**0.5])
        max_gains = 1 + relevance.upper_bounds + max_term_gains
        fraction_bits = np.minimum(MAX_FRACTION_BITS, GAIN_BITS - np.ceil(np.log2(max_gains)))
        scales = np.exp2(fraction_bits).astype(np.float32)

        ranks = self.rank_weights[values.indices]
        weights = csr.repeat_per_entry(ranks, values.data * csr.repeat_per_entry(values, scales))
        weights *= ranks.data
        weights = np.ceil(weights, out=weights).astype(np.int32)

        terms = None
        if objective_weights.any():
            # Novelty is the square root of the weight on items not consumed (rel < 1), and diversity is the
            # sum over topics of the square root of the weight on the topic.
            amounts = np.column_stack([TOPIC_SCALE * (values.data < 1), state.item_topics[values.indices]])
            coefficients = np.repeat(objective_weights, [1, topic_count], axis=1)
            coefficients = coefficients * np.sqrt(scales / TOPIC_SCALE)[:, None]
            terms = pruning.ItemTerms(amounts, coefficients.astype(np.float32))
        return _Objective(csr.with_values(ranks, weights), terms, scales)

    @staticmethod
    def convert_format_1_state(state: dict[str, PyTree]) -> CoverageParams:
        return CoverageParams(state["topics"])


def _check_topics_exist(objective_weights: np.ndarray, item_topics: np.ndarray) -> None:
    if objective_weights.any() and not item_topics.size:
        raise UnsupportedError("novelty and diversity need item text, and model.topics above 0")
