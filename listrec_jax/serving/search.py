"""Matches a text with lists and items, for `search_lists` and for the title of a list to complete.

A text's *profile* is a vector over the items: those of the public lists with the most similar titles, and
those whose own titles match.
"""

import dataclasses
import weakref
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow.compute as pc
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.dataset import MAX_TITLE_LENGTH
from listrec_jax.data.interactions import Feedback, Histories
from listrec_jax.data.word_index import WordIndex, correct_typo, split_words
from listrec_jax.errors import ListrecError
from listrec_jax.models import operations
from listrec_jax.models.base import Model
from listrec_jax.models.blend import Blend, Member
from listrec_jax.models.explanations import Contribution, HistoryTerms, TermReason, repeat_on_list_side
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import Ranking, Scores
from listrec_jax.retrieval.selection import select_top_lists
from listrec_jax.retrieval.top_k import rank_top_k
from listrec_jax.serving import request_ids, results
from listrec_jax.serving.encoding import EncodedRequest
from listrec_jax.serving.ranking import count_ranks, rank_with_filters
from listrec_jax.serving.request import SearchRequest, copy_filters
from listrec_jax.serving.snapshot import Snapshot
from listrec_jax.types import PyTree

SOURCE_LIST_COUNT = 200
COSINE_POWER = 8  # Lists with just the query's words far outweigh those with further ones.
PROFILE_POWER = 0.75  # Below 1, so that a few common items do not make up the whole profile.
ITEM_COSINE_POWER, ITEM_TITLE_WEIGHT = 3, 0.5
PERSONAL_WEIGHT = 0.5  # The user's best lists get this fraction more than their worst.
MAX_WORD_COUNT = 32
TITLE_TERM = "the title"


class _Part(NamedTuple):
    """An index of the texts of some lists, or of the items."""

    words: WordIndex
    rows: np.ndarray | slice


class _Catalog(NamedTuple):
    """What is searched. The last of `list_parts` that has a list holds its text."""

    list_parts: list[_Part]
    item_index: WordIndex
    item_weights: np.ndarray  # [items] inverse document frequency
    list_scales: np.ndarray  # [lists] 1 / the norm of the weights of the list's items


_catalogs = weakref.WeakKeyDictionary[Feedback, _Catalog]()


def _get_catalog(snapshot: Snapshot) -> _Catalog:
    """Builds the indexes on first use. After an edit, only the changed texts are split into words."""
    trained, data = snapshot.trained, snapshot.model.data
    if trained.data not in _catalogs:
        is_completion = trained.catalog.task.query == "list"
        list_texts = trained.catalog.users.titles if is_completion else trained.catalog.list_texts
        items = trained.catalog.lists if is_completion else trained.catalog.items
        list_items = trained.data.follows if is_completion else trained.data.list_items
        item_weights = csr.compute_idf(list_items)
        list_parts = [_Part(WordIndex.from_texts(list_texts), slice(len(list_texts)))]
        _catalogs[trained.data] = _Catalog(
            list_parts,
            WordIndex.from_texts(items.titles),
            item_weights,
            _compute_list_scales(list_items, item_weights),
        )
    if data not in _catalogs:
        catalog, texts, trained_texts = (
            _catalogs[trained.data],
            snapshot.catalog.list_texts,
            trained.catalog.list_texts,
        )
        is_changed = np.asarray(pc.not_equal(texts[: len(trained_texts)], trained_texts))
        rows = np.flatnonzero(np.pad(is_changed, (0, data.added_list_count), constant_values=True))
        changed = _Part(WordIndex.from_texts(texts.take(rows), catalog.list_parts[0].words), rows)
        _catalogs[data] = catalog._replace(
            list_parts=[*catalog.list_parts, changed],
            list_scales=_compute_list_scales(data.list_items, catalog.item_weights),
        )
    return _catalogs[data]


