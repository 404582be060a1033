"""Converts rankings to tables of ids."""

import functools
from collections.abc import Hashable
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from listrec_jax.data.dataset import Catalog
from listrec_jax.retrieval.scores import PADDING_INDEX, Ranking
from listrec_jax.serving.encoding import EncodedRequest
from listrec_jax.serving.ranking import RankingResult
from listrec_jax.serving.reason_text import Reason

type Column = np.ndarray | pa.LargeStringArray

_SOURCES = pa.array(["popular", "model"], pa.large_string())  # Indexed by `is_personalized`.


class ResultTable(NamedTuple):
    """The result of a request, by column. Building a frame from it costs as much as a small ranking."""

    columns: dict[str, Column]
    attrs: dict[Hashable, dict[str, int]]
    version: int | None = None  # Of the model that answered, in a live directory.

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> Self:
        return cls(dict(zip(frame.columns.tolist(), frame.to_numpy(object).T, strict=True)), frame.attrs)

    def to_frame(self) -> pd.DataFrame:
        """Returns the columns as a data frame."""
        columns = [
            column if isinstance(column, np.ndarray) else pd.arrays.ArrowStringArray(column)
            for column in self.columns.values()
        ]
        # Inferring the index and the labels would cost pandas a tenth of a single request.
        frame = pd.DataFrame(dict(enumerate(columns)), index=pd.RangeIndex(len(columns[0])), copy=False)
        frame.columns = _get_column_labels(*self.columns).copy()
        frame.attrs = self.attrs
        return frame


def build_list_table(
    catalog: Catalog, ranking: Ranking, offset: int, query_lists: np.ndarray | None = None
) -> ResultTable:
    """Returns the columns rank, list_id, score and, if the lists have titles, title.

    `query_lists`, one for each row of `ranking`, adds the first column query_list_id.
    """
    columns: dict[str, Column] = {}
    if query_lists is not None:
        rows, _ = np.nonzero(ranking.lists != PADDING_INDEX)
        columns[f"query_{catalog.task.target_column}"] = catalog.lists.ids.take(query_lists[rows])
    return ResultTable(columns | _build_list_columns(catalog, ranking, offset), {})


def build_user_table(
    catalog: Catalog,
    request: EncodedRequest,
    result: RankingResult,
    offset: int,
    reasons: list[Reason] | None,
) -> ResultTable:
    """Returns the result of `Recommender.recommend`. `reasons` has one element per row."""
    rows, positions = np.nonzero(result.ranking.lists != PADDING_INDEX)
    columns: dict[str, Column] = {catalog.task.query_column: request.user_ids.take(rows)}
    columns |= _build_list_columns(catalog, result.ranking, offset)
    columns["source"] = _SOURCES.take(result.is_personalized[rows].view(np.int8))
    if result.is_reranked:
        columns["model_score"] = result.pool.scores[rows, result.pool_columns[rows, positions]]
    if reasons is not None:
        columns["reason"] = pa.array([reason.reason for reason in reasons], pa.large_string())
        columns["reason_type"] = pa.array([reason.reason_type for reason in reasons], pa.large_string())
        columns["reason_ids"] = np.fromiter((list(reason.reason_ids) for reason in reasons), object)
    return ResultTable(columns, {"skipped": request.skipped_counts})


def _build_list_columns(catalog: Catalog, ranking: Ranking, offset: int) -> dict[str, Column]:
    is_result = ranking.lists != PADDING_INDEX
    list_indices = ranking.lists[is_result]
    columns: dict[str, Column] = {
        "rank": np.nonzero(is_result)[1] + 1 + min(offset, len(catalog.lists)),
        catalog.task.target_column: catalog.lists.ids.take(list_indices),
        "score": ranking.scores[is_result],
    }
    if catalog.lists.has_titles:
        columns["title"] = catalog.lists.short_titles.take(list_indices)
    return columns


@functools.cache
def _get_column_labels(*names: str) -> pd.Index:
    return pd.Index(names)
