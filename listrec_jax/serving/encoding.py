"""Encodes the ids of a request as histories and a mask."""

import dataclasses
import functools
import itertools
import math
import numbers
import operator
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data import sequences
from listrec_jax.data.dataset import Catalog, Vocabulary
from listrec_jax.data.duplicates import NO_DUPLICATES, DuplicateIndex
from listrec_jax.data.features import override_attributes, take_attribute_rows
from listrec_jax.data.interactions import UNKNOWN_USER_INDEX, Feedback, Histories, find_people
from listrec_jax.data.profiles import Profiles
from listrec_jax.data.tasks import Task
from listrec_jax.errors import ListrecError, UnsupportedError
from listrec_jax.retrieval.caps import Cap
from listrec_jax.retrieval.masks import Mask
from listrec_jax.serving import filters, request_ids
from listrec_jax.serving.event_histories import EncodedEvents, EventView
from listrec_jax.serving.request import ById, PerUserIds, PerUserWeight, Request

ANONYMOUS_USER_ID = "(new)"
MAX_POPULARITY_WEIGHT = 100


def _map_to_roles(request: Request, task: Task) -> Request:
    """Returns `request` with its ids in the roles that `task` gives to users, lists and items."""
    if task.query == "user" and request.all_lists:
        raise ListrecError(f"`all_lists` applies to the task complete_lists, but this run has {task.name}")
    if task.query == "list" and (
        request.users is not None or request.all_users or request_ids.is_keyed(request.lists)
    ):
        raise ListrecError(
            f"a run of {task.name} answers for lists: pass ids as `lists`, or `all_lists`, or `items`"
        )
    if task.prediction and (request.items is not None or request.lists is not None):
        raise ListrecError(f"a run of {task.name} reads only {task.pairs}, so it takes no `items` or `lists`")
    if request.text is not None and task.query != "list":
        raise ListrecError(
            f"`text` applies to complete_lists, but this run has {task.name}; see `search_lists`"
        )
    ids_by_kind = {"user": request.users, "list": request.lists, "item": request.items}
    return dataclasses.replace(
        request,
        users=ids_by_kind.pop(task.query),
        all_users=request.all_users or request.all_lists,
        lists=ids_by_kind.pop(task.target),
        items=ids_by_kind.get(task.feature),
    )


