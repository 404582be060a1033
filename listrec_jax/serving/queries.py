"""The read-only requests that a run answers."""

import abc

import numpy as np
import pandas as pd

from listrec_jax._internal import csr
from listrec_jax.data.tasks import RECOMMEND_LISTS, Task
from listrec_jax.errors import ListrecError, UnsupportedError
from listrec_jax.serving import catalog_frames, explanations, groups, request_ids, results, search
from listrec_jax.serving.encoding import EncodedRequest
from listrec_jax.serving.predictions import PairsLike, make_pairs_spec, predict_pairs
from listrec_jax.serving.ranking import RankingResult, rank_request
from listrec_jax.serving.reasons import build_reasons
from listrec_jax.serving.request import (
    ListsForItemRequest,
    Request,
    ResultFilter,
    SearchRequest,
    SimilarItemsRequest,
    SimilarListsRequest,
    copy_filters,
    expand_request,
)
from listrec_jax.serving.results import ResultTable
from listrec_jax.serving.similar_lists import find_similar
from listrec_jax.serving.snapshot import Snapshot


class Queries(abc.ABC):
    """The methods of `Recommender` that read a run. Each call uses one snapshot."""

    @abc.abstractmethod
    def _get_snapshot(self) -> Snapshot:
        """Returns the current version of the run."""

    @property
    def task(self) -> str:
        """The run's `config.task`."""
        return self._get_snapshot().catalog.task.name

    @property
    def roles(self) -> Task:
        """The task as a value, which says what the run's queries and results are."""
        return self._get_snapshot().catalog.task

    @expand_request(Request)
    def recommend(self, request: Request) -> pd.DataFrame:
        """Returns the best `k` lists for each user.

        `items`, `lists`, `friends`, `allow`, `block`, `novelty` and `diversity` apply to every user of the
        call, or are a dict or pandas Series keyed by user id.

        In the other tasks, the results, `allow`, `block`, `where` and `max_per` concern items. In
        `complete_lists`, `lists` or `all_lists` are the lists to complete, in place of `users`.

        Returns:
            The columns `user_id`, `rank`, `list_id`, `score`, `title` (if lists have titles) and `source`
            ("model" or "popular"). `attrs["skipped"]` counts the unknown ids of each argument.
        """
        return self.answer_request(request).to_frame()

    @expand_request(Request)
    def explain(self, request: Request) -> pd.DataFrame:
        """Returns the terms of each score that `recommend` returns for the same arguments.

        Returns:
            One row per term, with the columns `user_id`, `rank`, `list_id`, `side`, `kind`, `part_id`, `part`
            and `value`. The values of each side, "list" and "user", sum to the model's score.
        """
        snapshot, encoded, result = _rank_users(self._get_snapshot(), request)
        return explanations.build_explanation_frame(snapshot, encoded, result, request.offset)

    @expand_request(SimilarListsRequest)
    def similar_lists(self, request: SimilarListsRequest) -> pd.DataFrame:
        """Returns up to `k` lists that share items, words or followers with each given list.

        Returns:
            The columns `rank`, `list_id`, `score` (above 0, at most 1) and `title` (if lists have titles).
            Unless `list_id` is a single id, the first column is `query_list_id`, and an id that may not be
            recommended has no rows and is counted in `attrs["skipped"]`.
        """
        return self.answer_request(request).to_frame()

    @expand_request(SimilarItemsRequest)
    def similar_items(self, request: SimilarItemsRequest) -> pd.DataFrame:
        """Like `similar_lists`, in the tasks on items: by shared users, lists and words of the title."""
        return self.answer_request(request).to_frame()

    @expand_request(ListsForItemRequest)
    def lists_for_item(self, request: ListsForItemRequest) -> pd.DataFrame:
        """Returns the best `k` lists that contain `item_id`, for a history that ends with that item."""
        return self.answer_request(request).to_frame()

    @expand_request(SearchRequest)
    def search_lists(self, request: SearchRequest) -> pd.DataFrame:
        """Finds lists by their words, their items' titles, and the items that such words go with elsewhere.

        Returns:
            The columns `rank`, `list_id`, `score` and `title` (if lists have titles).
        """
        return self.answer_request(request).to_frame()

    def answer_request(self, request: ResultFilter) -> ResultTable:
        """Returns the result of the method to which `request` belongs, without a data frame."""
        snapshot = self._get_snapshot()
        return _answer_request(snapshot, request)._replace(version=snapshot.version.number or None)

    def predict(self, pairs: PairsLike) -> pd.DataFrame:
        """Returns the ids of each row, with its predicted `rating` or its `probability` of a click.

        An unknown user or item is predicted from the biases, and counted in `attrs["unknown"]`.

        Args:
            pairs: A frame, a dict of columns or a file, with `user_id` and `item_id` or, for clicks on lists,
                `list_id`. It may have `timestamp`, the context, and the attributes of users without feedback.
        """
        return predict_pairs(self._get_snapshot(), pairs)

    @property
    def prediction_columns(self) -> list[str]:
        """The columns that `predict` reads."""
        return list(make_pairs_spec(self._get_snapshot()).columns)

    @property
    def query_ids(self) -> list[str]:
        """The ids that `recommend` answers for: all users or, in `complete_lists`, the public lists."""
        snapshot = self._get_snapshot()
        catalog = snapshot.catalog
        return catalog.users.ids.take(catalog.public_users).to_pylist() + snapshot.user_events.list_new_users(
            catalog
        )

    @property
    def lists(self) -> pd.DataFrame:
        """All lists, private and withdrawn ones included, with the current edits.

        The columns are `list_id`, `title`, `description` (if any list has one), `owner_id`, `recommendable`,
        `item_count`, `popularity` and each attribute. A missing text is empty. In the other tasks, they are
        `list_id`, `title` and `is_private`.
        """
        return catalog_frames.build_lists_frame(self._get_snapshot())

    @property
    def list_attributes(self) -> list[str]:
        """The columns that `data.list_attributes` kept. `where` and `max_per` take these and `owner_id`."""
        return list(self._get_snapshot().catalog.attributes)

    @property
    def items(self) -> pd.DataFrame:
        """All items, as `item_id`, `title` and `list_count`: the recommendable lists that have the item.

        In the other tasks, `recommendable`, `popularity` and each attribute replace `list_count`.
        """
        return catalog_frames.build_items_frame(self._get_snapshot())