def _compute_list_scales(list_items: csr_array, item_weights: np.ndarray) -> np.ndarray:
    return 1 / np.maximum(np.sqrt(list_items @ item_weights**2), csr.MIN_NORM)


class _Match(NamedTuple):
    list_cosines: np.ndarray  # [lists] of each list's own text
    item_cosines: np.ndarray  # [items] of each item's title

    def sum_similar_lists(self, list_items: csr_array, list_scales: np.ndarray | None = None) -> np.ndarray:
        """Returns [items] the weighted sum of the rows of the lists with the most similar texts."""
        lists = np.flatnonzero(self.list_cosines > 0)
        if len(lists) > SOURCE_LIST_COUNT:
            top = select_top_lists(self.list_cosines[None, lists], np.arange(len(lists)), SOURCE_LIST_COUNT)
            lists = lists.take(top.lists[0])
        weights = self.list_cosines[lists] ** COSINE_POWER
        return (weights if list_scales is None else weights * list_scales[lists]) @ list_items[lists]

    def compare_items(self, catalog: _Catalog, data: Feedback) -> np.ndarray:
        """Returns [lists] the product of the profile and the unit vector of the list's item weights."""
        sums = self.sum_similar_lists(data.list_items, catalog.list_scales)
        items = np.flatnonzero((sums > 0) | (self.item_cosines > 0))
        weights, cosines = catalog.item_weights[items], self.item_cosines[items]
        listed = _scale_to_norm((weights * sums[items]) ** PROFILE_POWER, self.list_cosines.max(initial=0))
        named = _scale_to_norm(cosines**ITEM_COSINE_POWER, ITEM_TITLE_WEIGHT * cosines.max(initial=0))
        return catalog.list_scales * ((weights * (listed + named)) @ data.item_lists[items])


def _match_text(
    catalog: _Catalog, text: object, is_public_list: np.ndarray, is_public_item: np.ndarray
) -> _Match:
    """Neither the words of a private list nor those of a private item have any effect."""
    if not isinstance(text, str) or len(text) > MAX_TITLE_LENGTH:
        raise ListrecError(
            f"`text` must be a string of at most {MAX_TITLE_LENGTH:,} characters, got {text!r:.80}"
        )
    is_unassigned, sources = is_public_list.copy(), []
    for part in reversed(catalog.list_parts):
        sources.append((part.words, is_unassigned[part.rows].copy()))
        is_unassigned[part.rows] = False
    all_sources = [*sources, (catalog.item_index, is_public_item)]

    def count_texts(word: str) -> int:
        return sum(
            int(is_used[index.find_texts(word)].sum())
            for index, is_used in all_sources
            if word in index.columns
        )

    alphabet = {letter for index, _ in all_sources for letter in index.alphabet}
    words = {correct_typo(word, alphabet, count_texts) for word in split_words(text)[:MAX_WORD_COUNT]}
    list_cosines = np.zeros(len(is_public_list), np.float32)
    for part, (index, is_used) in zip(reversed(catalog.list_parts), sources, strict=True):
        list_cosines[part.rows] += index.compute_cosines(sorted(words), is_used)
    return _Match(list_cosines, catalog.item_index.compute_cosines(sorted(words), is_public_item))


def _scale_to_norm(vector: np.ndarray, norm: float | np.floating) -> np.ndarray:
    return vector * np.float32(norm / max(np.linalg.norm(vector), csr.MIN_NORM))


