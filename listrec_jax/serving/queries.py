"""The read-only requests that a run answers."""

import abc
from typing import Any

import numpy as np
import pandas as pd

from listrec_jax._internal import csr
from listrec_jax.data.tasks import PREDICT_RATINGS, RECOMMEND_LISTS, Task
from listrec_jax.errors import ListrecError, UnsupportedError
from listrec_jax.serving import catalog_frames, explanations, request_ids, results
from listrec_jax.serving.filters import MaxPer, Where
from listrec_jax.serving.predictions import PairsLike, predict_pairs
from listrec_jax.serving.ranking import rank_request
from listrec_jax.serving.reasons import build_reasons
from listrec_jax.serving.request_ids import Id, Ids
from listrec_jax.serving.requests import PerUserIds, PerUserWeight, Request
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

    def recommend(
        self,
        users: Ids | None = None,
        *,
        all_users: bool = False,
        all_lists: bool = False,
        items: PerUserIds = None,
        lists: PerUserIds = None,
        k: int = 10,
        allow: PerUserIds = None,
        block: PerUserIds = None,
        include_seen: bool = False,
        fallback: bool = False,
        explain: bool = False,
        variety: float = 0.0,
        novelty: PerUserWeight = None,
        diversity: PerUserWeight = None,
        popularity_weight: float = 1.0,
        where: Where = None,
        max_per: MaxPer = None,
    ) -> pd.DataFrame:
        """Returns the best `k` lists for each user.

        `items`, `lists`, `allow`, `block`, `novelty` and `diversity` apply to every user of the call, or are
        a dict or pandas Series keyed by user id.

        In the other tasks, the results, `allow`, `block`, `where` and `max_per` concern items. In
        `complete_lists`, `lists` are the lists to complete, in place of `users`, and `items` are appended.

        Args:
            users: One id or many. The default is the keys of `items` and `lists`, or else one anonymous user.
            all_users: Whether to answer for every known user.
            all_lists: In `complete_lists`, whether to answer for every list that is not private.
            items: Consumed items to add to the history. A user who is a key here may be unknown.
            lists: Followed lists to add to the history. A user who is a key here may be unknown.
            k: The maximum number of results per user.
            allow: The only lists to recommend. A user who is not a key here is not restricted.
            block: Lists not to recommend.
            include_seen: Whether to include followed lists. Owned and disliked lists stay hidden.
            fallback: Whether unknown users get popular lists instead of an error.
            explain: Whether to add `reason` (a sentence), `reason_type` and `reason_ids` (a list of ids).
            variety: From 0 to 1, the weight of uncovered items against the score. Adds `model_score`.
            novelty: For coverage models, the weight of items that the user has not consumed.
            diversity: For coverage models, the weight of the spread over topics.
            popularity_weight: Scales the popularity term of each score. Below 1 favors less followed lists.
            where: Accepted values by attribute or `owner_id`. Several values are OR, several columns AND.
            max_per: By attribute or `owner_id`, the most results of one user that may share a value.

        Returns:
            The columns `user_id`, `rank`, `list_id`, `score`, `title` (if lists have titles) and `source`
            ("model" or "popular"). `attrs["skipped"]` counts the unknown ids of each argument.
        """
        return self._build_recommendations(
            users=users, all_users=all_users, all_lists=all_lists, items=items, lists=lists, k=k, allow=allow,
            block=block, include_seen=include_seen, fallback=fallback, explain=explain, variety=variety,
            novelty=novelty, diversity=diversity, popularity_weight=popularity_weight, where=where,
            max_per=max_per,
        ).to_frame()  # fmt: skip

    def _build_recommendations(
        self, *, k: int = 10, explain: bool = False, variety: float = 0.0, **request_fields: Any
    ) -> results.ResultTable:
        """Returns the result of `recommend` without building a data frame."""
        snapshot = self._get_snapshot()
        request = snapshot.encode_request(Request(**request_fields))
        result = rank_request(snapshot, request, k, variety)
        reasons = build_reasons(snapshot, request, result) if explain else None
        return results.build_user_table(snapshot.catalog, request, result, reasons)

    def explain(
        self,
        users: Ids | None = None,
        *,
        all_users: bool = False,
        all_lists: bool = False,
        items: PerUserIds = None,
        lists: PerUserIds = None,
        k: int = 10,
        allow: PerUserIds = None,
        block: PerUserIds = None,
        include_seen: bool = False,
        fallback: bool = False,
        variety: float = 0.0,
        novelty: PerUserWeight = None,
        diversity: PerUserWeight = None,
        popularity_weight: float = 1.0,
        where: Where = None,
        max_per: MaxPer = None,
    ) -> pd.DataFrame:
        """Returns the terms of each score that `recommend` returns for the same arguments.

        Returns:
            One row per term, with the columns `user_id`, `rank`, `list_id`, `side`, `kind`, `part_id`, `part`
            and `value`. The values of each side, "list" and "user", sum to the model's score.
        """
        snapshot = self._get_snapshot()
        request = snapshot.encode_request(
            Request(
                users, all_users=all_users, all_lists=all_lists, items=items, lists=lists, allow=allow,
                block=block, include_seen=include_seen, fallback=fallback, novelty=novelty,
                diversity=diversity, popularity_weight=popularity_weight, where=where, max_per=max_per,
            )
        )  # fmt: skip
        result = rank_request(snapshot, request, k, variety)
        return explanations.build_explanation_frame(snapshot, request, result)

    def similar_lists(
        self,
        list_id: Ids | None = None,
        *,
        all_lists: bool = False,
        k: int = 10,
        allow: Ids | None = None,
        block: Ids | None = None,
        where: Where = None,
        max_per: MaxPer = None,
    ) -> pd.DataFrame:
        """Returns up to `k` lists that share items, words or followers with each given list.

        Args:
            list_id: One id or many. Each must be a list that may be recommended.
            all_lists: Whether to answer for every list that may be recommended.
            k: The maximum number of results per list.
            allow: The only lists to return.
            block: Lists not to return.
            where: As in `recommend`. It restricts the results, not the queries.
            max_per: As in `recommend`.

        Returns:
            The columns `rank`, `list_id`, `score` (above 0, at most 1) and `title` (if lists have titles).
            Unless `list_id` is a single id, the first column is `query_list_id`.
        """
        snapshot = self._get_task_snapshot(RECOMMEND_LISTS, "similar_lists")
        lists = select_query_lists(snapshot, list_id, all_lists=all_lists)
        request = snapshot.encode_request(Request(allow=allow, block=block, where=where, max_per=max_per))
        ranking = rank_similar_lists(snapshot, lists, request, k)
        query_lists = lists if all_lists or pd.api.types.is_list_like(list_id) else None
        return results.build_list_table(snapshot.catalog, ranking, query_lists).to_frame()

    def lists_for_item(
        self,
        item_id: Id,
        *,
        k: int = 10,
        allow: Ids | None = None,
        block: Ids | None = None,
        popularity_weight: float = 1.0,
        where: Where = None,
        max_per: MaxPer = None,
    ) -> pd.DataFrame:
        """Returns the best `k` lists that contain `item_id`, for a user who has consumed only that item.

        The other arguments are those of `recommend`.
        """
        snapshot = self._get_task_snapshot(RECOMMEND_LISTS, "lists_for_item")
        item_id = request_ids.parse_id(item_id, "item_id")
        item_index = snapshot.catalog.items.find_index(item_id)
        if item_index is None or snapshot.context.is_private_item[item_index]:
            raise ListrecError(f"unknown item {item_id!r}")  # It does not reveal that a private one exists.
        request = snapshot.encode_request(
            Request(
                items=item_id,
                allow=allow,
                block=block,
                popularity_weight=popularity_weight,
                where=where,
                max_per=max_per,
            )
        )
        containing_lists, _ = csr.get_row(snapshot.model.data.item_lists, item_index)
        contains_item = np.isin(np.arange(len(snapshot.catalog.lists)), containing_lists)
        mask = request.mask._replace(candidate_mask=request.mask.candidate_mask & contains_item)
        result = rank_request(snapshot, request._replace(mask=mask), k)
        return results.build_list_table(snapshot.catalog, result.ranking).to_frame()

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