def _check_task(snapshot: Snapshot, task: Task, method: str) -> None:
    if snapshot.catalog.task is not task:
        raise UnsupportedError(
            f"`{method}` needs a run of the task {task.name}, but this has {snapshot.catalog.task.name}"
        )


def _answer_request(snapshot: Snapshot, request: ResultFilter) -> ResultTable:
    match request:
        case Request():
            snapshot, encoded, result = _rank_users(snapshot, request)
            reasons = build_reasons(snapshot, encoded, result) if request.explain else None
            return results.build_user_table(snapshot.catalog, encoded, result, request.offset, reasons)
        case SimilarListsRequest():
            _check_task(snapshot, RECOMMEND_LISTS, "similar_lists")
            if (request.list_id is not None) == bool(request.all_lists):
                raise ListrecError("pass either `list_id` or `all_lists=True`")
            return find_similar(snapshot, request, request.list_id)
        case SimilarItemsRequest():
            if snapshot.catalog.task.target != "item":
                raise UnsupportedError(
                    "`similar_items` needs a run of a task on items, such as recommend_items"
                )
            if request.item_id is None:
                raise ListrecError("`item_id` must be one id or a collection of ids, got None")
            return find_similar(snapshot, request, request.item_id)
        case ListsForItemRequest():
            _check_task(snapshot, RECOMMEND_LISTS, "lists_for_item")
            return _find_lists_for_item(snapshot, request)
        case SearchRequest():
            _check_task(snapshot, RECOMMEND_LISTS, "search_lists")
            return search.search_lists(snapshot, request)
    raise ListrecError(f"`request` must be a request such as `listrec.Request`, got {request!r:.80}")


def _rank_users(snapshot: Snapshot, request: Request) -> tuple[Snapshot, EncodedRequest, RankingResult]:
    """The returned snapshot has the model that ranked, which applies `group` and `text`."""
    encoded = snapshot.encode_request(request)
    if request.group is not None:
        snapshot, encoded = groups.merge_members(snapshot, encoded, request.group)
    if request.text is not None:
        snapshot = search.add_title_term(snapshot, encoded, request.text)
    return snapshot, encoded, rank_request(snapshot, encoded, request, request.variety)


def _find_lists_for_item(snapshot: Snapshot, request: ListsForItemRequest) -> ResultTable:
    item_id, catalog = request_ids.parse_id(request.item_id, "item_id"), snapshot.catalog
    if (item_index := catalog.items.find_index(item_id)) is not None:
        lists = csr.get_row(snapshot.model.data.item_lists, item_index)[0]
        is_known = not snapshot.context.is_private_item[item_index]
    else:
        list_ids = [key for key, item_ids in snapshot.unknown_items.by_list.items() if item_id in item_ids]
        lists = np.array(request_ids.find_indices(catalog.lists, list_ids)[0], int)
        is_known = (
            bool(snapshot.context.candidate_mask[lists].any())
            and item_id not in snapshot.unknown_items.hidden
        )
    if not is_known:
        raise ListrecError(f"unknown item {item_id!r}")  # It does not reveal that a private one exists.
    history_request = copy_filters(
        request,
        users=None if request.user is None else request_ids.parse_id(request.user, "user"),
        items=None if item_index is None else item_id,
        fallback=True,
        popularity_weight=request.popularity_weight,
    )
    encoded = snapshot.encode_request(history_request)
    contains_item = np.isin(np.arange(len(catalog.lists)), lists)
    mask = encoded.mask._replace(candidate_mask=encoded.mask.candidate_mask & contains_item)
    result = rank_request(snapshot, encoded._replace(mask=mask), request)
    return results.build_list_table(catalog, result.ranking, request.offset)
