"""Ranks lists, or items, by their similarity to others. The result is the same for every model."""

import numpy as np
import pandas as pd

from listrec_jax._internal import csr
from listrec_jax.errors import ListrecError
from listrec_jax.retrieval.masks import Mask
from listrec_jax.retrieval.scores import PADDING_INDEX, Ranking
from listrec_jax.serving import request_ids, results
from listrec_jax.serving.ranking import count_ranks, rank_with_filters
from listrec_jax.serving.request import Ids, ResultFilter, copy_filters
from listrec_jax.serving.snapshot import Snapshot


def find_similar(snapshot: Snapshot, request: ResultFilter, query_ids: Ids | None) -> results.ResultTable:
    """Answers for `query_ids` or, if it is None, for all that may be recommended."""
    data, argument = snapshot.model.data, snapshot.catalog.task.target_column
    is_batch = query_ids is None or pd.api.types.is_list_like(query_ids)
    lists, invalid_ids = _select_queries(snapshot, query_ids)
    if invalid_ids and not is_batch:
        # One message for all three causes, so that it does not reveal that a private list exists.
        raise ListrecError(
            f"`{argument}` is unknown, empty or not recommendable: {request_ids.format_ids(invalid_ids)}"
        )
    skipped_counts = {argument: len(invalid_ids)} if invalid_ids else {}
    request_ids.log_skipped_ids(skipped_counts)

    def rank_rows(rows: np.ndarray, mask: Mask, depth: int) -> Ranking:
        nearest = data.similarity_index.find_similar(lists[rows], mask.candidate_mask, mask.excluded, depth)
        return Ranking(
            csr.to_padded(nearest, nearest.indices, depth, PADDING_INDEX),
            csr.to_padded(nearest, np.minimum(nearest.data, 1), depth, 0),
        )

    encoded = snapshot.encode_request(copy_filters(request))
    mask = Mask(encoded.mask.candidate_mask, csr.build_csr(np.ones(len(lists), int), lists, data.list_count))
    ranking = rank_with_filters(rank_rows, mask, encoded, count_ranks(snapshot.model, request, len(lists)))
    page = ranking.skip_ranks(request.offset)
    table = results.build_list_table(snapshot.catalog, page, request.offset, lists if is_batch else None)
    return table._replace(attrs={"skipped": skipped_counts} if skipped_counts else {})


def _select_queries(snapshot: Snapshot, query_ids: Ids | None) -> tuple[np.ndarray, list[str]]:
    """Returns the distinct indices of those that may be recommended, and the other ids."""
    catalog, candidate_mask = snapshot.catalog, snapshot.context.candidate_mask
    if query_ids is None:
        return np.flatnonzero(candidate_mask), []
    if request_ids.is_keyed(query_ids):
        raise ListrecError(
            f"`{catalog.task.target_column}` must be one id or a collection of ids, not a mapping"
        )
    ids = request_ids.parse_ids(query_ids, catalog.task.target_column)
    indices = {key: catalog.lists.find_index(key) for key in ids}
    valid_indices = {
        key: index for key, index in indices.items() if index is not None and candidate_mask[index]
    }
    return np.array(list(dict.fromkeys(valid_indices.values())), int), [
        key for key in indices if key not in valid_indices
    ]
