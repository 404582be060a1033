"""The read-only requests that a run answers."""

import abc
import dataclasses

import numpy as np
import pandas as pd

from listrec_jax._internal import csr
from listrec_jax.data.tasks import PREDICT_RATINGS, RECOMMEND_LISTS, Task
from listrec_jax.errors import ListrecError, UnsupportedError
from listrec_jax.serving import catalog_frames, explanations, request_ids, results
from listrec_jax.serving.predictions import PairsLike, predict_pairs
from listrec_jax.serving.ranking import rank_request
from listrec_jax.serving.reasons import build_reasons
from listrec_jax.serving.request import (
    ListsForItemRequest,
    Request,
    ResultFilter,
    SimilarListsRequest,
    expand_request,
)
from listrec_jax.serving.results import ResultTable
from listrec_jax.serving.similar_lists import rank_similar_lists, select_query_lists
from listrec_jax.serving.snapshot import Snapshot


class Queries(abc.ABC):
    """The methods of `Recommender` that read a run. Each call uses one snapshot."""

    @abc.abstractmethod
    def _get_snapshot(self) -> Snapshot:
        """Returns the current version of the run."""

    def _get_task_snapshot(self, task: Task, method: str) -> Snapshot:
        """Returns the current version, or raises if the run's task is not the one that `method` needs."""
        snapshot = self._get_snapshot()
        if snapshot.catalog.task is not task:
            raise UnsupportedError(
                f"`{method}` needs a run of the task {task.name}, but this has {self.task}"
            )
        return snapshot

    @property
    def task(self) -> str:
        """The run's `config.task`."""
        return self._get_snapshot().catalog.task.name

    @expand_request(Request)
    def recommend(self, request: Request) -> pd.DataFrame:
        """Returns the best `k` lists for each user.

        `items`, `lists`, `allow`, `block`, `novelty` and `diversity` apply to every user of the call, or are
        a dict or pandas Series keyed by user id.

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
        snapshot = self._get_snapshot()
        encoded = snapshot.encode_request(request)
        result = rank_request(snapshot, encoded, request.k, request.variety)
        return explanations.build_explanation_frame(snapshot, encoded, result)

    @expand_request(SimilarListsRequest)
    def similar_lists(self, request: SimilarListsRequest) -> pd.DataFrame:
        """Returns up to `k` lists that share items, words or followers with each given list.

        Returns:
            The columns `rank`, `list_id`, `score` (above 0, at most 1) and `title` (if lists have titles).
            Unless `list_id` is a single id, the first column is `query_list_id`.
        """
        return self.answer_request(request).to_frame()

    @expand_request(ListsForItemRequest)
    def lists_for_item(self, request: ListsForItemRequest) -> pd.DataFrame:
        """Returns the best `k` lists that contain `item_id`, for a user who has consumed only that item."""
        return self.answer_request(request).to_frame()

    def answer_request(self, request: Request | SimilarListsRequest | ListsForItemRequest) -> ResultTable:
        """Returns the result of `recommend`, `similar_lists` or `lists_for_item`, without a data frame."""
        if isinstance(request, SimilarListsRequest):
            return _find_similar_lists(self._get_task_snapshot(RECOMMEND_LISTS, "similar_lists"), request)
        if isinstance(request, ListsForItemRequest):
            return _find_lists_for_item(self._get_task_snapshot(RECOMMEND_LISTS, "lists_for_item"), request)
        snapshot = self._get_snapshot()
        encoded = snapshot.encode_request(request)
        result = rank_request(snapshot, encoded, request.k, request.variety)
        reasons = build_reasons(snapshot, encoded, result) if request.explain else None
        return results.build_user_table(snapshot.catalog, encoded, result, reasons)

    def predict(self, pairs: PairsLike) -> pd.DataFrame:
        """Returns `user_id`, `item_id` and the predicted `rating` of each row, in a run of `predict_ratings`.

        An unknown user or item is predicted from the biases, and counted in `attrs["unknown"]`.

        Args:
            pairs: A frame, a dict of columns or a file, with `user_id`, `item_id` and optionally `timestamp`.
        """
        return predict_pairs(self._get_task_snapshot(PREDICT_RATINGS, "predict"), pairs)

    @property
    def query_ids(self) -> list[str]:
        """The ids that `recommend` answers for: all users or, in `complete_lists`, the public lists."""
        catalog = self._get_snapshot().catalog
        return catalog.users.ids.take(catalog.public_users).to_pylist()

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


def _find_similar_lists(snapshot: Snapshot, request: SimilarListsRequest) -> ResultTable:
    lists = select_query_lists(snapshot, request.list_id, all_lists=request.all_lists)
    filters = {field.name: getattr(request, field.name) for field in dataclasses.fields(ResultFilter)}
    ranking = rank_similar_lists(snapshot, lists, snapshot.encode_request(Request(**filters)), request.k)
    query_lists = lists if request.all_lists or pd.api.types.is_list_like(request.list_id) else None
    return results.build_list_table(snapshot.catalog, ranking, query_lists)


def _find_lists_for_item(snapshot: Snapshot, request: ListsForItemRequest) -> ResultTable:
    fields = dict(vars(request))
    item_id = request_ids.parse_id(fields.pop("item_id"), "item_id")
    item_index = snapshot.catalog.items.find_index(item_id)
    if item_index is None or snapshot.context.is_private_item[item_index]:
        raise ListrecError(f"unknown item {item_id!r}")  # It does not reveal that a private one exists.
    encoded = snapshot.encode_request(Request(items=item_id, **fields))
    containing_lists, _ = csr.get_row(snapshot.model.data.item_lists, item_index)
    contains_item = np.isin(np.arange(len(snapshot.catalog.lists)), containing_lists)
    mask = encoded.mask._replace(candidate_mask=encoded.mask.candidate_mask & contains_item)
    result = rank_request(snapshot, encoded._replace(mask=mask), request.k)
    return results.build_list_table(snapshot.catalog, result.ranking)