class EncodedRequest(NamedTuple):
    user_ids: pa.LargeStringArray
    histories: Histories
    mask: Mask
    skipped_counts: dict[str, int]  # Unknown ids, by argument.
    duplicates: DuplicateIndex  # Of these, a page has one.
    caps: tuple[Cap, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class RequestContext:
    """What a run knows about its users, from every split, and which lists it may recommend."""

    catalog: Catalog
    user_items: csr_array  # [users, items]
    user_lists: csr_array  # [users, lists] followed or owned
    item_order: csr_array | None  # [trained users, items] see `sequences.apply_order`
    list_order: csr_array | None  # [trained users, lists]
    disliked_lists: csr_array  # [users, lists]
    has_trained_embedding: np.ndarray  # [users]
    training_indices: np.ndarray  # [users] UNKNOWN_USER_INDEX for an owner whom an edit added
    candidate_mask: np.ndarray  # [lists]
    is_private_item: np.ndarray  # [items] whether a reason must not name it
    data: Feedback

    @property
    def duplicates(self) -> DuplicateIndex:
        """An item has itself as a feature, and so has no duplicates."""
        return self.data.duplicate_index if self.catalog.task.target == "list" else NO_DUPLICATES


class _Users(NamedTuple):
    """The users of a request, one per row of its matrices."""

    ids: pa.LargeStringArray
    catalog_indices: np.ndarray  # UNKNOWN_USER_INDEX for a user who is not in the catalog
    is_anonymous: bool = False


class _UserIds(NamedTuple):
    """An id argument as a matrix."""

    matrix: csr_array  # [n, vocabulary]
    has_key: np.ndarray  # [n] whether a per-user argument has an entry for the user
    order: csr_array  # The ids as they were given, as an ordered matrix without times.


class RequestEncoder:
    """Encodes one request."""

    def __init__(self, context: RequestContext, events: EventView, request: Request) -> None:
        self._context = context
        self._event_view = events
        self._catalog = context.catalog
        self._task = context.catalog.task
        self._request = _map_to_roles(request, self._task)
        self._skipped_counts = Counter[str]()
        self._users = self._select_users()
        self._events = EncodedEvents(np.zeros(len(self._users.ids), bool))
        if events.events and not self._users.is_anonymous:
            self._events = events.encode_events(self._catalog, self._users.ids.to_pylist())

    def encode_request(self) -> EncodedRequest:
        histories = self._build_histories()
        mask = self._build_mask(histories.lists)
        skipped_counts = {argument: count for argument, count in self._skipped_counts.items() if count}
        request_ids.log_skipped_ids(skipped_counts)
        caps = filters.encode_max_per(self._catalog, self._request.max_per)
        duplicates = self._context.duplicates if self._request.distinct else NO_DUPLICATES
        return EncodedRequest(self._users.ids, histories, mask, skipped_counts, duplicates, caps)

    def _select_users(self) -> _Users:
        request, vocabulary, queries = self._request, self._catalog.users, f"{self._task.query}s"
        if request.all_users:
            if request.users is not None:
                raise ListrecError(f"`{queries}` and `all_{queries}` exclude each other; pass one of them")
            indices, new_ids = self._catalog.public_users, self._event_view.list_new_users(self._catalog)
            ids = pa.concat_arrays([vocabulary.ids.take(indices), _to_id_column(new_ids)])
            return _Users(ids, np.pad(indices, (0, len(new_ids)), constant_values=UNKNOWN_USER_INDEX))
        if request.users is not None:
            return self._find_users(request_ids.parse_ids(request.users, queries))
        keyed_histories = [
            request_ids.parse_keys(value, vocabulary, argument)
            for argument, value in (
                (f"{self._task.feature}s", request.items),
                (f"{self._task.target}s", request.lists),
                ("friends", request.friends),
            )
            if request_ids.is_keyed(value)
        ]
        if keyed_histories:
            return self._find_users([user_id for history in keyed_histories for user_id in history])
        return _Users(_to_id_column([ANONYMOUS_USER_ID]), np.array([UNKNOWN_USER_INDEX]), is_anonymous=True)

    def _find_users(self, normalized_ids: list[str]) -> _Users:
        vocabulary = self._catalog.users
        ids = list(dict.fromkeys(request_ids.get_stored_id(vocabulary, key) for key in normalized_ids))
        indices = np.array([vocabulary.index.get(user_id, UNKNOWN_USER_INDEX) for user_id in ids], int)
        if (is_private := self._catalog.is_private_user) is not None:
            indices[is_private[indices]] = UNKNOWN_USER_INDEX  # A result does not reveal that they exist.
        return _Users(_to_id_column(ids), indices)

    def _build_histories(self) -> Histories:
        context, indices = self._context, self._users.catalog_indices
        is_known = indices != UNKNOWN_USER_INDEX
        has_trained_embedding = context.has_trained_embedding[indices] & is_known
        is_identified = is_known | self._events.has_events
        training_indices = np.where(is_known, context.training_indices[indices], UNKNOWN_USER_INDEX)
        matrices, orders = [], []
        for kind, value, stored, stored_order, vocabulary, events in (
            (
                self._task.feature,
                self._request.items,
                context.user_items,
                context.item_order,
                self._catalog.items,
                self._events.items,
            ),
            (
                self._task.target,
                self._request.lists,
                context.user_lists,
                context.list_order,
                self._catalog.lists,
                self._events.lists,
            ),
        ):
            history = csr.take_rows(stored, indices)
            order = sequences.take_order_rows(stored_order, training_indices)
            if events is not None:
                history = events.apply_changes(history)
                order = sequences.continue_order(order, events.order_additions(history.shape))
                has_trained_embedding[events.rows] = False
            if value is not None:
                added = self._encode_ids(value, vocabulary, f"{kind}s")
                merged = csr.to_binary(history + added.matrix)
                has_trained_embedding &= csr.count_per_row(merged) == csr.count_per_row(history)
                is_identified |= added.has_key
                history, order = merged, sequences.continue_order(order, added.order)
            matrices.append(history)
            orders.append(order)
        profiles, is_described = self._encode_profiles(training_indices)
        self._check_users_identified(is_identified | is_described)
        items, lists = matrices
        popularity_weight = _check_popularity_weight(self._request.popularity_weight)
        return Histories(
            training_indices,
            items,
            lists,
            has_trained_embedding,
            self._encode_objectives(),
            popularity_weight,
            orders[0],
            orders[1],
            profiles,
        )

    def _encode_profiles(self, training_indices: np.ndarray) -> tuple[Profiles, np.ndarray]:
        """Returns the stored profiles with what the request adds, and [n] whether it describes the user."""
        request, catalog = self._request, self._catalog
        people = find_people(training_indices, catalog.query_owners)
        stored = catalog.profiles.take_rows(people)
        friends, attributes = stored.friends, stored.attributes
        is_described = np.full(len(people), request.attributes is not None)
        if request.attributes is not None:
            given = filters.encode_user_attributes(catalog, request.attributes)
            attributes = override_attributes(
                attributes, take_attribute_rows(given, np.zeros(len(people), int))
            )
        if request.friends is not None:
            if friends is None or catalog.people is None:
                raise UnsupportedError("`friends` needs a run that was trained with the table friends")
            added = self._encode_ids(request.friends, catalog.people, "friends")
            is_described |= added.has_key | (not request_ids.is_keyed(request.friends))
            is_valid = added.matrix.indices != csr.repeat_per_entry(added.matrix, people)
            is_valid &= added.matrix.indices < friends.shape[1]  # An edit can add an owner.
            friends = csr.to_binary(
                friends + csr.resize_csr(csr.filter_entries(added.matrix, is_valid), *friends.shape)
            )
        return Profiles(friends, attributes), is_described

    def _check_users_identified(self, is_identified: np.ndarray) -> None:
        if not (self._request.fallback or self._users.is_anonymous or is_identified.all()):
            unknown_ids = request_ids.format_ids(self._users.ids.filter(~is_identified).to_pylist())
            adjective = "unknown" if self._catalog.is_private_user is None else "unknown or private"
            raise ListrecError(
                f"`{self._task.query}s` contains {adjective} ids: {unknown_ids}. "
                f"Pass `fallback=True` (`--fallback`) to return popular {self._task.target}s for them."
            )

    def _build_mask(self, history_lists: csr_array) -> Mask:
        context, request = self._context, self._request
        excluded = self._find_hidden_lists(history_lists)

        candidate_mask = context.candidate_mask
        if request.where is not None:
            is_match, self._skipped_counts["where"] = filters.encode_where(self._catalog, request.where)
            candidate_mask = candidate_mask & is_match
        if request_ids.is_keyed(request.block):
            excluded = excluded + self._encode_ids(request.block, self._catalog.lists, "block").matrix
        elif request.block is not None:
            candidate_mask = candidate_mask & ~self._encode_list_mask(request.block, "block")

        if request_ids.is_keyed(request.allow):
            allowed = self._encode_ids(request.allow, self._catalog.lists, "allow")
            return Mask(candidate_mask, excluded, allowed.matrix, allowed.has_key)
        if request.allow is not None:
            candidate_mask = candidate_mask & self._encode_list_mask(request.allow, "allow")
        return Mask(candidate_mask, excluded)

    def _find_hidden_lists(self, followed: csr_array) -> csr_array:
        """Returns [users, lists] what each user owns, dislikes or has seen, and its near-duplicates."""
        request, duplicates, events = self._request, self._context.duplicates, self._events.dislikes
        owned, disliked = (
            csr.take_rows(matrix, self._users.catalog_indices)
            if matrix.nnz
            else csr.get_shared_empty(*followed.shape)
            for matrix in (self._catalog.owned, self._context.disliked_lists)
        )
        if events is not None:
            disliked = events.apply_changes(disliked)
        hidden = [owned, disliked] if request.include_seen else [followed, owned, disliked]
        if events is not None and not request.distinct:
            hidden.append(duplicates.find_duplicates(events.order_additions(followed.shape)))
        if request.distinct and len(duplicates.lists):
            similar = duplicates.find_duplicates(_add_matrices([followed, owned, disliked]))
            hidden.append(csr.remove_entries(similar, followed) if request.include_seen else similar)
        return _add_matrices(hidden)

    def _encode_list_mask(self, ids: object, argument: str) -> np.ndarray:
        mask = np.zeros(len(self._catalog.lists), bool)
        mask[self._find_indices(ids, self._catalog.lists, argument)] = True
        return mask

    def _encode_ids(self, value: PerUserIds, vocabulary: Vocabulary, argument: str) -> _UserIds:
        user_count = len(self._users.ids)
        has_key = np.zeros(user_count, bool)
        if not request_ids.is_keyed(value):
            indices = self._find_indices(value, vocabulary, argument)
            counts, columns = np.full(user_count, len(indices)), np.tile(indices, user_count)
        else:
            rows: list[list[int]] = [[]] * user_count
            for row, ids in self._match_user_keys(value, argument).items():
                rows[row] = self._find_indices(ids, vocabulary, argument)
                has_key[row] = True
            counts, columns = np.fromiter(map(len, rows), int), np.fromiter(itertools.chain(*rows), int)
        order = csr.build_csr(counts, columns, len(vocabulary), np.full(len(columns), np.nan))
        return _UserIds(csr.to_binary(order).sorted_indices(), has_key, order)

    def _find_indices(self, ids: object, vocabulary: Vocabulary, argument: str) -> list[int]:
        if isinstance(ids, Mapping):
            raise ListrecError(f"each value of `{argument}` must be ids, got the mapping {ids!r:.80}")
        indices, unknown_ids = request_ids.find_indices(vocabulary, request_ids.parse_ids(ids, argument))
        if unknown_ids and argument == "block":
            request_ids.check_spelling(vocabulary, unknown_ids, argument)
        self._skipped_counts[argument] += len(unknown_ids)
        return list(dict.fromkeys(reversed(indices)))[::-1]  # A repeated id has its last position.

    def _match_user_keys[Value](self, mapping: ById[Value], argument: str) -> dict[int, Value]:
        """Returns a per-user argument's values by row, without other users' values and missing values."""
        values = request_ids.parse_keys(mapping, self._catalog.users, argument)
        rows = {user_id: row for row, user_id in enumerate(self._users.ids.to_pylist())}
        other_ids = [user_id for user_id in values if user_id not in rows]
        unknown_ids = [user_id for user_id in other_ids if user_id not in self._catalog.users.index]
        kind = self._task.query
        if other_ids and self._users.is_anonymous:
            raise ListrecError(
                f"`{argument}` is keyed by {kind} ({request_ids.format_ids(other_ids)}), "
                f"but the request names no {kind}; pass `{kind}s`, or a value that is not per {kind}"
            )
        if unknown_ids:
            request_ids.check_spelling(Vocabulary(self._users.ids), unknown_ids, argument)
            if len(unknown_ids) == len(values):
                raise ListrecError(
                    f"no key of `{argument}` is a {kind} of this request or of this run: "
                    f"{request_ids.format_ids(unknown_ids)}"
                )
            self._skipped_counts[f"{argument} keys"] += len(unknown_ids)
        return {
            rows[user_id]: value
            for user_id, value in values.items()
            if user_id in rows and not request_ids.is_missing(value)
        }

    def _encode_objectives(self) -> np.ndarray | None:
        request = self._request
        if request.novelty is None and request.diversity is None:
            return None
        novelty = self._encode_weights(request.novelty, "novelty")
        diversity = self._encode_weights(request.diversity, "diversity")
        return np.column_stack([novelty, diversity])

    def _encode_weights(self, value: PerUserWeight, argument: str) -> np.ndarray:
        """Returns [n] weights, where NaN selects the model's own."""
        weights = np.full(len(self._users.ids), np.nan)
        if isinstance(value, Mapping | pd.Series):
            weight_by_row: dict[int, float] = self._match_user_keys(value, argument)
            for row, weight in weight_by_row.items():
                weights[row] = _check_weight(weight, argument, f" for user {self._users.ids[row].as_py()!r}")
        elif value is not None:
            weights[:] = _check_weight(value, argument)
        return weights


def _add_matrices(matrices: list[csr_array]) -> csr_array:
    return functools.reduce(operator.add, [matrix for matrix in matrices[1:] if matrix.nnz], matrices[0])


def _check_weight(weight: object, argument: str, location: str = "") -> float:
    if not (isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf):
        raise ListrecError(f"`{argument}` must be finite and >= 0, got {weight!r}{location}")
    return float(weight)


def _check_popularity_weight(weight: object) -> float:
    if not (isinstance(weight, numbers.Real) and not weight < 0 and weight <= MAX_POPULARITY_WEIGHT):
        raise ListrecError(
            f"`popularity_weight` must be between 0 and {MAX_POPULARITY_WEIGHT}, got {weight!r:.80}"
        )
    return float(weight)


def _to_id_column(ids: list[str]) -> pa.LargeStringArray:
    return pa.array(ids, pa.large_string())
