"""Gives each result the reason for its largest cause, after checking the sentence against the data."""

import functools

import numpy as np

from listrec_jax._internal import csr
from listrec_jax.models import abilities, operations
from listrec_jax.models.explanations import FRIENDS_TERM, POPULARITY_TERM, PROFILE_TERM
from listrec_jax.serving import reason_text
from listrec_jax.serving.causes import MAX_REASON_IDS, Cause, CauseRanker
from listrec_jax.serving.evidence import (
    MIN_SHARED_COUNT,
    Evidence,
    collect_friend_lists,
    compare_rows,
    find_members,
    intersect_sorted,
)
from listrec_jax.serving.groups import GROUP_ID
from listrec_jax.serving.ranking import UserResults
from listrec_jax.serving.reason_text import ItemOrigin, Reason
from listrec_jax.serving.redaction import REDACTED_TERM, Redactor
from listrec_jax.serving.snapshot import Snapshot


class ReasonWriter:
    """Describes the results of one user. A `describe` method returns None if it has no evidence."""

    def __init__(self, snapshot: Snapshot, results: UserResults, user_id: str) -> None:
        self._snapshot, self._model, self._data = snapshot, snapshot.model, snapshot.model.data
        self._results, self._history = results, results.history
        self._user_id = user_id
        self._redactor = Redactor(snapshot, results.history)
        self._evidence = Evidence(snapshot, results.history)

    def write_reasons(self, reference_lists: np.ndarray) -> list[Reason]:
        results = self._results
        if not results.is_personalized:
            return [self._describe_popularity(index) or reason_text.NO_CAUSE for index in results.lists]
        lists = np.concatenate([results.pool_prefix, reference_lists])
        terms = operations.explain_history(self._model, self._snapshot.prepared_state, self._history, lists)
        ranker = CauseRanker(
            terms, results.pool_columns, slice(len(results.pool_prefix), None), self._redactor
        )
        reasons = []
        for position, list_index in enumerate(results.lists.tolist()):
            candidates = (self._describe_cause(cause, list_index) for cause in ranker.iter_causes(position))
            reasons.append(next(filter(None, candidates), None) or self._describe_filler(list_index))
        return reasons

    def _describe_cause(self, cause: Cause, list_index: int) -> Reason | None:
        if cause.indices is not None:
            describe_sources = self.describe_items if cause.kind == "item" else self.describe_lists
            return describe_sources(cause.indices, list_index)
        if cause.kind == POPULARITY_TERM:
            return self._describe_popularity(list_index)
        if cause.kind == REDACTED_TERM:
            return reason_text.PRIVATE_HISTORY
        if cause.kind == PROFILE_TERM:
            return reason_text.PROFILE
        if cause.kind == FRIENDS_TERM:
            count = int(np.count_nonzero(self._friend_lists == list_index))
            return (
                reason_text.describe_friends(count, self._snapshot.catalog.task)
                if count >= MIN_SHARED_COUNT
                else None
            )
        if isinstance(self._model, abilities.NamesTerms):
            return reason_text.describe_term(self._model.term_reasons.get(cause.kind))
        return None

    def _describe_filler(self, list_index: int) -> Reason:
        """Describes a result that no term raised. A set is filled first by overlap with the history."""
        if not operations.scores_each_list(self._model):
            shared_items = self._find_shared_items(list_index)
            if len(shared_items) and (
                reason := self.describe_items(shared_items[:MAX_REASON_IDS], list_index)
            ):
                return reason
        tie_reason = None
        if isinstance(self._model, abilities.ExplainsTies):
            tie_reason = reason_text.describe_term(self._model.get_tie_reason(self._snapshot.prepared_state))
        return tie_reason or self._describe_popularity(list_index) or reason_text.NO_CAUSE

    def _describe_popularity(self, list_index: int) -> Reason | None:
        if list_index >= self._data.list_count - self._data.added_list_count:
            return reason_text.NEW_LIST
        return reason_text.POPULAR if self._data.is_popular[list_index] else None

    @functools.cached_property
    def _friend_lists(self) -> np.ndarray:
        return collect_friend_lists(self._snapshot, self._history)

    @functools.cached_property
    def _public_items(self) -> np.ndarray:
        items = np.sort(self._data.get_history_items(self._history).indices)
        return items[~self._redactor.find_private("user", "item", items)]

    @functools.cached_property
    def _derived_origin(self) -> ItemOrigin:
        catalog = self._snapshot.catalog
        user_index = catalog.users.index.get(self._user_id)
        is_owner = user_index is not None and len(csr.get_row(catalog.owned, user_index)[0]) > 0
        return "owned or followed" if is_owner or self._user_id == GROUP_ID else "followed"

    def _find_shared_items(self, list_index: int) -> np.ndarray:
        return intersect_sorted(self._public_items, csr.get_row(self._data.item_positions, list_index)[0])

    def describe_items(self, causes: np.ndarray, list_index: int) -> Reason | None:
        """Names the first of `causes`, and the others for which the same sentence is true."""
        shared_items, liked_items = self._find_shared_items(list_index), self._history.items.indices
        is_shared = find_members(causes, shared_items)
        is_liked = find_members(causes, liked_items)
        liked_origin: ItemOrigin = "liked by a member" if self._user_id == GROUP_ID else "liked"
        origin = liked_origin if is_liked[0] else self._derived_origin
        named_items = causes[(is_liked == is_liked[0]) & (is_shared == is_shared[0])].tolist()
        vocabulary = self._snapshot.catalog.items
        if not is_shared[0]:
            is_related = self._evidence.relates_item_to_list(named_items[0], list_index)
            return (
                reason_text.describe_related_items(vocabulary, named_items[:1], origin)
                if is_related
                else None
            )
        count = int(np.count_nonzero(find_members(shared_items, liked_items) == is_liked[0]))
        return reason_text.describe_shared_items(vocabulary, named_items, count, origin)

    def describe_lists(self, causes: np.ndarray, list_index: int) -> Reason | None:
        """Names what the list shares with the largest of `causes`: followers or items, by their cosine."""
        named_lists = causes[causes != list_index].tolist()
        if not named_lists:
            return None
        vocabulary = self._snapshot.catalog.lists
        follower_cosine = self._evidence.compare_followers(list_index, named_lists[0])
        items, item_cosine = compare_rows(self._data.item_positions, list_index, named_lists[0])
        if follower_cosine and (follower_cosine >= item_cosine or "items" not in self._model.reads):
            return reason_text.describe_shared_followers(vocabulary, named_lists)
        if len(items):
            return reason_text.describe_overlap(vocabulary, named_lists, len(items))
        is_related = self._evidence.share_words(named_lists[0], list_index)
        return reason_text.describe_related_lists(vocabulary, named_lists[:1]) if is_related else None