def search_lists(snapshot: Snapshot, request: SearchRequest) -> results.ResultTable:
    """A list's relevance is the cosine of its text, plus the product of its items and the profile."""
    data, catalog = snapshot.model.data, _get_catalog(snapshot)
    match = _match_text(
        catalog, request.text, snapshot.context.candidate_mask, ~snapshot.context.is_private_item
    )
    relevance = match.list_cosines + match.compare_items(catalog, data)
    user_id = None if request.user is None else request_ids.parse_id(request.user, "user")
    encoded = snapshot.encode_request(copy_filters(request, users=user_id, fallback=True, include_seen=True))
    is_match = relevance > 0
    if is_match.any() and (scores := _score_history(snapshot, encoded.histories)) is not None:
        deviations = (scores - scores[is_match].mean()) / max(scores[is_match].std(), csr.MIN_NORM)
        relevance *= 1 + PERSONAL_WEIGHT * np.tanh(deviations / 2) / 2

    def rank_rows(rows: np.ndarray, mask: Mask, depth: int) -> Ranking:
        return rank_top_k(
            Scores(np.ones((1, 1), np.float32), relevance[:, None]), mask, data.tie_break_order, depth
        )

    mask = encoded.mask._replace(candidate_mask=encoded.mask.candidate_mask & is_match)
    ranking = rank_with_filters(rank_rows, mask, encoded, count_ranks(snapshot.model, request, 1))
    return results.build_list_table(snapshot.catalog, ranking.skip_ranks(request.offset), request.offset)


def _score_history(snapshot: Snapshot, histories: Histories) -> np.ndarray | None:
    """Returns [lists] the model's scores for the first history that it can use, if it scores each list."""
    rows = np.flatnonzero(operations.find_usable_histories(snapshot.model, histories))[:1]
    if not (len(rows) and operations.scores_each_list(snapshot.model)):
        return None
    return snapshot.model.score(snapshot.prepared_state, histories.take_rows(rows)).compute_block(
        np.arange(1)
    )[0]


@dataclasses.dataclass(frozen=True, eq=False)
class _TitleModel(Model):
    """Gives every history the same scores."""

    scores: np.ndarray

    name = "title"
    term_reasons: ClassVar[Mapping[str, TermReason]] = {
        TITLE_TERM: TermReason("title", "Goes with this title")
    }

    def has_usable_history(self, histories: Histories) -> np.ndarray:
        return np.ones(len(histories), bool)

    def score(self, state: PyTree, histories: Histories) -> Scores:
        return Scores(np.ones((len(histories), 1), np.float32), self.scores[:, None])

    def explain_history(self, state: PyTree, history: Histories, lists: np.ndarray) -> list[HistoryTerms]:
        return [HistoryTerms(TITLE_TERM, self.scores[None, lists])]

    def explain(self, state: PyTree, history: Histories, lists: np.ndarray) -> list[list[Contribution]]:
        return repeat_on_list_side(self.explain_history(state, history, lists), TITLE_TERM)


def add_title_term(snapshot: Snapshot, request: EncodedRequest, text: str) -> Snapshot:
    """Returns a snapshot of complete_lists whose scores include the profile of `text`, if it has one."""
    if len(request.histories) > 1:
        raise ListrecError(f"`text` is the title of one list, but the request has {len(request.histories):,}")
    data, catalog = snapshot.model.data, _get_catalog(snapshot)
    is_public = ~snapshot.catalog.get_restrictions("list")[1]
    match = _match_text(catalog, text, is_public, snapshot.context.candidate_mask)
    # Unlike a search, this needs the likeliest items, so it weights neither items nor lists by rarity.
    counts = match.sum_similar_lists(data.follows)
    profile = counts * (match.list_cosines.max() / (counts.max() or 1)) + match.item_cosines**COSINE_POWER
    if not profile.any():
        return snapshot
    profile /= profile.max()
    if (scores := _score_history(snapshot, request.histories)) is not None:
        # The title can raise an item by as much as the model's first result is ahead of its hundredth.
        (is_eligible,) = request.mask.to_dense()
        top_scores = np.sort(scores.compress(is_eligible))[-100:]
        profile *= np.ptp(top_scores) if len(np.unique(top_scores)) > 1 else 1
    members = {"model": Member(data, snapshot.model), "title": Member(data, _TitleModel(data, profile))}
    prepared_state = {"model": snapshot.prepared_state, "title": None}
    return dataclasses.replace(snapshot, model=Blend(data, members), prepared_state=prepared_state)
