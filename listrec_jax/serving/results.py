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

_SOURCES = pa.array(["popular", "model"], pa.large_string())  # Indexed by `is_personalized`.


class TextColumn(NamedTuple):
    """A column of text: the rows `indices` of `texts`. `tolist()` returns them as strings."""

    texts: pa.LargeStringArray
    indices: np.ndarray

    def tolist(self) -> list[str]:
        indices = self.indices.tolist()  # Arrow's `take` would cost a tenth of a small HTTP request.
        texts = {index: self.texts[index].as_py() for index in set(indices)}
        return [texts[index] for index in indices]


type Column = np.ndarray | TextColumn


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
            column
            if isinstance(column, np.ndarray)
            else pd.arrays.ArrowStringArray(column.texts.take(column.indices))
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
    rows, _ = cells = (ranking.lists != PADDING_INDEX).nonzero()
    if query_lists is not None:
        columns[f"query_{catalog.task.target_column}"] = TextColumn(catalog.lists.ids, query_lists[rows])
    return ResultTable(columns | _build_list_columns(catalog, ranking, cells, offset), {})


def build_user_table(
    catalog: Catalog,
    request: EncodedRequest,
    result: RankingResult,
    offset: int,
    reasons: list[Reason] | None,
) -> ResultTable:
    """Returns the result of `Recommender.recommend`. `reasons` has one element per row."""
    rows, _ = cells = (result.ranking.lists != PADDING_INDEX).nonzero()
    columns: dict[str, Column] = {catalog.task.query_column: TextColumn(request.user_ids, rows)}
    columns |= _build_list_columns(catalog, result.ranking, cells, offset)
    columns["source"] = TextColumn(_SOURCES, result.is_personalized[rows].view(np.int8))
    if result.is_reranked:
        columns["model_score"] = result.pool.scores[rows, result.pool_columns[cells]]
    if reasons is not None:
        for name in ("reason", "reason_type"):
            texts = pa.array([getattr(reason, name) for reason in reasons], pa.large_string())
            columns[name] = TextColumn(texts, np.arange(len(texts)))
        columns["reason_ids"] = np.fromiter((list(reason.reason_ids) for reason in reasons), object)
    return ResultTable(columns, {"skipped": request.skipped_counts})


def _build_list_columns(
    catalog: Catalog, ranking: Ranking, cells: tuple[np.ndarray, ...], offset: int
) -> dict[str, Column]:
    list_indices = ranking.lists[cells]
    columns: dict[str, Column] = {
        "rank": cells[1] + (1 + min(offset, len(catalog.lists))),
        catalog.task.target_column: TextColumn(catalog.lists.ids, list_indices),
        "score": ranking.scores[cells],
    }
    if catalog.lists.has_titles:
        columns["title"] = TextColumn(catalog.lists.short_titles, list_indices)
    return columns


@functools.cache
def _get_column_labels(*names: str) -> pd.Index:
    return pd.Index(names)
